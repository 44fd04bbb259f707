"""A task that writes an `emotion` column. Register it with `stancelab.register_task("emotion", EMOTION)`."""

from stancelab import ColumnSpec, Task, Template

EMOTION = Task(
    # Only posts with text need the column, and a model that truncates it keeps its start.
    column=ColumnSpec("emotion", required_inputs=("text",), keeps_end=False),
    template=Template("emotion.v1", "Post: {text}\n\nWhich emotion does the post express toward {target}?"),
    max_tokens=40,
    uses_image=False,
)
