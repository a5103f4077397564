"""How long work reports its progress."""

from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

T = TypeVar("T")

#: Called with what is being done, how many of its units are done, and how many there are.
Progress = Callable[[str, int, int], None]


def silent(_task: str, _done: int, _total: int) -> None:
    """Reports nothing."""


def track(items: Collection[T], task: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(task, done, len(items))
        yield item
    progress(task, len(items), len(items))
