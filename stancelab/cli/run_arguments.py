"""The arguments that define a training, and those that select runs."""

from stancelab.cli import registry_help
from stancelab.cli.arguments import CommandParser, SettingAction

TRAINED_RUN_HELP = "a trained run's directory"


def add_training_arguments(parser: CommandParser) -> None:
    add_argument = parser.add_argument_group("training").add_argument
    parser.defer_help(add_argument("--model"), registry_help.describe_models)
    add_argument("--use", metavar="COLUMNS", help="the comma-separated columns to read besides the post, or none")
    add_argument("--seeds", help="comma-separated seeds, one model for each (default: 1 for train, 1,2,3 for ablate)")
    add_argument(
        "--set",
        dest="settings",
        action=SettingAction,
        metavar="KEY=VALUE",
        help="a setting of the model, such as epochs=5; repeatable",
    )
    add_argument("--protocol", help="pooled (one model for all targets; the default), per-target or unseen-target")


def add_metric_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "--metric", help="the metric to rank and test by, such as macro_f1 (default), weighted_f1, accuracy or f_avg"
    )


def add_run_list_argument(parser: CommandParser) -> None:
    parser.add_argument("run_directories", nargs="*", metavar="RUN", help="run directories (default: all in --runs)")
