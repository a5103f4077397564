"""What a backend is: a home for tile groups, and a way for their messages to travel."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from ipusim.errors import RunError
from ipusim.layout.views import Variable
from ipusim.runtime.routes import Bounds, Message
from ipusim.scheduler.costs.counts import Counts
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress

#: Constants of a new schedule, each with the one of the last schedule that has the same values on the same tiles.
Kept = Mapping[Variable, Variable]
#: Constants that neither the host nor another schedule will ask for, so that their packed form may replace them.
Expendable = frozenset[Variable]

# Resident data travels in batches of about this size: a call for each variable is slow, and one for all holds them all.
BATCH_BYTES = 16 << 20


class Course(NamedTuple):
    """What only a run shows, by step: how often it ran, and its cycles if its vertices count them."""

    trips: Mapping[int, int]
    counts: Counts


class TilesLostError(RunError):
    """A group is gone, with its memory, and the backend is good only for closing. The message is a clause."""


class Backend(Protocol):
    """Sequences of messages have one for each group, in order."""

    @property
    def groups(self) -> int: ...

    def load(self, schedule: Schedule, bounds: Bounds, kept: Kept, expendable: Expendable) -> None:
        """Replaces the groups with ones for a schedule, which hold only what is `kept`."""

    def store(self, shards: Sequence[Message]) -> None:
        """Puts resident data on the tiles."""

    def fetch(self, variables: Sequence[Variable]) -> list[Message]:
        """Reads resident data back."""

    def run(self, inputs: Sequence[Message], progress: Progress) -> tuple[list[Message], Course]:
        """Runs the program once. Returns the groups' parts of the outputs, and the course that it took.

        A run that fails or is interrupted leaves the resident data as it found it.
        """

    def close(self) -> None: ...
