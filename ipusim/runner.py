"""What every kind of session does: it compiles a source for the shapes at hand, loads it on a backend and runs it."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import zip_longest
from typing import Any, TypedDict

import numpy as np

from ipusim.dtypes import Array, Shape
from ipusim.errors import DoesNotFitError, Error, RunError
from ipusim.frontend.inputs import bound_shapes, checked_dims, random_feeds
from ipusim.graph.graph import Graph, Loader
from ipusim.layout.memo import forget
from ipusim.layout.views import Variable
from ipusim.profiling.fit import Remedy, why_not
from ipusim.profiling.profile import Profile
from ipusim.progress import Progress
from ipusim.remedies import batch_dims, find_remedies
from ipusim.runtime.backend import Backend
from ipusim.runtime.engine import Engine
from ipusim.runtime.local import LocalBackend
from ipusim.runtime.ray_backend import RayBackend
from ipusim.scheduler.build import build_schedule
from ipusim.scheduler.pricing import price
from ipusim.scheduler.schedule import Schedule
from ipusim.sources import Source
from ipusim.targets import Target

_DEFAULT_ACTORS = 2
# An actor is a process of about 90 MB.
_MAX_PRIVATE_ACTORS = 64


class Options(TypedDict, total=False):
    """What a model is compiled for. These are the arguments of `Graph`."""

    target: str | os.PathLike[str] | Target
    tiles: int | None
    precision: str | None
    partials: str
    spread: bool
    memory_proportion: float
    seed: int
    fuse: bool
    in_place: bool
    fold_batch_norm: bool


def given_options(options: Options) -> dict[str, Any]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise Error(f"there is no option called {min(unknown)}")
    return {name: value for name, value in options.items() if value is not None}


@dataclass(frozen=True)
class Home:
    """Where the tiles live."""

    backend: str
    actors: int | None
    address: str | None

    def __post_init__(self) -> None:
        backend, actors, address = self.backend, self.actors, self.address
        if backend not in ("local", "ray"):
            raise Error(f"the backend must be local or ray, not {backend!r}")
        if backend == "local" and (actors is not None or address is not None):
            raise Error("actors and an address are for the ray backend; choose it with --backend ray")
        if actors is not None and (not isinstance(actors, int) or actors < 1):
            raise Error(f"actors must be a whole number, 1 or more, not {actors!r}")
        if actors and actors > _MAX_PRIVATE_ACTORS and address is None:
            raise Error(f"at most {_MAX_PRIVATE_ACTORS} actors run on one machine; for more, give a cluster's address")

    def start(self, tiles: int) -> Backend:
        if self.backend == "local":
            return LocalBackend()
        actors = self.actors or min(_DEFAULT_ACTORS, tiles)
        if actors > tiles:
            raise Error(f"{actors} actors are more than the {tiles} tile(s); each actor needs at least one")
        return RayBackend(actors, self.address)


@dataclass(frozen=True)
class Compiled:
    shapes: Mapping[str, Shape]
    #: The values of the inputs that a shape depends on.
    deciding: Mapping[str, Array]
    graph: Graph
    schedule: Schedule
    profile: Profile

    def suits(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> bool:
        same = (name in feeds and np.array_equal(feeds[name], value) for name, value in self.deciding.items())
        return shapes == self.shapes and all(same)

    def with_defaults(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        arrays = dict(feeds)
        for name, value in self.graph.defaults.items():
            variable = self.graph.inputs[name]
            if name not in feeds:
                arrays[name] = np.full(variable.shape, value, variable.dtype)
            elif feeds[name].shape != variable.shape:
                raise Error(f"the input {name} has the shape {list(feeds[name].shape)}, not {list(variable.shape)}")
        return arrays

    @cached_property
    def state(self) -> dict[str, Variable]:
        """The variables that one run leaves for the next, by names that are the same for any shapes of the inputs."""
        found, seen = {}, Counter[str]()
        for variable in sorted(self.schedule.resident, key=lambda variable: variable.index):
            if self.graph.recipes.writers[variable] and variable not in self.graph.constants:
                found[variable.name + "\0" * seen[variable.name]] = variable
                seen[variable.name] += 1
        return found


class Runner:
    """Its feeds have passed `checked_feeds`.

    With `keeps_state`, what runs leave on the tiles is brought to the host whenever the tiles are given up, and the
    next program starts from it.
    """

    def __init__(
        self,
        source: Source,
        home: Home,
        dims: Mapping[str, int] | None,
        progress: Progress,
        *,
        allow_oom: bool,
        keeps_state: bool = False,
    ) -> None:
        self._source, self._home, self._progress = source, home, progress
        self._dims = checked_dims(source.inputs, dims or {})
        self._allow_oom, self._keeps_state = allow_oom, keeps_state
        #: The last two, latest first: with a short last batch, two shapes take turns.
        self._programs: list[Compiled] = []
        #: That of the last run, or of a program compiled since.
        self.profile: Profile | None = None
        self._backend: Backend | None = None
        self._loaded: tuple[Compiled, Engine] | None = None
        #: The state on the host, and whether the tiles have, or had, a newer one.
        self._state: dict[str, Array] = {}
        self._is_stale = False

    def random_inputs(self) -> dict[str, Array]:
        with _host_memory():
            return random_feeds(self._source.inputs, self._shapes({}), self._source.seed)

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        shapes = self._shapes(feeds)
        compiled = next((each for each in self._programs if each.suits(shapes, feeds)), None)
        if compiled is None:
            with _planning():
                graph = self._source.graph(shapes, feeds, self._progress)
                graph.recipes.feeds = {}
                schedule = build_schedule(graph, self._progress)
                deciding = {name: feeds[name].copy() for name in graph.recipes.deciding}
                compiled = Compiled(shapes, deciding, graph, schedule, price(schedule))
        if not self._programs or compiled is not self._programs[0]:
            self._programs, self.profile = [compiled, *self._programs[:1]], compiled.profile
        return compiled

    def remedies(self, compiled: Compiled) -> tuple[Remedy, ...]:
        if compiled.profile.memory.fits:
            return ()
        symbols = {name: self._source.inputs[name].shape or () for name in compiled.shapes}

        def estimate(options: Mapping[str, Any]) -> Profile:
            changes = dict(options)
            dims = changes.pop("dims", {})
            shapes = {
                name: tuple(dims.get(symbol, size) for symbol, size in zip_longest(symbols[name], shape))
                for name, shape in compiled.shapes.items()
            }
            return price(build_schedule(self._source.graph(shapes, compiled.deciding, self._progress, **changes)))

        with _planning():
            return find_remedies(estimate, compiled.graph, batch_dims(self._source.inputs, compiled.shapes))

    def load(self, compiled: Compiled) -> Engine:
        if self._loaded is None or self._loaded[0] is not compiled:
            if not compiled.profile.memory.fits and not self._allow_oom:
                raise DoesNotFitError(why_not(compiled.profile, self.remedies(compiled)))
            with _planning():
                self._bring_state_home()
                self._loaded = None
                kept = {v: partial(self._state.__getitem__, n) for n, v in compiled.state.items() if n in self._state}
                loaders: dict[Variable, Loader] = {**compiled.graph.loaders, **kept}
                self._backend = self._backend or self._home.start(compiled.schedule.target.tiles)
                self._loaded = compiled, Engine(compiled.schedule, loaders, self._backend, self._progress)
        return self._loaded[1]

    def run(self, compiled: Compiled, feeds: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with _host_memory():
                engine = self.load(compiled)
                self._is_stale = self._keeps_state
                outputs = engine.run(compiled.with_defaults(feeds), self._progress)
        except RunError:
            self.close()  # so that the next run starts afresh
            raise
        if not compiled.profile.exact:
            self.profile = compiled.profile.with_trips(engine.trips, exact=True)
        return outputs

    def state(self, names: Collection[str] | None = None) -> dict[str, Array]:
        """Copies of the state, or of some of it. Before the first run there is none."""
        found = {}
        if self._is_stale:
            if self._loaded is None:
                raise RunError("the trained weights were lost with the tiles; start a new session from a saved model")
            compiled, engine = self._loaded
            variables = {name: variable for name, variable in compiled.state.items() if names is None or name in names}
            with _planning():
                found = dict(zip(variables, engine.read(list(variables.values())), strict=True))
        rest = (name for name in self._state if name not in found and (names is None or name in names))
        return found | {name: self._state[name].copy() for name in rest}

    def close(self) -> None:
        try:
            with contextlib.suppress(RunError):  # Whatever needs the state later is told that it was lost.
                self._bring_state_home()
        finally:
            backend, self._backend, self._loaded = self._backend, None, None
            if backend:
                backend.close()

    def _bring_state_home(self) -> None:
        if self._is_stale:
            self._state = self.state()
            self._is_stale = False

    def _shapes(self, feeds: Mapping[str, Array]) -> dict[str, Shape]:
        return bound_shapes(self._source.inputs, feeds, self._dims, self._source.default_dims)


@contextlib.contextmanager
def _host_memory() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise RunError(f"this machine ran out of memory: {error}") from error


@contextlib.contextmanager
def _planning() -> Iterator[None]:
    try:
        with _host_memory():
            yield
    finally:
        forget()
