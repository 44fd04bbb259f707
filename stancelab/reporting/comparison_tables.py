"""Which tables a comparison shows, in which order."""

from collections.abc import Iterable

from stancelab.reporting import score_tables, system_tables
from stancelab.reporting.paper_table import build_paper_tables
from stancelab.reporting.tables import Table
from stancelab.runs.comparison import Leaderboard


def build_comparison_tables(
    leaderboards: Iterable[Leaderboard], details: bool = False, for_paper: bool = False
) -> list[Table]:
    """Build the main tables of each leaderboard: after the paper's table if `for_paper`, and before any `details`."""
    tables = []
    for leaderboard in leaderboards:
        if for_paper:
            tables += build_paper_tables(leaderboard)
        tables += [score_tables.build_leaderboard_table(leaderboard), *build_contrast_tables(leaderboard)]
        if details and not for_paper:
            tables += build_target_tables(leaderboard)
        tables += build_description_tables(leaderboard)
        if details:
            tables += build_detail_tables(leaderboard)
    return tables


def build_contrast_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the table of the planned contrasts, if there are any."""
    return score_tables.build_test_tables(leaderboard)[:1] if leaderboard.contrasts.pairs else []


def build_target_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the scores by target, if there are several targets."""
    return build_paper_tables(leaderboard) if leaderboard.average == "target_mean" else []


def build_description_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the tables of the systems' inputs and settings, and of the generated columns that they read."""
    tables = system_tables.build_systems_table(leaderboard), system_tables.build_generated_columns_table(leaderboard)
    return list(filter(None, tables))


def build_detail_tables(leaderboard: Leaderboard) -> list[Table]:
    """Build the tables of secondary metrics, costs, scores by class, the remaining tests and the grid searches."""
    return [
        score_tables.build_secondary_metrics_table(leaderboard),
        system_tables.build_cost_table(leaderboard),
        score_tables.build_class_table(leaderboard),
        *score_tables.build_test_tables(leaderboard)[1 if leaderboard.contrasts.pairs else 0 :],
        *system_tables.build_grid_tables(leaderboard),
    ]
