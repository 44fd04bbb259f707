"""The tasks, by the name of the column that each one fills."""

from stancelab.captioning.tasks import CAPTION, OCR
from stancelab.data.columns import register_column_spec
from stancelab.data.normalization import STANDARD_COLUMNS
from stancelab.llm.task import Task
from stancelab.reasoning.tasks import RATIONALE, SUMMARY, VERDICT
from stancelab.utils.errors import InputError
from stancelab.utils.registry import Registry

TASKS = Registry[Task]("task", {task.name: task for task in (RATIONALE, SUMMARY, CAPTION, OCR, VERDICT)})


def register_task(name: str, task: Task) -> None:
    """Make a task available to `generate`, `train` and `predict` in this process.

    An installed package uses an entry point in the group `stancelab.tasks` instead.

    Args:
        name: The name of the task's column, in lower case.
        task: The task.

    Example:
        >>> template = Template("emotion.v1", "Name the emotion in this post: {text}")
        >>> stancelab.register_task("emotion", Task(ColumnSpec("emotion"), template))
        >>> stancelab.generate("posts.csv", "hf:HuggingFaceTB/SmolVLM-256M-Instruct", tasks="emotion", out="out.csv")
    """
    _check_task_name(name, task)
    TASKS.register(name, task)
    register_column_spec(task.column)


def get_task(name: str) -> Task:
    task = TASKS[name]
    _check_task_name(name, task)
    return task


def _check_task_name(name: str, task: Task) -> None:
    if name != task.name:
        raise InputError(f"The task {name!r} must have the same name as its column, which is {task.name!r}.")
    if name != name.casefold() or name in STANDARD_COLUMNS:
        raise InputError(f"The task name {name!r} must be lower-case, and none of {', '.join(STANDARD_COLUMNS)}.")
