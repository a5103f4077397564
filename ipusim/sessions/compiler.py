"""Compiles a source for the shapes at hand."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

import numpy as np

from ipusim.dtypes import Array, Shape
from ipusim.errors import Error
from ipusim.frontend.batch import Batch
from ipusim.frontend.inputs import bound_shapes, checked_dims, random_feeds
from ipusim.graph.graph import Graph, Loader
from ipusim.layout.views import Variable
from ipusim.profiling.fit import Remedy
from ipusim.profiling.profile import Profile
from ipusim.scheduler.build import build_schedule
from ipusim.scheduler.chips.unroll import Unrolled
from ipusim.scheduler.costs.pricing import price
from ipusim.scheduler.costs.timeline import timed
from ipusim.scheduler.schedule import Schedule
from ipusim.sessions.remedies import batch_dims, fewest_chips, find_remedies
from ipusim.sessions.sources import Source
from ipusim.support.host_memory import compiling, host_memory
from ipusim.support.progress import Progress


@dataclass(frozen=True)
class Compiled:
    shapes: Mapping[str, Shape]
    #: The values of the inputs that a shape depends on.
    deciding: Mapping[str, Array]
    graph: Graph
    #: The schedule as it is priced: of one replica and micro-batch.
    plan: Schedule
    profile: Profile

    @cached_property
    def _unrolled(self) -> Unrolled:
        return Unrolled(self.plan)

    @property
    def schedule(self) -> Schedule:
        """The schedule as it is run."""
        return self._unrolled.schedule

    def suits(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> bool:
        same = (name in feeds and np.array_equal(feeds[name], value) for name, value in self.deciding.items())
        return shapes == self.shapes and all(same)

    def with_defaults(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs of `schedule`."""
        arrays = dict(feeds)
        for name, value in self.graph.defaults.items():
            shape = self.graph.whole_shape(name)
            if name not in feeds:
                arrays[name] = np.full(shape, value, self.graph.inputs[name].dtype)
            elif feeds[name].shape != shape:
                raise Error(f"the input {name} has the shape {list(feeds[name].shape)}, not {list(shape)}")
        return self._unrolled.feeds(arrays)

    @cached_property
    def state(self) -> dict[str, Variable]:
        """The variables that one run leaves for the next, by names that are the same for any shapes of the inputs."""
        found, seen = {}, Counter[str]()
        for variable in sorted(self.plan.resident, key=lambda variable: variable.index):
            if self.graph.recipes.writers[variable] and variable not in self.graph.constants:
                found[variable.name + "\0" * seen[variable.name]] = variable
                seen[variable.name] += 1
        return found

    def loaders(self, state: Mapping[str, Loader]) -> dict[Variable, Loader]:
        """How to get each resident variable's value, if `state` replaces the first values of some of the state."""
        own = self.graph.loaders | {variable: state[name] for name, variable in self.state.items() if name in state}
        return {variable: own[original] for variable, original in self._unrolled.originals().items()}

    def profile_of(self, trips: Mapping[int, int]) -> Profile:
        """The profile of a run in which the schedule's steps ran so often."""
        if self.profile.exact:
            return self.profile
        return timed(self.profile, self.plan, self._unrolled.source_trips(trips), exact=True)


class Compiler:
    """Its feeds have passed `checked_feeds`."""

    def __init__(self, source: Source, dims: Mapping[str, int] | None, progress: Progress) -> None:
        self._source, self._progress = source, progress
        self._dims = checked_dims(source.inputs, dims or {})
        #: The last two, latest first: with a short last batch, two shapes take turns.
        self._programs: list[Compiled] = []

    def random_inputs(self) -> dict[str, Array]:
        with host_memory():
            return random_feeds(self._source.inputs, self._shapes({}), self._source.seed)

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        shapes = self._shapes(feeds)
        compiled = next((each for each in self._programs if each.suits(shapes, feeds)), None)
        if compiled is None:
            with compiling():
                compiled = self._new(shapes, feeds)
        if not self._programs or compiled is not self._programs[0]:
            self._programs = [compiled, *self._programs[:1]]
        return compiled

    def remedies(self, compiled: Compiled) -> tuple[Remedy, ...]:
        if compiled.profile.memory.fits:
            return ()
        symbols = {name: self._source.inputs[name].shape or () for name in compiled.shapes}

        def estimate(options: Mapping[str, Any]) -> Compiled:
            changes = {"ipus": compiled.graph.deployment.chips, **options}
            dims = changes.pop("dims", {})
            shapes = {
                name: tuple(dims.get(symbol, size) for symbol, size in zip_longest(symbols[name], shape))
                for name, shape in compiled.shapes.items()
            }
            return self._variant(shapes, compiled.deciding, **changes)

        with compiling():
            return find_remedies(estimate, compiled.graph, batch_dims(self._source.inputs, compiled.shapes))

    def _new(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> Compiled:
        graph = self._source.graph(shapes, feeds, self._progress)
        deciding = {name: feeds[name].copy() for name in graph.recipes.deciding}
        first, guess = self._compiled(graph, shapes, deciding), graph.deployment.chips
        if not graph.seeks_chips:
            return first
        return fewest_chips(lambda n: first if n == guess else self._variant(shapes, deciding, ipus=n), graph, guess)

    def _variant(self, shapes: Mapping[str, Shape], deciding: Mapping[str, Array], **changes: Any) -> Compiled:
        return self._compiled(self._source.graph(shapes, deciding, self._progress, **changes), shapes, deciding)

    def _compiled(self, graph: Graph, shapes: Mapping[str, Shape], deciding: Mapping[str, Array]) -> Compiled:
        graph.recipes.feeds = {}
        plan, source = build_schedule(graph, self._progress), self._source
        symbols = (zip(source.inputs[name].shape or (), shape, strict=False) for name, shape in shapes.items())
        dims = {symbol: size for pairs in symbols for symbol, size in pairs if isinstance(symbol, str)}
        defaults = Graph(graph.target, fuse=bool(source.onnx_model), in_place=bool(source.onnx_model)).options
        settings = dims | {name: value for name, value in graph.options.items() if value != defaults[name]}
        profile = replace(
            price(plan),
            model=source.onnx_model.name if source.onnx_model else "",
            settings=tuple((name, str(value)) for name, value in settings.items()),
            samples=Batch(source.inputs).samples(shapes) if source.onnx_model else 0,
        )
        return Compiled(shapes, deciding, graph, plan, profile)

    def _shapes(self, feeds: Mapping[str, Array]) -> dict[str, Shape]:
        return bound_shapes(self._source.inputs, feeds, self._dims, self._source.default_dims)
