"""Outlives the loss of tiles, by building them again and repeating the runs since the last copy of their state.

A run's bits follow from the state and the inputs alone, on any number of actors, so the repeated runs end where the
lost ones did.
"""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ipusim.dtypes import Array
from ipusim.errors import Error, RunError
from ipusim.ir.operators import Loader
from ipusim.layout.memo import compiling
from ipusim.layout.views import Variable
from ipusim.runtime.backend import BATCH_BYTES, Backend, Course, Expendable, Kept, TilesLostError
from ipusim.runtime.engine import Engine, hidden_state
from ipusim.runtime.home import Home
from ipusim.runtime.stash import Stash
from ipusim.scheduler.schedule import Schedule
from ipusim.support.progress import Progress, track

T = TypeVar("T")

_ATTEMPTS = 3
# The state is copied when the inputs since the last copy take this much memory, or their runs took this long. A slow
# copy is made less often, so that copying takes at most this share of the time.
_JOURNAL_BYTES = 64 << 20
_JOURNAL_SECONDS = 10.0
_COPYING_SHARE = 0.05

_log = logging.getLogger("ipusim")


class DurableEngine:
    """An engine with a backend of its own, which it starts when it needs one."""

    def __init__(self, home: Home, progress: Progress) -> None:
        self._home, self._progress = home, progress
        self._backend: Backend | None = None
        self._engine: Engine | None = None
        self._last: tuple[Engine, Kept] | None = None
        self._has_lost_tiles = False

    @property
    def is_loaded(self) -> bool:
        return self._engine is not None

    def load(self, schedule: Schedule, loaders: Mapping[Variable, Loader], kept: Kept, expendable: Expendable) -> None:
        if self._backend and self._backend.groups > schedule.target.tiles:
            self.close()
        self._last = (self._engine, kept) if self._engine and kept else None
        self._engine, self._schedule, self._expendable = None, schedule, expendable
        self._journal = _Journal(loaders, _written(schedule) if self._home.can_fail else [])
        self._attempt(lambda _: None)

    def run(self, inputs: Mapping[str, Array]) -> tuple[dict[str, Array], Course]:
        return self._attempt(lambda engine: (self._journal.run(engine, inputs, self._progress), engine.course))

    def read(self, variables: Sequence[Variable]) -> Iterator[Array]:
        """The values that resident variables have now. Only a few are in memory at a time."""
        for batch in _batches(variables):
            yield from self._attempt(partial(_read, variables=batch))

    def close(self) -> None:
        """Frees the tiles. If their home can fail, the next use builds them again as they were."""
        backend, self._backend, self._engine = self._backend, None, None
        if backend:
            backend.close()

    def _attempt(self, work: Callable[[Engine], T]) -> T:
        failures = 0
        while True:
            try:
                self._engine = self._engine or self._build()
                self._journal.shorten(self._engine)
                return work(self._engine)
            except TilesLostError as error:
                self._has_lost_tiles, failures = True, failures + 1
                self.close()
                if failures == _ATTEMPTS:
                    raise RunError(
                        f"the tiles were lost {failures} times in a row, the last time because {error}. "
                        "If a node is short of memory, use more nodes or a smaller batch"
                    ) from error
                _log.warning("Tiles were lost because %s. Building them again; the results will be the same.", error)

    def _build(self) -> Engine:
        if self._backend is None:
            try:
                self._backend = self._home.start(self._schedule.target.tiles, or_fewer=self._has_lost_tiles)
            except Error as error:
                if self._has_lost_tiles and not isinstance(error, TilesLostError):
                    raise RunError(f"the lost tiles cannot be built again: {error}") from error
                raise
        last, self._last = self._last, None  # A second attempt starts from nothing.
        with compiling():
            engine = Engine(
                self._schedule, self._journal.loaders, self._backend, self._progress, last, self._expendable
            )
        if self._journal.inputs:
            for inputs in track(self._journal.inputs, "Repeating lost runs", self._progress):
                engine.run(inputs)
        return engine


class _Journal:
    """What it takes to bring new tiles to the present: loaders for an earlier state, and the inputs of the runs since.

    `state` lists the resident variables that runs change. If there are none, there is nothing to note.
    """

    def __init__(self, loaders: Mapping[Variable, Loader], state: Sequence[Variable]) -> None:
        self.loaders = loaders
        self.inputs: list[dict[str, Array]] = []
        self._state = state
        self._bytes, self._seconds, self._copy_seconds = 0, 0.0, 0.0
        self._is_copy_due = False

    def run(self, engine: Engine, inputs: Mapping[str, Array], progress: Progress) -> dict[str, Array]:
        if not self._state:
            return engine.run(inputs, progress)
        start, kept = time.monotonic(), {name: array.copy() for name, array in inputs.items()}
        # After a Ctrl-C only the tiles know whether the run had ended.
        self._is_copy_due = True
        outputs = engine.run(inputs, progress)
        self.inputs.append(kept)
        self._bytes += sum(array.nbytes for array in kept.values())
        self._seconds += time.monotonic() - start
        is_slow = self._seconds >= max(_JOURNAL_SECONDS, self._copy_seconds / _COPYING_SHARE)
        self._is_copy_due = is_slow or self._bytes >= _JOURNAL_BYTES
        return outputs

    def shorten(self, engine: Engine) -> None:
        """Replaces the inputs with a copy of the state, if one is due."""
        if self._is_copy_due:
            start = time.monotonic()
            values = (value for batch in _batches(self._state) for value in _read(engine, batch))
            copy = Stash(zip(self._state, values, strict=True))
            newer: dict[Variable, Loader] = {variable: partial(copy.__getitem__, variable) for variable in copy}
            self.loaders, self.inputs = {**self.loaders, **newer}, []
            self._bytes, self._seconds, self._copy_seconds = 0, 0.0, time.monotonic() - start
            self._is_copy_due = False


def _written(schedule: Schedule) -> list[Variable]:
    outputs = (view for step in schedule.steps for vertices in step.vertices for view in vertices.outputs)
    written = {variable for view in outputs for variable in view.variables}
    return [variable for variable in schedule.resident if variable in written] + hidden_state(schedule)


def _batches(variables: Sequence[Variable]) -> Iterator[list[Variable]]:
    batch, size_bytes = [], 0
    for variable in variables:
        batch.append(variable)
        size_bytes += variable.host_bytes
        if size_bytes >= BATCH_BYTES:
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def _read(engine: Engine, variables: Sequence[Variable]) -> list[Array]:
    with compiling():
        return engine.read(variables)
