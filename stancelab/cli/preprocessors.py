"""Convert parsed options that do not correspond directly to a keyword argument of the command's function."""

from stancelab.cli.command import Arguments
from stancelab.utils.errors import InputError


def merge_llm_settings(arguments: Arguments) -> None:
    """Pass each `--llm-set KEY=VALUE` as a keyword argument."""
    arguments |= arguments.pop("llm_settings", {})


def merge_run_directories(arguments: Arguments) -> None:
    """Replace `--runs` by the `RUN` arguments, if there are any."""
    if run_directories := arguments.pop("run_directories", None):
        arguments["runs"] = run_directories


def require_output(arguments: Arguments) -> None:
    """Reject a call whose table would be discarded."""
    if arguments.keys().isdisjoint({"out", "dry_run", "show_prompt"}):
        raise InputError("--out is required unless --dry-run is set.")


def select_verdict_prompt(arguments: Arguments) -> None:
    """Pass `--prompt TASK=FILE` as `prompt`, if `TASK` is the task that requests the verdict."""
    if prompts := arguments.pop("prompts", None):
        from stancelab.reasoning.tasks import RATIONALE, VERDICT

        task_name = (RATIONALE if arguments.get("cot") else VERDICT).name
        if set(prompts) != {task_name}:
            raise InputError(
                f"--prompt must be {task_name}=FILE with these options, but it names {', '.join(prompts)}."
            )
        arguments["prompt"] = prompts[task_name]
