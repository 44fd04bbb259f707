"""Progress reports. They appear only while the `stancelab` logger is enabled for INFO."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from stancelab.utils.errors import replace_control_characters

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 30

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _format_rate(task: Task) -> str:
    rate = task.completed / task.elapsed if task.elapsed else 0
    remaining_time = timedelta(seconds=round((task.remaining or 0) / rate)) if rate else "?"
    return f"{task.completed:,.0f}/{task.total:,.0f}, {rate:,.2f}/s, {remaining_time} left"


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(_format_rate(task))


@contextmanager
def track_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a progress bar or, outside a terminal or notebook, logs a line periodically.

    Advancing by 0 before the first step resets the timer, so that the rate excludes the time to load a model.
    """
    shows_bar = total > 0 and logger.isEnabledFor(logging.INFO) and (console.is_terminal or console.is_jupyter)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), _RateColumn()
    progress = Progress(*columns, console=console, transient=True, speed_estimate_period=1, redirect_stdout=False)
    task_id = progress.add_task(replace_control_characters(title), total=total)
    last_log_time = time.monotonic()

    def advance(step_count: int) -> None:
        nonlocal last_log_time
        if not step_count and not progress.tasks[0].completed:
            progress.reset(task_id)
        progress.advance(task_id, step_count)
        if not shows_bar and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            logger.info(f"{title}: {_format_rate(progress.tasks[0])}")

    with progress if shows_bar else nullcontext():
        yield advance
