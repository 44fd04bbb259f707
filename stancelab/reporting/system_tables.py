"""The tables of what a leaderboard's systems are: their inputs, settings, grid searches and costs."""

from collections import defaultdict

from stancelab.reporting.tables import Table, format_number
from stancelab.reporting.terms import define_terms
from stancelab.runs.comparison import Leaderboard
from stancelab.runs.description import format_setting, format_settings, get_model_name


def build_systems_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each system's data, training rows and inputs, and the settings in which the systems differ."""
    header = ["System", "Model", "Data", "Training rows", "Inputs (LLM)", "Differing settings"]
    rows = [
        [
            summary.name,
            get_model_name(run) or "-",
            run.record.data.name,
            format_number(summary.train_rows, ","),
            ", ".join(map(str, summary.inputs)) or "-",
            format_settings(summary.differing_settings) or "-",
        ]
        for summary, run in zip(leaderboard.systems, leaderboard.runs, strict=True)
    ]
    has_differences = len(rows) > 1 and any(summary.differing_settings for summary in leaderboard.systems)
    return Table(
        "Data, inputs and settings",
        header,
        rows,
        "A difference between two scores includes the effect of their differing settings." if has_differences else "",
        text_column_count=len(header),
        explanation="Each row shows what a system learned from and which columns it read, with the large language "
        "model (LLM) that wrote a column in parentheses. A dash means none or not recorded.",
    )


def build_generated_columns_table(leaderboard: Leaderboard) -> Table | None:
    """Build the table of the LLM, prompt and tokens of each generated column, or return None if none is recorded."""
    readers = defaultdict(list)
    for summary in leaderboard.systems:
        for column in summary.inputs:
            if source := summary.provenance.get(column.column):
                counts = source.prompt_tokens, source.completion_tokens, source.tokens_per_post
                cells = [format_number(count or None, ",.0f") for count in counts]
                readers[column.header, source.llm_name, source.prompt_name or "-", *cells].append(summary.name)
    header = ["Column", "LLM", "Prompt", "Read by", "Prompt tokens", "Reply tokens", "Tokens per post"]
    rows = [[*cells[:3], "; ".join(names), *cells[3:]] for cells, names in readers.items()]
    explanation = (
        "Each row is a text that an LLM wrote for every post. Tokens, the pieces of words by which an LLM is billed, "
        "are totals over the rows of all splits."
    )
    return Table("Generated columns", header, rows, text_column_count=4, explanation=explanation) if rows else None


def build_grid_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build a table of the trials of each system's grid search."""
    tables = []
    for summary in leaderboard.systems:
        if not (trials := summary.grid_trials):
            continue
        has_folds = any(trial.fold_name for trial in trials)
        cells = [({"Fold": trial.fold_name} if has_folds else {}) | trial.settings for trial in trials]
        names = list(dict.fromkeys(name for trial_cells in cells for name in trial_cells))
        rows = [
            [
                *(format_setting(trial_cells.get(name)) for name in names),
                format_number(trial.dev_macro_f1),
                "yes" if trial.is_selected else "",
            ]
            for trial, trial_cells in zip(trials, cells, strict=True)
        ]
        explanation = (
            "Each row is one combination of settings, trained with the first seed. The best on the dev rows was "
            f"selected, and the test rows had no part in that. {define_terms(['macro_f1'])}"
        )
        title, header = f"Grid search of {summary.name}", [*names, "Dev macro F1", "Selected"]
        tables.append(Table(title, header, rows, text_column_count=len(names), explanation=explanation))
    return tables


def build_cost_table(leaderboard: Leaderboard) -> Table:
    """Build the table of each system's size, time and tokens."""
    rows = [
        [
            summary.name,
            str(summary.seeds),
            format_number(summary.parameters, ","),
            format_number(summary.seconds_per_post),
            format_number(summary.tokens_per_post, ",.0f"),
        ]
        for summary in leaderboard.systems
    ]
    return Table(
        "Size and cost",
        ["System", "Seeds", "Parameters", "Seconds per post", "LLM tokens per post"],
        rows,
        "A trained model's time excludes the generation of its columns, and its token count includes it.",
        explanation=f"Each row shows what labelling a post costs. A dash means not measured. {define_terms(['seed'])}",
    )
