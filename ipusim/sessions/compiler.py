"""Compiles a source for the shapes at hand."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import zip_longest

import numpy as np

from ipusim.batching.inputs import Batch
from ipusim.deployment import FEW_CHIPS
from ipusim.dtypes import Array, Shape
from ipusim.eager.emission import emitted
from ipusim.eager.graph import Graph
from ipusim.errors import Error, OffchipFullError
from ipusim.frontend.inputs import bound_shapes, checked_dims, random_feeds, symbol_sizes
from ipusim.ir.operators import Loader, OperatorGraph, Origin, Residence
from ipusim.ir.sizes import Size, without_sizes
from ipusim.layout.memo import compiling
from ipusim.layout.shares import Share, cut
from ipusim.layout.views import Variable
from ipusim.options import changed_options
from ipusim.planning.search import check_products
from ipusim.profiling.profile import Profile, Suggestion
from ipusim.runtime.backend import Course
from ipusim.scheduler.build import build_schedule
from ipusim.scheduler.chips.unroll import Unrolled
from ipusim.scheduler.costs.counts import is_counted, with_counts
from ipusim.scheduler.costs.pricing import price
from ipusim.scheduler.costs.timeline import timed
from ipusim.scheduler.schedule import Schedule
from ipusim.search.advice import Subject, suggestions
from ipusim.search.chips import fewest_chips
from ipusim.search.figures import figures_of
from ipusim.search.space import BATCH, Point
from ipusim.search.trial import Trial, attempt
from ipusim.sessions.crowding import real_rooms
from ipusim.sessions.sources import Source
from ipusim.support.host_memory import host_memory
from ipusim.support.progress import Progress

_REPLANS = 3
# With a short last batch, two shapes take turns. Sizes that depend on data take many more values.
_KEPT, _KEPT_WITH_SIZES = 2, 16


@dataclass(frozen=True)
class Compiled:
    shapes: Mapping[str, Shape]
    graph: Graph
    #: The schedule as it is priced: of one replica and micro-batch.
    priced: Schedule
    profile: Profile

    @property
    def sizes(self) -> tuple[Size, ...]:
        return self.graph.emitted.sizes if self.graph.emitted else ()

    @property
    def is_probe(self) -> bool:
        return bool(self.graph.emitted and self.graph.emitted.is_probe)

    @cached_property
    def _unrolled(self) -> Unrolled:
        return Unrolled(self.priced)

    @cached_property
    def resident_bytes(self) -> int:
        """On the tiles of one copy of the program, with each constant once."""
        duplicates = self.priced.placement.originals
        return sum(
            variable.chip_bytes * self.priced.placement.copies(variable)
            for variable in self.priced.resident
            if variable not in duplicates and not variable.is_offchip
        )

    @property
    def residence(self) -> Residence:
        priced, counts = self.priced, Counter(variable.likeness for variable in self.priced.resident)
        steps = (step for step in reversed(priced.steps) if not step.only_transfers)
        chips: dict[Hashable, int] = {origin.name: step.place.chip for step in steps for origin, _ in step.shares}
        chips |= {v.likeness: priced.placement.home(v) for v in priced.resident if counts[v.likeness] == 1}
        return Residence({variable.likeness: priced.mappings[variable] for variable in priced.resident}, chips)

    @property
    def schedule(self) -> Schedule:
        """The schedule as it is run."""
        return self._unrolled.schedule

    def suits(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> bool:
        return shapes == self.shapes and (not self.graph.emitted or self.graph.emitted.suits(feeds))

    def schedule_inputs(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The inputs of `schedule`: with the defaults of those that are not fed, and the batch cut into its parts."""
        arrays = dict(feeds)
        for name, (variable, default, _) in self.graph.inputs.items():
            if default is None:
                continue
            shape = self.graph.whole_shape(name)
            if name not in feeds:
                arrays[name] = np.full(shape, default, variable.dtype)
            elif feeds[name].shape != shape:
                raise Error(f"the input {name} has the shape {list(feeds[name].shape)}, not {list(shape)}")
        return self._unrolled.feeds(arrays)

    @cached_property
    def state(self) -> dict[str, list[Variable]]:
        """What one run leaves for the next, by names that are the same for any shapes of the inputs and any chips.

        Each has the variables that hold it: as copies, or as shares.
        """
        found, seen = defaultdict[str, list[Variable]](list), Counter[tuple[str, tuple[Share, ...]]]()
        carried = {each.variable for each in self.graph.carried.values()}
        for variable in sorted(self.priced.resident, key=lambda variable: variable.index):
            if variable in carried:
                found.update(zip(self.part_names(variable.name), self._unrolled.copies(variable), strict=True))
            elif variable in self.graph.state and (variable in self.graph.overwritten or self.is_probe):
                # The pieces of a weight that spans chips have one name.
                key = variable.name, tuple(each for each in variable.shares[:1] if not each.group)
                found[variable.name + "\0" * seen[key]] += self._unrolled.copies(variable)[0]
                seen[key] += 1
        return dict(found)

    def part_names(self, name: str) -> list[str]:
        """What `state` calls each part's copy of an input that is carried from run to run."""
        return [f"{name} (state of part {part})" for part in range(self.graph.deployment.parts)]

    def loaders(self, state: Mapping[str, Loader]) -> dict[Variable, Loader]:
        """How to get each resident variable's value, if `state` replaces the first values of some of the state."""
        given = {each: state[name] for name, variables in self.state.items() if name in state for each in variables}
        own = self.graph.loaders
        return {
            variable: partial(_own_share, variable, given.get(variable) or own[first])
            for variable, first in self._unrolled.originals().items()
        }

    def profile_of(self, course: Course) -> Profile:
        """The profile of a run of `schedule` that took this course."""
        if self.profile.exact:
            return self.profile
        profile = with_counts(self.profile, self.priced, self._unrolled.by_source(course.counts))
        trips = {step: sum(each) for step, each in self._unrolled.by_source(course.trips).items()}
        return timed(profile, self.priced, trips, exact=True)


