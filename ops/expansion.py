"""Counts the nodes that a model expands to, so that a small file cannot keep the compiler busy for ever."""

import contextlib
from collections.abc import Iterator

from ipusim.errors import Error, LimitError

MAX_NODES = 1_000_000
MAX_NESTED_RETRIES = 8


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(
            f"with its functions expanded and its loops unrolled, the model is past the limit of {MAX_NODES:,} nodes"
        )


class Expansion:
    """The first trip of an unrolled loop is charged for all of them, so a loop too long is refused as it begins."""

    def __init__(self) -> None:
        #: The product of the trips of the unrolled loops around the node at hand.
        self.trips = 1
        self._copies = 1
        self._spent = self._foreseen = 0
        self._retries = 0

    def spend(self, nodes: int = 1) -> None:
        self._spent += nodes
        self._foreseen += nodes * self._copies
        check_nodes(max(self._spent, self._foreseen))

    @contextlib.contextmanager
    def trip(self, number: int, count: int) -> Iterator[None]:
        """Surrounds one of the `count` trips of a loop that is being unrolled."""
        outer = self.trips, self._copies
        self.trips *= count
        self._copies *= 0 if number else count
        try:
            self.spend()  # A body need have no nodes.
            yield
        finally:
            self.trips, self._copies = outer

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Surrounds work that is done again another way if it fails. Each such failure around it doubles its cost."""
        outer, self._retries = self._retries, 0
        foreseen = self._foreseen
        try:
            yield
        except Error as error:
            self._retries += 1
            self._foreseen = foreseen
            if self._retries > MAX_NESTED_RETRIES:
                raise LimitError(str(error)) from error
            raise
        finally:
            self._retries = max(outer, self._retries)
