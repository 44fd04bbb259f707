"""The arguments that select an LLM and its prompts."""

from functools import partial
from typing import Any

from stancelab.cli import registry_help
from stancelab.cli.arguments import CommandParser, KeyValueAction, OverridableKeyValueAction

LLM_SETTING_OPTIONS: dict[str, dict[str, Any]] = {
    "--base-url": {"action": "append", "metavar": "URL"},
    "--concurrency": {"type": int, "metavar": "N"},
    "--rpm": {"type": float},
    "--tpm": {"type": float},
    "--batch": {"action": "store_true"},
    "--max-tokens": {"type": int, "metavar": "N"},
    "--image-size": {"type": int, "metavar": "PIXELS"},
    "--vllm-command": {"metavar": "COMMAND"},
    "--vllm-args": {"metavar": "ARGUMENTS"},
    "--ray": {"metavar": "ADDRESS"},
    "--price-in": {"type": float, "metavar": "PRICE"},
    "--price-out": {"type": float, "metavar": "PRICE"},
}
"""Shorthands for `--llm-set`, which reaches every setting. Their help is the description that the engine declares."""


OUTPUT_TABLE_HELP = "the table to write; required unless --dry-run is set"


def add_llm_arguments(parser: CommandParser, *, required: bool = False, per_task: bool = True) -> None:
    add_argument = parser.add_argument_group("LLM").add_argument
    parser.defer_help(add_argument("--llm", required=required), registry_help.describe_engines)
    if per_task:
        add_argument(
            "--task-llm",
            dest="task_llms",
            action=KeyValueAction,
            metavar="TASK=LLM",
            help="a different LLM for one task; repeatable",
        )
    for option, keywords in LLM_SETTING_OPTIONS.items():
        action = add_argument(option, **keywords)
        parser.defer_help(action, partial(registry_help.describe_llm_setting, action.dest))
    action = add_argument("--llm-set", dest="llm_settings", action=OverridableKeyValueAction, metavar="KEY=VALUE")
    parser.defer_help(action, registry_help.describe_llm_settings)
    add_argument("--max-cost", type=float, metavar="AMOUNT", help="stop before the cost exceeds this amount")


def add_prompt_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "--prompt", dest="prompts", action=KeyValueAction, metavar="TASK=FILE", help="a custom template for a task"
    )


def add_retry_argument(parser: CommandParser) -> None:
    parser.add_argument("--retry", metavar="KINDS", help="request these replies again: cut-off, unreadable, or both")


def add_dry_run_argument(parser: CommandParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="only estimate the LLM's requests, tokens and cost")


def add_show_prompt_argument(parser: CommandParser) -> None:
    parser.add_argument(
        "--show-prompt", action="store_true", help="only print the first post's request, or those of --limit posts"
    )


def add_verdict_arguments(parser: CommandParser) -> None:
    parser.add_argument("--cot", action="store_true", help="request a rationale before the verdict")
    parser.add_argument("--text-only", action="store_true", help="send no image")
    parser.add_argument("--samples", type=int, metavar="N", help="take the majority vote of N sampled replies")
    add_prompt_argument(parser)
