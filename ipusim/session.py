"""Sessions and estimates: the path from a model to outputs and a profile."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, Shape
from ipusim.errors import DoesNotFitError, Error, RunError
from ipusim.frontend.inputs import Input, bound_shapes, checked_dims, checked_feeds, random_feeds
from ipusim.frontend.load import Model
from ipusim.graph.graph import Graph
from ipusim.layout.memo import forget
from ipusim.profiling.fit import why_not
from ipusim.profiling.profile import Profile
from ipusim.progress import Progress, silent
from ipusim.runtime.backend import Backend
from ipusim.runtime.engine import Engine
from ipusim.runtime.local import LocalBackend
from ipusim.runtime.ray_backend import RayBackend
from ipusim.scheduler.build import build_schedule
from ipusim.scheduler.pricing import price
from ipusim.scheduler.schedule import Schedule
from ipusim.sources import ModelLike, open_source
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
    seed: int
    fuse: bool
    in_place: bool
    fold_batch_norm: bool


@dataclass(frozen=True)
class _Compiled:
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


class Session:
    """A model on simulated tiles. It compiles on its first run, and keeps the weights on the tiles.

    `model` is an ONNX file or proto, "example:NAME", a `Graph`, or a function (or "file.py:function") that fills one.
    """

    def __init__(
        self,
        model: ModelLike,
        *,
        dims: Mapping[str, int] | None = None,
        gradients: Iterable[str] = (),
        backend: str = "local",
        actors: int | None = None,
        address: str | None = None,
        allow_oom: bool = False,
        progress: Progress = silent,
        **options: Unpack[Options],
    ) -> None:
        _check_backend(backend, actors, address)
        if unknown := options.keys() - Options.__annotations__.keys():
            raise Error(f"there is no option called {min(unknown)}")
        given = {name: value for name, value in options.items() if value is not None}
        names = [gradients] if isinstance(gradients, str) else list(dict.fromkeys(gradients or ()))
        self._source = open_source(model, given, names)
        self._dims = checked_dims(self._source.inputs, dims or {})
        self._on_ray, self._actors, self._address = backend == "ray", actors, address
        self._allow_oom, self._progress = allow_oom, progress
        self._compiled: _Compiled | None = None
        self._profile: Profile | None = None
        self._backend: Backend | None = None
        self._engine: Engine | None = None

    @property
    def inputs(self) -> Mapping[str, Input]:
        """The type and shape of each input."""
        return self._source.inputs

    @property
    def onnx_model(self) -> Model | None:
        """The model as it was read, or None for a tile graph."""
        return self._source.onnx_model

    @property
    def profile(self) -> Profile:
        """The profile of the last run, also if that was refused for not fitting."""
        if self._profile is None:
            raise Error("there is no profile before the first run; ipusim.estimate gives one without running")
        return self._profile

    def random_inputs(self) -> dict[str, Array]:
        """Seeded inputs: standard normal floats, and integers that are 0 or 1."""
        with _host_memory():
            return random_feeds(self.inputs, self._shapes({}), self._source.seed)

    def estimate(self, inputs: Mapping[str, ArrayLike] | None = None) -> Profile:
        """The profile that a run would have. Inputs are needed only where they decide a shape."""
        with _planning():
            return self._compile(checked_feeds(self.inputs, inputs or {}, complete=False)).profile

    def load(self, inputs: Mapping[str, ArrayLike] | None = None) -> None:
        """Compiles, and puts the weights on the tiles. The first run does this by itself."""
        self._loaded(checked_feeds(self.inputs, inputs or {}, complete=False))

    def run(self, inputs: Mapping[str, ArrayLike] | None = None) -> dict[str, Array]:
        """Computes the outputs, in the graph's order."""
        feeds = checked_feeds(self.inputs, {} if inputs is None else inputs, complete=True)
        try:
            with _host_memory():
                engine = self._loaded(feeds)
                assert self._compiled
                outputs = engine.run(self._compiled.with_defaults(feeds), self._progress)
                if not self._compiled.profile.exact:
                    self._profile = self._compiled.profile.with_trips(engine.trips, exact=True)
                return outputs
        except RunError:
            self.close()  # so that the next run starts afresh
            raise

    def close(self) -> None:
        """Frees the tiles, and stops a Ray that the session started. A later run loads the weights again."""
        backend, self._backend, self._engine = self._backend, None, None
        if backend:
            backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _shapes(self, feeds: Mapping[str, Array]) -> dict[str, Shape]:
        return bound_shapes(self.inputs, feeds, self._dims, self._source.default_dims)

    def _compile(self, feeds: Mapping[str, Array]) -> _Compiled:
        shapes = self._shapes(feeds)
        if self._compiled is None or not self._compiled.suits(shapes, feeds):
            graph = self._source.graph(shapes, feeds, self._progress)
            graph.recipes.feeds = {}
            schedule = build_schedule(graph, self._progress)
            deciding = {name: feeds[name].copy() for name in graph.recipes.deciding}
            self._compiled = _Compiled(shapes, deciding, graph, schedule, price(schedule))
            self._engine, self._profile = None, self._compiled.profile
        return self._compiled

    def _loaded(self, feeds: Mapping[str, Array]) -> Engine:
        with _planning():
            compiled = self._compile(feeds)
            if self._engine is None:
                if not compiled.profile.memory.fits and not self._allow_oom:
                    raise DoesNotFitError(why_not(compiled.profile))
                self._backend = self._backend or self._new_backend(compiled.schedule.target.tiles)
                self._engine = Engine(compiled.schedule, compiled.graph.loaders, self._backend, self._progress)
            return self._engine

    def _new_backend(self, tiles: int) -> Backend:
        if not self._on_ray:
            return LocalBackend()
        actors = self._actors or min(_DEFAULT_ACTORS, tiles)
        if actors > tiles:
            raise Error(f"{actors} actors are more than the {tiles} tile(s); each actor needs at least one")
        return RayBackend(actors, self._address)


def estimate(
    model: ModelLike,
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
    gradients: Iterable[str] = (),
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Profile:
    """The cycles and memory that a run would have, without computing anything or reading the weights."""
    return Session(model, dims=dims, gradients=gradients, progress=progress, **options).estimate(inputs)


def _check_backend(backend: str, actors: int | None, address: str | None) -> None:
    if backend not in ("local", "ray"):
        raise Error(f"the backend must be local or ray, not {backend!r}")
    if backend == "local" and (actors is not None or address is not None):
        raise Error("actors and an address are for the ray backend; choose it with --backend ray")
    if actors is not None and (not isinstance(actors, int) or actors < 1):
        raise Error(f"actors must be a whole number, 1 or more, not {actors!r}")
    if actors and actors > _MAX_PRIVATE_ACTORS and address is None:
        raise Error(f"at most {_MAX_PRIVATE_ACTORS} actors run on one machine; for more, give a cluster's address")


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
