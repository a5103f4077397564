"""The tile group: a range of tiles with their memory, and the only code that computes."""

from collections.abc import Iterable, Mapping

import numpy as np

from ipusim.dtypes import Array
from ipusim.errors import Error
from ipusim.kernels.moving import copy
from ipusim.kernels.rounding import Rounder, random_bits
from ipusim.layout.views import Variable
from ipusim.runtime.backend import Kept
from ipusim.runtime.launches import Launch, Router, Sends, Site
from ipusim.runtime.routes import Bounds, Message, host_rank, output_needs
from ipusim.runtime.spares import Spares
from ipusim.scheduler.schedule import Schedule

#: How many supersteps have run, which keys stochastic rounding. It stands for the state of the tiles' hardware
#: generators, so it takes none of their memory. Every group has a copy, which is stored and fetched like a shard.
CLOCK = Variable(-2, "(supersteps run)", (1,), np.dtype(np.uint64), np.dtype(np.uint64))


class TileGroup:
    """Holds one buffer for each live variable: its tiles' shards, merged into slabs. It sees nothing else."""

    def __init__(self, schedule: Schedule, bounds: Bounds, rank: int) -> None:
        router = Router(schedule, bounds, rank)
        self.rank = rank
        self._schedule = schedule
        self._parts = [router.step(step) for step in schedule.steps]
        self._to_host = router.sends(output_needs(schedule))
        self._host = host_rank(bounds)
        self._sizes = {variable: int(router.own(variable).volumes.sum()) for variable in schedule.mappings}
        self._written = {
            v for step in schedule.steps for each in step.vertices for o in each.outputs for v in o.variables
        }
        self._memory: dict[Variable, Array] = {}
        #: The variables whose buffer is still the host's array.
        self._borrowed: set[Variable] = set()
        self._spares = Spares()
        #: The group of another program, with which this one shares constants.
        self._other: TileGroup | None = None
        if schedule.rounding.is_stochastic:
            self._memory[CLOCK] = np.zeros(CLOCK.shape, CLOCK.storage)
            self._written.add(CLOCK)

    @property
    def held_bytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._memory.values())

    def store(self, shards: Message) -> None:
        """Takes this group's part of weights or inputs. The host's arrays are never written to."""
        self._memory.update(shards)
        self._borrowed.update(shards)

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
            if variable in self._memory:
                self._spares.give_back(self._memory.pop(variable))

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

        def buffers(variable: Variable, holder: int) -> Array:
            return self._buffer(variable) if holder == self.rank else inbox[holder][variable]

        launches = self._parts[step].launches
        with np.errstate(all="ignore"):
            operands = [
                [
                    access.gather(buffers) if endangered else access.read(buffers)
                    for access, endangered in zip(launch.inputs, launch.endangered, strict=True)
                ]
                for launch in launches
            ]
            self._take_over(self._parts[step].writes)
            for launch, inputs in zip(launches, operands, strict=True):
                direct = [access.in_place(buffers) for access in launch.outputs]
                outputs = [
                    np.empty(access.shape, access.dtype) if window is None else window
                    for access, window in zip(launch.outputs, direct, strict=True)
                ]
                try:
                    self._run(launch, inputs, outputs)
                except Error as error:
                    origin = self._schedule.steps[step].origin
                    raise Error(f"{origin.type} node {origin.name}: {error}") from error
                for access, window, output in zip(launch.outputs, direct, outputs, strict=True):
                    if window is None:
                        access.scatter(output, buffers)
        if CLOCK in self._memory:
            self._memory[CLOCK] = self._memory[CLOCK] + 1

    def _take_over(self, writes: Mapping[Variable, int]) -> None:
        """Gives what is about to be written a buffer of the group's own. Operands that were read keep the host's."""
        for variable in self._borrowed.intersection(writes):
            old = self._memory[variable]
            new = self._spares.take(old.size, old.dtype)
            if writes[variable] < old.size:
                copy(new, old)
            self._memory[variable] = new
            self._borrowed.remove(variable)

    def _run(self, launch: Launch, inputs: list[Array], outputs: list[Array]) -> None:
        if launch.site:
            launch.kernel.run_rounding(inputs, outputs, launch.origin, self._rounder(launch.site))
        else:
            launch.kernel.run(inputs, outputs, launch.origin)

    def _rounder(self, site: Site) -> Rounder:
        rounding = self._schedule.rounding
        if not rounding.is_stochastic:
            return Rounder(rounding)
        key = np.zeros(1, np.uint64)
        for count in (rounding.seed, self._memory[CLOCK][0], site.number):
            key = random_bits(key, np.array([count], np.uint64))
        return Rounder(rounding, random_bits(key, site.copies.places().view(np.uint64)).reshape(site.shape))

    def _buffer(self, variable: Variable) -> Array:
        if variable not in self._memory:
            allocate = np.zeros if variable in self._schedule.zeroed else self._spares.take
            self._memory[variable] = allocate(self._sizes[variable], variable.storage)
        return self._memory[variable]

    def _pack(self, sends: Sends) -> dict[int, Message]:
        messages: dict[int, Message] = {}
        for receiver, contents in sends.items():
            messages[receiver] = message = {variable: np.empty(c.count, variable.storage) for variable, c in contents}
            for variable, copies in contents:
                copies.read(message[variable], self._buffer(variable))
        return messages


def successor(last: TileGroup | None, schedule: Schedule, bounds: Bounds, rank: int, kept: Kept) -> TileGroup:
    """The group for a schedule, with what it keeps of the last one's. Two programs that take turns are routed once."""
    if last is None or not kept:
        return TileGroup(schedule, bounds, rank)
    other = last._other
    group = other if other and other._schedule is schedule else TileGroup(schedule, bounds, rank)
    group.store({new: last._memory[old] for new, old in kept.items()})
    group._other, last._other = last, None
    last._memory.clear()
    return group
