"""Check that a table has what its tasks read, before any request is built."""

from collections.abc import Collection

from stancelab.data import Posts
from stancelab.data.fields import get_field_name
from stancelab.llm.task import Task
from stancelab.utils.errors import InputError


def check_task_inputs(task: Task, posts: Posts) -> None:
    """Raise an `InputError` if `task` cannot be requested for `posts`."""
    if task.verdict_format == "only":
        posts.codebook.require_descriptions()
    if "target" in task.template.fields:
        posts.require_targets()
    task.template.check_columns(posts)


def check_independence(tasks: Collection[Task]) -> None:
    """Raise an `InputError` if a prompt includes a column that one of `tasks` writes, since it would be outdated."""
    written_fields = {get_field_name(task.name) for task in tasks}
    for task in tasks:
        if fields := [field for field in task.template.column_fields if get_field_name(field) in written_fields]:
            raise InputError(
                f"The prompt {task.template.name} includes {{{fields[0]}}}, which this command writes. "
                "Generate that column first, in a command of its own and with a prompt that does not include it."
            )
