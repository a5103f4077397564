"""When each step runs, where chips work at once. A step starts as soon as all of its chips are free."""

import functools
import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from ipusim.profiling.profile import Profile, Span
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.schedule import Schedule


class _Done(NamedTuple):
    """Steps that have run back to back. `after` is the position of those that they had to wait for."""

    end_cycle: int
    after: int
    steps: range


def timed(profile: Profile, schedule: Schedule, trips: Mapping[int, int], *, exact: bool) -> Profile:
    """The profile, if its steps run so many times each."""
    profile, count = profile.with_trips(trips, exact=exact), schedule.placement.micro_batches
    if schedule.placement.chips == count == 1:
        return profile
    steps, pipeline = profile.steps, Pipeline(schedule)
    each_time = [step.trips // (count if number < pipeline.length else 1) for number, step in enumerate(steps)]

    @functools.cache
    def stretches(run: range) -> list[tuple[range, int]]:
        """The run's stretches on the same chips, with their cycles."""
        groups = (list(group) for _, group in itertools.groupby(run, lambda number: steps[number].chips))
        return [(range(g[0], g[-1] + 1), sum(steps[n].trip_cycles.total * each_time[n] for n in g)) for g in groups]

    done, spans = [_Done(0, 0, range(0))], []
    latest = [0] * schedule.placement.chips
    for run, micro_batch in pipeline.order():
        for stretch, cycles in stretches(run):
            if any(each_time[stretch.start : stretch.stop]):
                chips = steps[stretch.start].chips
                after = max((latest[chip] for chip in chips), key=lambda n: done[n].end_cycle)
                spans.append(Span(stretch.start, stretch.stop, done[after].end_cycle, micro_batch))
                for chip in chips:
                    latest[chip] = len(done)
                done.append(_Done(done[after].end_cycle + cycles, after, stretch))

    critical, position = Counter[range](), max(latest, key=lambda each: done[each].end_cycle)
    while position:
        critical[done[position].steps] += 1
        position = done[position].after
    times = {number: times for stretch, times in critical.items() for number in stretch}
    hidden = (replace(step, hidden_trips=step.trips - times.get(n, 0) * each_time[n]) for n, step in enumerate(steps))
    return replace(profile, steps=tuple(hidden), spans=tuple(spans))
