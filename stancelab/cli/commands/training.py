"""Declare `train`, `run` and `export`."""

from typing import TYPE_CHECKING

from stancelab.cli.arguments import CommandParser
from stancelab.cli.command import Command
from stancelab.cli.data_arguments import add_data_arguments
from stancelab.cli.generation_output import get_generation_status, print_spending
from stancelab.cli.output import print_leaderboards, print_run_metrics
from stancelab.cli.run_arguments import TRAINED_RUN_HELP, add_training_arguments
from stancelab.cli.terminal import print_line

if TYPE_CHECKING:
    from stancelab.commands.export import ExportResult
    from stancelab.commands.run import RunResult
    from stancelab.commands.study.bundle_manifest import ReplicatedScore
    from stancelab.runs.run import Run

SCORES_DIFFER_STATUS = 1


def _add_train_arguments(parser: CommandParser) -> None:
    add_data_arguments(parser)
    add_training_arguments(parser)
    add_argument = parser.add_argument_group("the run").add_argument
    add_argument(
        "--cv-folds",
        type=int,
        metavar="K",
        help="cross-validate on all labelled rows, whatever their splits, and list the likely mislabelled ones",
    )
    add_argument("--train-fraction", type=float, metavar="FRACTION", help="use this fraction of the train rows")
    add_argument("--name", help="the run's name in tables and figures")
    _add_save_weights_argument(parser)


def _add_save_weights_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "--no-save-weights",
        dest="save_weights",
        action="store_false",
        help="save only predictions and scores, so that a run is small but cannot predict",
    )


def _print_trained_run(run: Run) -> None:
    from stancelab.runs.label_issues import list_label_issues

    print_run_metrics(run)
    if run.is_cross_validated:
        print_line(f"Each of the {len(run.rows):,} labelled rows was a test row once.")
        if issue_count := len(list_label_issues(run)):
            print_line(
                f"The model confidently disagrees with {issue_count:,} label(s); review them from the top of "
                f"{run.label_issues_path}."
            )


TRAIN = Command(
    name="train",
    description="Train a model, and save it as a run.",
    function="stancelab.commands.train:train",
    directories=("cache", "runs"),
    add_arguments=_add_train_arguments,
    print_result=_print_trained_run,
)


def _add_run_arguments(parser: CommandParser) -> None:
    parser.add_argument("experiment", metavar="EXPERIMENT.toml", help="the experiment file, or a bundle's directory")
    parser.add_argument("--data", metavar="DATA", help="a table to read instead of the file's data.path")
    parser.add_argument(
        "--out", metavar="DIR", help="where to write the tables and the report (default: results/NAME in --runs)"
    )
    parser.add_argument("--max-cost", type=float, metavar="AMOUNT", help="the cost limit of all requests together")
    parser.add_argument("--bundle", metavar="OUTPUT_DIRECTORY", help="write a replication package")
    parser.add_argument("--bundle-posts", action="store_true", help="include the posts and their images in it")
    _add_save_weights_argument(parser)
    parser.add_argument("--dry-run", action="store_true", help="only validate the file and show the plan")
    parser.add_argument("--ray", metavar="ADDRESS", help="distribute training and generation over this Ray cluster")


def _print_replicated_score(score: ReplicatedScore) -> None:
    from stancelab.reporting.tables import format_number

    print_line(
        f"  {score.name}: {score.metric} {format_number(score.actual)}, expected {format_number(score.expected)}"
        f" ({'matches' if score.matches else 'differs'})"
    )
    if not score.matches:
        for name, (expected, actual) in score.differences.items():
            print_line(f"    {name} is {actual}, and was {expected}")


def _print_run_result(result: RunResult) -> None:
    print_leaderboards(result)
    print_spending(result.spending)
    if result.failed:
        print_line(f"{result.failed:,} requests failed. Run the same command to send them again.")
    if result.out:
        print_line(f"Wrote the tables and report.html to {result.out}.")
    if result.bundle:
        print_line(f"Wrote the bundle to {result.bundle}.")
    if scores := result.replication:
        match_count = sum(score.matches for score in scores)
        print_line(f"{match_count} of {len(scores)} systems match the bundle's scores, pooled over all rows:")
        for score in scores:
            _print_replicated_score(score)


def _get_run_status(result: RunResult) -> int:
    return SCORES_DIFFER_STATUS if result.scores_match is False else get_generation_status(result)


RUN = Command(
    name="run",
    description="Run the study that a TOML file describes.",
    function="stancelab.commands.run:run",
    directories=("cache", "runs"),
    add_arguments=_add_run_arguments,
    print_result=_print_run_result,
    get_exit_status=_get_run_status,
)


def _add_export_arguments(parser: CommandParser) -> None:
    parser.add_argument("run", metavar="RUN", help=TRAINED_RUN_HELP)
    parser.add_argument("output_directory", metavar="OUTPUT_DIRECTORY", help="the directory to write")


def _print_export_result(result: ExportResult) -> None:
    size = f"{len(result.files)} files, {result.size_bytes / 1e6:,.1f} MB"
    print_line(f"Exported {result.name} to {result.output_directory} ({size}).")


EXPORT = Command(
    name="export",
    description="Write a trained model to a directory that can be shared.",
    function="stancelab.commands.export:export_model",
    add_arguments=_add_export_arguments,
    print_result=_print_export_result,
)
