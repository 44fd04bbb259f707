"""Assign each task to an LLM."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Unpack

from stancelab.data.provenance import ColumnProvenance, get_task_name
from stancelab.llm.engine import adapt_task
from stancelab.llm.options import resolve_llms
from stancelab.llm.settings import LLM
from stancelab.llm.task import Task
from stancelab.llm.template import Template
from stancelab.reasoning.customization import USER_TASK_NAME, TaskOptions, create_tasks, is_writable_column
from stancelab.reasoning.registry import TASKS
from stancelab.utils.errors import InputError, split_names
from stancelab.utils.files import PathLike


class TaskAssignment(NamedTuple):
    """A task, the LLM that performs it, and the replies that are requested for each post."""

    task: Task
    llm: LLM
    sample_count: int = 1
    logprobs: bool = False


def assign_tasks(
    llm: str | LLM | None,
    task_names: str | Iterable[str],
    task_llms: Mapping[str, str | LLM],
    prompts: Mapping[str, PathLike | Template],
    llm_settings: Mapping[str, Any],
    **task_options: Unpack[TaskOptions],
) -> list[TaskAssignment]:
    """Assign each named task to its LLM in `task_llms`, or else to `llm`."""
    if not (names := split_names(task_names)):
        raise InputError(f"--tasks must name at least one of {', '.join(TASKS)}.")
    if unused_names := [
        name for name in (*task_llms, *prompts, *(task_options.get("answers") or ())) if name not in names
    ]:
        raise InputError(
            f"--task-llm, --prompt or --answers names {unused_names[0]!r}, "
            f"which is not in --tasks ({', '.join(names)})."
        )
    tasks = create_tasks(names, prompts, **task_options)
    default_names = [name for name in tasks if name not in task_llms]
    if default_names and not llm:
        raise InputError(f"The task {default_names[0]} has no LLM. Pass --llm ENGINE:MODEL.")
    llms = resolve_llms({name: llm for name in default_names if llm} | dict(task_llms), llm_settings)
    return [
        TaskAssignment(adapt_task(task, llms[name]), llms[name], logprobs=task.verdict_format == "only")
        for name, task in tasks.items()
    ]


def can_recreate_task(column: str, provenance: ColumnProvenance) -> bool:
    """Return whether the task that wrote `column` is registered, or is fully described by its `provenance`."""
    task_name = get_task_name(column, {column: provenance})
    return is_writable_column(column) and (task_name in TASKS or task_name == USER_TASK_NAME)


def recreate_assignment(
    column: str, provenance: ColumnProvenance, llm: str | LLM, llm_settings: Mapping[str, Any]
) -> TaskAssignment:
    """Assign the task that wrote `column` to `llm`, with the recorded prompt or else the task's default one."""
    name = task_name if (task_name := get_task_name(column, {column: provenance})) in TASKS else column
    prompts = {name: Template(provenance.prompt_name, provenance.prompt_text)} if provenance.prompt_text else {}
    options = TaskOptions(output_column=column)
    if record := provenance.task:
        options |= {"answers": {name: record.answers}, "text_only": not record.uses_image}
    (assignment,) = assign_tasks(llm, [name], {}, prompts, llm_settings, **options)
    return assignment
