"""The tile group: a range of tiles with their memory, and the only code that computes."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error, OtherSizeError
from ipusim.jit.spares import Shelf, Spares
from ipusim.layout.views import Fill, Variable
from ipusim.runtime.backend import Expendable, Kept
from ipusim.runtime.launches import Router, Sends
from ipusim.runtime.meters import Meter
from ipusim.runtime.replay import CLOCK, Replay, Replays
from ipusim.runtime.routes import Bounds, Message, host_rank, output_needs
from ipusim.runtime.totals import Totals, find_totals
from ipusim.scheduler.costs.counts import Counts, is_counted
from ipusim.scheduler.schedule import Schedule

_PADDING = 1.25


class TileGroup:
    """Holds one buffer for each live variable: its tiles' shards, merged into slabs. It sees nothing else.

    Products read weights in a packed form. That replaces an `expendable` weight which nothing else reads. Other weights
    are packed in every run, unless the group `may_double` them. Actors may not, as they are there to spread memory.
    """

    def __init__(
        self,
        schedule: Schedule,
        bounds: Bounds,
        rank: int,
        expendable: Expendable = frozenset(),
        *,
        may_double: bool = False,
        stores_partials: bool = False,
    ) -> None:
        router = Router(schedule, bounds, rank)
        self.rank = rank
        self._schedule = schedule
        self._totals = Totals({}) if stores_partials else find_totals(schedule, bounds, rank)
        self._parts = [router.step(step, self._totals) for step in schedule.steps]
        self._to_host = router.sends(output_needs(schedule))
        self._host = host_rank(bounds)
        self._sizes = {variable: int(router.own(variable).volumes.sum()) for variable in schedule.mappings}
        self._sizes |= {variable: variable.size for variable in self._totals.made}
        self._meters = {
            number: Meter(step.vertices, schedule.target, router.tiles)
            for number, step in enumerate(schedule.steps)
            if is_counted(step)
        }
        self._sizes |= {variable: size for meter in self._meters.values() for variable, size in meter.sizes.items()}
        self._written = {
            v for step in schedule.steps for each in step.vertices for o in each.outputs for v in o.variables
        }
        self._memory: dict[Variable, Array] = {}
        #: The variables whose buffer is still the host's array.
        self._borrowed: set[Variable] = set()
        self._fills: dict[Fill, Array] = {}
        self._spares, self._shelf, self._may_double = Spares(), Shelf(), may_double
        sent = {v for sends in (self._to_host, *(p.sends for p in self._parts)) for to in sends.values() for v, _ in to}
        constants = set(schedule.resident) - self._written
        self._replays = Replays(
            [part.launches for part in self._parts], schedule.rounding, rank, constants, expendable - sent
        )
        #: The group of another program, with which this one shares constants.
        self._other: TileGroup | None = None
        if schedule.rounding.is_stochastic:
            self._memory[CLOCK] = np.zeros(CLOCK.shape, CLOCK.storage)
            self._written.add(CLOCK)

    @property
    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._memory.values()) + self._shelf.held_bytes

    def store(self, shards: Message) -> None:
        """Takes this group's part of weights or inputs. The host's arrays are never written to."""
        self._memory.update(shards)
        self._borrowed.update(shards)

    def start_run(self, inputs: Message) -> None:
        self.store(inputs)
        for meter in self._meters.values():
            meter.reset()

    def counts(self) -> Counts:
        """What this group's tiles have counted in this run."""
        return {step: meter.count for step, meter in self._meters.items()}

    def fetch(self, variables: Iterable[Variable]) -> Message:
        """Copies of this group's part of resident variables."""
        return {variable: self._memory[variable].copy() for variable in variables}

    def snapshot(self) -> Message:
        """What a run may change for good. `restore` undoes a run that broke off."""
        return self.fetch(variable for variable in (*self._schedule.resident, CLOCK) if variable in self._written)

    def restore(self, snapshot: Message) -> None:
        self._memory.update(snapshot)

    def release(self, variables: Iterable[Variable]) -> None:
        for variable in variables:
            self._borrowed.discard(variable)
            if (buffer := self._memory.pop(self._totals.stand_ins.get(variable, variable), None)) is not None:
                self._spares.give_back(buffer)

    def flag(self, variable: Variable) -> bool:
        """A predicate, of which each tile has a copy."""
        return bool(self._memory[variable][0])

    def senders(self, step: int) -> frozenset[int]:
        """The groups whose messages a step must wait for."""
        return self._parts[step].senders

    def send(self, step: int) -> dict[int, Message]:
        """The exchange: one message for each group that needs elements from this one."""
        return self._pack(self._parts[step].sends)

    def outputs(self) -> Message:
        """This group's elements of the outputs."""
        return self._pack(self._to_host).get(self._host, {})

    def compute(self, step: int, inbox: Mapping[int, Message]) -> None:
        """Runs a step's vertices on what the group owns and what `inbox` brought."""
        if (part := self._parts[step]).launches:
            replay = routine, reads, writes, replaces = self._replays[step]
            buffers = [self._source(source, holder, inbox) for source, holder in reads]
            shelf = self._shelf if self._may_double or self._is_no_larger(replay) else None
            self._take_over(part.writes)
            try:
                routine.run([*buffers, *map(self._buffer, writes)], self._spares, shelf)
            except OtherSizeError:
                raise
            except Error as error:
                origin = self._schedule.steps[step].origin
                raise type(error)(f"{origin.type} node {origin.name}: {error}") from error
            if replaces and self._memory[replaces[0]].size:
                self._drop_packed(replay, buffers)
        if meter := self._meters.get(step):
            meter.add_trip(self._memory)
            self.release(meter.sizes)
        if self._schedule.rounding.is_stochastic:
            self._memory[CLOCK] = self._memory[CLOCK] + 1

    def _is_no_larger(self, replay: Replay) -> bool:
        """Whether packed weights would replace their originals in about as much memory, as quantised ones do not."""
        own_bytes = sum(self._sizes[variable] * variable.storage.itemsize for variable in replay.replaces)
        return replay.routine.kept_bytes <= _PADDING * own_bytes

    def _drop_packed(self, replay: Replay, buffers: list[Array]) -> None:
        """Empty arrays stand for the weights from now on, if their packed form was kept."""
        routine, empty = replay.routine, {variable: np.empty(0, variable.storage) for variable in replay.replaces}
        if packed := self._shelf.find(routine.key, [buffers[number] for number in routine.sources]):
            self._shelf.keep(routine.key, list(empty.values()), packed)
            self._memory.update(empty)

    def _take_over(self, writes: Mapping[Variable, int]) -> None:
        """Gives what is about to be written a buffer of the group's own. Operands that were read keep the host's."""
        for variable in self._borrowed.intersection(writes):
            old = self._memory[variable]
            new = self._spares.take(old.size, old.dtype)
            if writes[variable] < old.size:
                new[...] = old
            self._memory[variable] = new
            self._borrowed.remove(variable)

    def _source(self, source: Variable | Fill, holder: int, inbox: Mapping[int, Message]) -> Array:
        if isinstance(source, Fill):
            return self._fills[source] if source in self._fills else self._fills.setdefault(source, source.value)
        return self._buffer(source) if holder == self.rank else inbox[holder][source]

    def _buffer(self, variable: Variable) -> Array:
        if (buffer := self._memory.get(variable)) is None:
            allocate = np.zeros if variable in self._schedule.zeroed else self._spares.take
            self._memory[variable] = buffer = allocate(self._sizes[variable], variable.storage)
        return buffer

    def _pack(self, sends: Sends) -> dict[int, Message]:
        messages: dict[int, Message] = {}
        for receiver, contents in sends.items():
            messages[receiver] = message = {variable: np.empty(c.count, variable.storage) for variable, c in contents}
            for variable, copies in contents:
                copies.read(message[variable], self._buffer(variable))
        return messages


def successor(last: TileGroup | None, schedule: Schedule, kept: Kept, new_group: Callable[[], TileGroup]) -> TileGroup:
    """The group for a schedule, with what it keeps of the last one's. Two programs that take turns are routed once."""
    if last is None or not kept:
        return new_group()
    group = last._other if last._other and last._other._schedule is schedule else new_group()
    group.store({new: last._memory[old] for new, old in kept.items()})
    group._other, group._shelf, last._other = last, last._shelf, None
    last._memory.clear()
    return group