def _own_share(variable: Variable, load: Loader) -> Array:
    return cut(load(), variable.shares).reshape(variable.shape) if variable.shares else load()


def trial_of(compiled: Compiled, batch: int = 0, beside: Compiled | None = None) -> Trial:
    """`beside` is a program that shares the chips, and needs more of them. A batch of 0 is one sample in each part."""
    graph, deployment = compiled.graph, compiled.graph.deployment
    cache_bytes = deployment.micro_batches * sum(each.variable.chip_bytes for each in graph.carried.values())
    figures = figures_of(compiled.profile, (beside or compiled).profile, cache_bytes * deployment.tensor_parallel)
    return Trial({**graph.options, "ipus": deployment.chips, BATCH: batch or deployment.parts}, figures)


class Compiler:
    """Compiles a model for given input shapes, and keeps the last results. Feeds have passed `checked_feeds`."""

    def __init__(self, source: Source, dims: Mapping[str, int] | None, progress: Progress) -> None:
        self._source, self._progress = source, progress
        self._dims = checked_dims(source.inputs, dims or {})
        #: The latest first.
        self.programs: list[Compiled] = []

    def random_inputs(self) -> dict[str, Array]:
        with host_memory():
            inputs = self._source.inputs
            shapes = {name: shape for name, shape in self.shapes({}).items() if not inputs[name].is_state}
            return random_feeds(inputs, shapes, self._source.options["seed"])

    def compile(self, feeds: Mapping[str, Array]) -> Compiled:
        shapes = self.shapes(feeds)
        compiled = next((each for each in self.programs if each.suits(shapes, feeds)), None)
        if compiled is None:
            with compiling():
                compiled = self._new(shapes, feeds)
        if not compiled.is_probe:
            others = (each for each in self.programs if each is not compiled)
            self.programs = [compiled, *others][: _KEPT_WITH_SIZES if compiled.sizes else _KEPT]
        return compiled

    def forget(self) -> None:
        """For when the source's options have changed."""
        self.programs = []

    def advice(self, compiled: Compiled) -> tuple[Suggestion, ...]:
        """Changes with which a program fits or, if it does, is faster."""
        batch, shapes = Batch(self._source.inputs), compiled.shapes
        # Other shapes would give other sizes, and no input that decides a shape would suit them.
        is_tied = any(not size.missing for size in compiled.sizes)
        samples = dict.fromkeys(batch.symbols(), compiled.profile.samples) if compiled.profile.samples else {}
        dims = {} if is_tied else samples if compiled.profile.memory.fits else batch.dims(shapes)
        first = trial_of(compiled, max(dims.values(), default=0))

        def estimate(point: Point) -> Trial:
            sizes: dict[int | str, int] = dict.fromkeys(dims, int(point[BATCH]))
            symbols = {name: self._source.inputs[name].shape or () for name in shapes}
            other = {
                name: tuple(sizes.get(symbol, size) for symbol, size in zip_longest(symbols[name], shape))
                for name, shape in shapes.items()
            }
            changes = {name: value for name, value in point.items() if name != BATCH and value != first.point[name]}
            changes["ipus"] = point["ipus"]
            return attempt(point, lambda: trial_of(self._variant(other, compiled.graph.deciding, changes)).figures)

        subject = Subject(
            first,
            estimate,
            (lambda size: {"dims": dict.fromkeys(dims, size)}) if dims else None,
            has_samples=bool(dims) and dims.keys() <= samples.keys(),
            settled={"ipus": first.point["ipus"]} if self._source.options["ipus"] == "auto" else {},
        )
        with compiling():
            return suggestions(subject)

    def _new(self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array]) -> Compiled:
        is_auto = self._source.options["ipus"] == "auto"
        first = self._variant(shapes, feeds, {}, is_searching=is_auto)
        if not is_auto or first.is_probe:
            return first
        # Only the programs that may be the answer are kept, since each of a large model takes much memory.
        deciding, deployment, kept = first.graph.deciding, first.graph.deployment, [(trial_of(first), first)]

        def estimate(point: Point) -> Trial:
            try:
                compiled = self._variant(shapes, deciding, {"ipus": point["ipus"]}, is_searching=True)
            except OffchipFullError as error:
                return Trial(point, None, error)
            trial = replace(trial_of(compiled), point=point)
            kept[:] = [*(pair for pair in kept if not trial.fits), (trial, compiled)]
            return trial

        del first
        best = fewest_chips(estimate, kept[0][0], deployment)
        return next(compiled for trial, compiled in kept if trial is best)

    def _variant(
        self, shapes: Mapping[str, Shape], feeds: Mapping[str, Array], changes: Point, *, is_searching: bool = False
    ) -> Compiled:
        """Plans again, with less memory for the products that overflow a tile, if only products do."""
        graph = self._source.graph(shapes, feeds, self._progress, **changes)
        if graph.emitted and graph.emitted.is_probe:
            return self._scheduled(shapes, graph)
        check_products(graph)
        first = last = self._scheduled(shapes, graph)
        rooms: dict[Origin, int] = {}
        # Among many chips, a few more are quicker to find than tighter plans.
        for _ in range(0 if is_searching and graph.deployment.chips > FEW_CHIPS else _REPLANS):
            if last.profile.memory.fits or not graph.emitted:
                break
            if not (rooms := real_rooms(last.priced, last.profile, rooms)):
                break
            before, last = last, self._scheduled(shapes, emitted(graph.emitted, graph.options, self._progress, rooms))
            if np.array_equal(before.profile.memory.peak_bytes, last.profile.memory.peak_bytes):
                break
        return last if last.profile.memory.fits else first

    def _scheduled(self, shapes: Mapping[str, Shape], graph: Graph) -> Compiled:
        source = self._source
        schedule = build_schedule(graph.tile_graph(), graph.options, self._progress)
        settings = symbol_sizes(source.inputs, shapes) | changed_options(graph.options, is_tile_graph=not graph.emitted)
        operators, profile = graph.emitted or OperatorGraph(), price(schedule)
        profile = replace(
            profile,
            notes=(*profile.notes, *operators.notes),
            model=source.name,
            program=profile.program if graph.emitted else "tile graph",
            settings=tuple((name, getattr(value, "__name__", str(value))) for name, value in settings.items()),
            samples=operators.samples,
            exact=profile.exact and not operators.sizes and not any(map(is_counted, schedule.steps)),
        )
        return Compiled(shapes, graph, schedule, profile)

    def shapes(self, feeds: Mapping[str, Array]) -> dict[str, Shape]:
        return bound_shapes(self._source.inputs, without_sizes(feeds), self._dims, self._source.default_dims)
