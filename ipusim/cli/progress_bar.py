"""The progress bar."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator

import rich.progress
from rich.console import Console, RenderableType

from ipusim.support.progress import Progress, silent

# Work that ends sooner would only make the bar flicker.
_DELAY_SECONDS = 0.5

# A session outlives the bar that it was opened with, and may go on working under a later one.
_bars: list[rich.progress.Progress] = []


class _DelayedBar(rich.progress.Progress):
    def __init__(self, console: Console) -> None:
        self._shown_from = time.monotonic() + _DELAY_SECONDS
        columns = "{task.description}", rich.progress.BarColumn(), rich.progress.TaskProgressColumn()
        super().__init__(*columns, console=console, transient=True, redirect_stdout=False)

    def get_renderables(self) -> Iterable[RenderableType]:
        return super().get_renderables() if time.monotonic() >= self._shown_from else ()


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """A bar on standard error, if that is a terminal, which is erased at the end. A total of 0 is an unknown one."""
    console = Console(stderr=True)
    # isatty too, because FORCE_COLOR makes rich take a log file for a terminal.
    if not (sys.stderr.isatty() and console.is_interactive):
        yield silent
        return
    with _DelayedBar(console) as bar:
        _bars.append(bar)
        try:
            yield _report
        finally:
            _bars.remove(bar)


@contextlib.contextmanager
def working() -> Iterator[Progress]:
    """Inside the block a progress bar shows, and what the user's own Python prints goes to standard error."""
    with progress_bar() as progress, contextlib.redirect_stdout(sys.stderr):
        yield progress


def _report(task: str, done: int, total: int) -> None:
    for bar in _bars[-1:]:
        if [(shown.description, shown.total or 0) for shown in bar.tasks] != [(task, total)]:
            for finished in bar.task_ids:
                bar.remove_task(finished)
            bar.add_task(task, total=total or None)
        bar.update(bar.task_ids[0], completed=done)
