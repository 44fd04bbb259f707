"""Derive the tasks of one call from the registered ones, or from the user's own templates."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypedDict, Unpack

from stancelab.captioning.tasks import CAPTION, QUESTION_CAPTION_TEMPLATE
from stancelab.data.cells import normalize_header
from stancelab.data.columns import ColumnSpec
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.data.stamps import is_stamp_header
from stancelab.llm.task import POST_TEXT_FIELDS, Task
from stancelab.llm.template import Template
from stancelab.reasoning.registry import TASKS, get_task
from stancelab.reasoning.tasks import VERDICT
from stancelab.utils.errors import InputError, format_unknown_name, split_names
from stancelab.utils.files import PathLike

USER_TASK_NAME = "user-defined"
"""The `base_name` of a task that is not registered, and consists of a template and its answers."""


class TaskOptions(TypedDict, total=False):
    """The keyword arguments of `Annotator` that modify its tasks."""

    answers: Mapping[str, str | Iterable[str]] | None
    question: str | None
    text_only: bool
    output_column: str | None


def create_tasks(
    names: list[str], prompts: Mapping[str, PathLike | Template], **options: Unpack[TaskOptions]
) -> dict[str, Task]:
    """Return the task for each of `names`. One that is not registered must have a prompt."""
    answers = options.get("answers") or {}
    tasks = {name: _create_task(name, prompts.get(name), tuple(split_names(answers.get(name, ())))) for name in names}
    if (question := options.get("question")) is not None:
        tasks = _insert_question(tasks, question)
    if options.get("text_only"):
        tasks = {name: _remove_image(task) for name, task in tasks.items()}
    if (column := options.get("output_column")) is not None:
        if len(tasks) > 1:
            raise InputError(f"--output-column takes one task, and --tasks names {len(tasks)}: {', '.join(tasks)}.")
        tasks = {name: _rename_column(task, normalize_header(column)) for name, task in tasks.items()}
    return tasks


def is_writable_column(name: str) -> bool:
    """Return whether a task may write the column `name`, and `--use` can name it."""
    is_reserved = name in STANDARD_COLUMNS or name.startswith("prediction") or is_stamp_header(name)
    return bool(name) and name == name.casefold() and "," not in name and not is_reserved


def _create_task(name: str, prompt: PathLike | Template | None, answers: tuple[str, ...]) -> Task:
    if name in TASKS:
        task = get_task(name)
        return replace(task, answers=answers or task.answers).with_prompt(prompt)
    if prompt is None:
        raise InputError(f"{format_unknown_name('task', name, TASKS)} To define it, pass --prompt {name}=FILE.")
    _check_column_name(name)
    template = prompt if isinstance(prompt, Template) else Template.read(prompt)
    reads_text = template.fields & POST_TEXT_FIELDS or template.column_fields
    column = ColumnSpec(name, required_inputs=() if reads_text else ("image",))
    task = Task(column, template, answers=answers, base_name=USER_TASK_NAME)
    return replace(task, max_tokens=max(VERDICT.max_tokens, *map(len, answers))) if answers else task


def _insert_question(tasks: dict[str, Task], question: str) -> dict[str, Task]:
    """Put `question` in each template's `{question}`, so that it is recorded and cached as part of the prompt."""
    if not question.strip():
        raise InputError("--question is blank.")
    templates = {
        name: QUESTION_CAPTION_TEMPLATE if task.template == CAPTION.template else task.template
        for name, task in tasks.items()
    }
    if not any("question" in template.fields for template in templates.values()):
        raise InputError("--question needs the task caption, or a prompt that includes {question}.")
    return {
        name: replace(task, template=templates[name].substitute("question", question.strip()))
        for name, task in tasks.items()
    }


def _remove_image(task: Task) -> Task:
    if task.column.required_inputs == ("image",):
        raise InputError(f"The task {task.name} reads only the image, which --text-only omits.")
    return replace(task, uses_image=False)


def _rename_column(task: Task, name: str) -> Task:
    if name == task.name:
        return task
    _check_column_name(name)
    if name in TASKS:
        raise InputError(f"The column {name!r} belongs to the task of that name. Pass another --output-column.")
    return replace(task, column=replace(task.column, name=name), base_name=task.base_name or task.name)


def _check_column_name(name: str) -> None:
    if not is_writable_column(name):
        raise InputError(
            f"A task cannot write the column {name!r}. Use a lower-case name without a comma or `_provenance`, "
            f"other than {', '.join(STANDARD_COLUMNS)} and prediction."
        )
