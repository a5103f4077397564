"""When each step runs, where chips work at once. A step starts as soon as all that it occupies is free."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipusim.graph.tile_graph import Place
from ipusim.profiling.profile import Profile, Repetition, Span, Step, WireLoad
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.costs.resources import occupied
from ipusim.scheduler.costs.wires import Wire, traffic_of
from ipusim.scheduler.schedule import Schedule

#: Up to so many micro-batches a profile has every span. With more, the ticks that repeat are left out.
MAX_WRITTEN_OUT = 1024


class _Done(NamedTuple):
    """Steps that have run back to back. `after` is the position of those that they had to wait for."""

    end_cycle: int
    after: int
    steps: range


class _Mark(NamedTuple):
    """The start of a tick."""

    tick: int
    #: For each resource, the position of its last work.
    latest: tuple[int, ...]
    spans: int


def timed(profile: Profile, schedule: Schedule, trips: Mapping[int, int], *, exact: bool) -> Profile:
    """The profile, if its steps run so many times each."""
    profile, count = profile.with_trips(trips, exact=exact), schedule.placement.micro_batches
    profile = replace(profile, wires=tuple(_wire_loads(schedule, trips)))
    if schedule.placement.chips == count == 1 and not any(step.is_background for step in profile.steps):
        return profile
    steps, pipeline = profile.steps, Pipeline(schedule)
    each_time = [step.trips // (count if number < pipeline.length else 1) for number, step in enumerate(steps)]
    timeline = _Timeline(steps, each_time, occupied(schedule))
    timeline.run_pipeline(pipeline, count)
    timeline.run(pipeline.rest, None)
    times = {number: times for stretch, times in timeline.critical_path().items() for number in stretch}
    hidden = (replace(step, hidden_trips=step.trips - times.get(n, 0) * each_time[n]) for n, step in enumerate(steps))
    return replace(profile, steps=tuple(hidden), spans=tuple(timeline.spans), repetition=timeline.repetition)


def _wire_loads(schedule: Schedule, trips: Mapping[int, int]) -> Iterator[WireLoad]:
    link, sizes, loads = schedule.target.link, Counter[Place](), Counter[Wire]()
    for number, step in enumerate(schedule.steps):
        sizes[step.place] += step.exchange.wire_bytes * trips.get(number, 0)
    for place, size_bytes in (+sizes).items():
        crossings = traffic_of(link, schedule.placement.machine, place).crossings
        loads.update({wire: count * size_bytes for wire, count in crossings.items()})
    return (WireLoad(wire.sender, wire.receiver, wire.bytes_per_second(link), loads[wire]) for wire in sorted(loads))


class _Timeline:
    """It keeps a clock for each resource."""

    def __init__(self, steps: Sequence[Step], each_time: Sequence[int], resources: Sequence[tuple[int, ...]]) -> None:
        self._steps, self._each_time, self._resources = steps, each_time, resources
        self._done, self._latest = [_Done(0, 0, range(0))], [0] * (max(map(max, resources), default=0) + 1)
        self._stretches = functools.cache(lambda run: list(self._on_same_resources(run)))
        self.spans: list[Span] = []
        self.repetition = Repetition()
        #: The ends of the period that is repeated, and the resource of each position that stands for its repeats.
        self._period: tuple[_Mark, _Mark] | None = None
        self._leaps: dict[int, int] = {}

    def _on_same_resources(self, run: range) -> Iterator[tuple[range, int]]:
        """The run's stretches that take place, with their cycles."""
        for _, group in itertools.groupby(run, self._resources.__getitem__):
            numbers = [(number, self._each_time[number]) for number in group]
            if any(times for _, times in numbers):
                cycles = sum(self._steps[number].trip_cycles.total * times for number, times in numbers)
                yield range(numbers[0][0], numbers[-1][0] + 1), cycles

    def run(self, steps: range, micro_batch: int | None) -> None:
        done, latest = self._done, self._latest
        for stretch, cycles in self._stretches(steps):
            resources = self._resources[stretch.start]
            after = max((latest[each] for each in resources), key=lambda position: done[position].end_cycle)
            self.spans.append(Span(stretch.start, stretch.stop, done[after].end_cycle, micro_batch))
            for each in resources:
                latest[each] = len(done)
            done.append(_Done(done[after].end_cycle + cycles, after, stretch))

    def run_pipeline(self, pipeline: Pipeline, count: int) -> None:
        """While all stages are busy, each tick follows from how far the clocks are apart. So that repeats."""
        seen: dict[tuple[int, ...], list[_Mark]] = defaultdict(list)
        tick, stages = 0, pipeline.ticks - count + 1
        while tick < pipeline.ticks:
            if count > MAX_WRITTEN_OUT and stages <= tick < count and not self._period:
                clocks = [self._done[position].end_cycle for position in self._latest if position]
                marks = seen[tuple(clock - clocks[0] for clock in clocks)]
                marks.append(_Mark(tick, tuple(self._latest), len(self.spans)))
                # Enough is written out that every way through the pipeline is there from its start to its end.
                if len(marks) > 2 and tick - marks[0].tick > 2 * stages:
                    tick += self._leap(marks[-2], marks[-1], count)
            for run, micro_batch in pipeline.tick(tick):
                self.run(run, micro_batch)
            tick += 1

    def _leap(self, start: _Mark, stop: _Mark, count: int) -> int:
        """Passes over as many periods as there are before the pipeline drains, and returns their ticks."""
        done, ticks = self._done, stop.tick - start.tick
        cycles = done[max(stop.latest)].end_cycle - done[max(start.latest)].end_cycle
        times, self._period = (count - 1 - stop.tick) // ticks, (start, stop)
        self.repetition = Repetition(start.spans, stop.spans, times, cycles, ticks)
        for resource, position in enumerate(stop.latest):
            if position:
                self._leaps[len(done)], self._latest[resource] = resource, len(done)
                done.append(_Done(done[position].end_cycle + times * cycles, 0, range(0)))
        return times * ticks

    def critical_path(self) -> Counter[range]:
        """How often each stretch is on it."""
        found, position = Counter[range](), max(self._latest, key=lambda each: self._done[each].end_cycle)
        while position:
            if position in self._leaps:
                position = self._back_through_repeats(self._leaps[position], found)
            found[self._done[position].steps] += 1
            position = self._done[position].after
        return found

    def _back_through_repeats(self, resource: int, found: Counter[range]) -> int:
        """Adds the path through the periods that were passed over, and returns the position before them."""
        assert self._period
        start, stop = self._period

        @functools.cache
        def one_period(resource: int) -> tuple[list[range], int]:
            stretches, position = [], stop.latest[resource]
            while position not in start.latest:
                stretches.append(self._done[position].steps)
                position = self._done[position].after
            return stretches, start.latest.index(position)

        ends = Counter[int]()
        for _ in range(self.repetition.times):
            ends[resource] += 1
            resource = one_period(resource)[1]
        for end, times in ends.items():
            for stretch in one_period(end)[0]:
                found[stretch] += times
        return stop.latest[resource]
