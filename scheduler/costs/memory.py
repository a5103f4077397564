"""The memory model: the bytes on each tile at each step."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from ipusim.dtypes import Array, Ints
from ipusim.graph.mappings import bytes_by_tile, tile_counts
from ipusim.layout.memo import memo
from ipusim.layout.views import Variable
from ipusim.profiling.profile import ROLES, Lifetime, LiveTensor, Memory, RoleMemory
from ipusim.scheduler.chips.pipeline import Pipeline
from ipusim.scheduler.costs.roles import bytes_in_steps, bytes_on_chips, roles_of
from ipusim.scheduler.schedule import Schedule, Superstep
from ipusim.support.host_memory import require_host_memory
from ipusim.targets import Target


def tile_bytes(schedule: Schedule, variable: Variable) -> Ints:
    """On the tiles of the variable's own chip."""
    return bytes_by_tile(schedule.mappings[variable], variable, schedule.target.tiles) * (not variable.is_offchip)


def offchip_held_bytes(schedule: Schedule) -> list[int]:
    """For each chip."""
    placement, found = schedule.placement, [0] * schedule.placement.chips
    for variable in schedule.resident:
        found[placement.home(variable)] += _offchip_bytes(schedule, variable)
    return found


def _offchip_bytes(schedule: Schedule, variable: Variable) -> int:
    return variable.chip_bytes * schedule.placement.copies(variable) if variable.is_offchip else 0


def own_code(target: Target, steps: Iterable[Superstep]) -> dict[int, Array]:
    """An estimate of the vertex state and the exchange's code on each tile, for each code among some steps.

    Repeated layers call one code, and an operator's repeated steps, such as its slices, are a loop over one.
    """
    sizes, found = target.code, {}
    for step in {(step.origin, step.name, step.vertices[0].kernel): step for step in steps}.values():
        if step.code not in found:
            takes_part = (step.exchange.received_bytes + step.exchange.sent_bytes)[: target.tiles] > 0
            calls = sum(is_busy for _, is_busy in _kernels(step, target.tiles))
            found[step.code] = sizes.exchange_bytes * takes_part + sizes.vertex_bytes * calls
    return found


def shared_code_bytes(target: Target, steps: Iterable[Superstep]) -> Array:
    """Each tile's stacks, and the code of each kind of vertex that it runs."""
    users: dict[object, Array] = defaultdict(lambda: np.zeros(target.tiles, bool))
    for step in {step.code: step for step in steps}.values():
        for kind, is_busy in _kernels(step, target.tiles):
            users[kind] |= is_busy
    return target.code.base_bytes + target.code.kernel_bytes * sum(users.values(), np.zeros(target.tiles))


def _kernels(step: Superstep, tiles: int) -> Iterator[tuple[object, Array]]:
    for each in () if step.only_transfers else step.vertices:
        yield (each.kernel.code, each.outputs[0].storage), tile_counts(each.boxes, tiles) > 0


def code_bytes(target: Target, steps: Sequence[Superstep]) -> Ints:
    """On each tile of a chip that runs these steps."""
    total: Array = sum(own_code(target, steps).values(), shared_code_bytes(target, steps))
    return total.round().astype(np.int64)


class MemoryModel:
    """Moments are the host's writing (-1), each step, and the host's reading."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._pipeline = schedule, Pipeline(schedule)
        self._chips = range(schedule.placement.chips)
        self._roles = roles_of(schedule)
        resident = defaultdict[str, Counter[Variable]](Counter)
        for each in schedule.resident:
            resident[self._roles[each]][each] = schedule.placement.copies(each)
        self._resident_by_role = {role: self._sum(resident[role]) for role in ROLES}
        self._resident_bytes: Ints = np.sum(list(self._resident_by_role.values()), axis=0)
        io, tiles = schedule.placement.io, schedule.target.tiles
        self._host_bytes = (np.arange(tiles) >= tiles - io.tiles) * io.host_bytes
        #: For each moment, a row for each of its chips: live variables, what the exchange delivers, and scratch.
        self.live_bytes = dict(self._walk())

    @staticmethod
    def of(schedule: Schedule) -> "MemoryModel":
        """The partitioner and the profile both ask for that of the schedule that is chosen."""
        return _last_model(schedule)

    def _sum(self, copies: Counter[Variable]) -> Ints:
        total = np.zeros((len(self._chips), self._schedule.target.tiles), np.int64)
        for variable, count in copies.items():
            total[self._schedule.placement.home(variable)] += count * tile_bytes(self._schedule, variable)
        return total

    def _chips_at(self, moment: int) -> list[int]:
        steps = self._schedule.steps
        return list(steps[moment].place.chips if 0 <= moment < len(steps) else self._chips)

    def _buffer_bytes(self, moment: int) -> Ints:
        steps = self._schedule.steps
        if 0 <= moment < len(steps) and not steps[moment].lands_in_place:
            return steps[moment].buffer_bytes
        return np.zeros(self._schedule.target.tiles, np.int64)

    def _walk(self) -> Iterator[tuple[int, Ints]]:
        schedule, home = self._schedule, self._schedule.placement.home
        starting, ending = defaultdict(list), defaultdict(list)
        for variable, (first, last) in schedule.lifetimes.items():
            starting[first].append(variable)
            ending[last].append(variable)
        live, held = self._resident_bytes + self._host_bytes, self._pipeline.held_by_others(-1)
        others = self._sum(held)
        # Repeated layers hold the same, and then share one array.
        distinct: dict[bytes, Ints] = {}
        for moment in range(-1, len(schedule.steps) + 1):
            for variable in starting[moment]:
                live[home(variable)] += tile_bytes(schedule, variable)
            if (now := self._pipeline.held_by_others(moment)) is not held and (now or held):
                held, others = now, self._sum(now)
            chips = self._chips_at(moment)
            data = (live[chips] + others[chips] + self._buffer_bytes(moment)).tobytes()
            if (rows := distinct.get(data)) is None:
                require_host_memory(len(distinct) * len(data), f"a profile on {schedule.target.tiles:,} tiles")
                rows = distinct[data] = np.frombuffer(data, np.int64).reshape(len(chips), -1)
            yield moment, rows
            for variable in ending[moment]:
                live[home(variable)] -= tile_bytes(schedule, variable)

    @cached_property
    def summary(self) -> Memory:
        schedule = self._schedule
        peak_bytes = np.zeros_like(self._resident_bytes)
        for moment, rows in self.live_bytes.items():
            chips = self._chips_at(moment)
            peak_bytes[chips] = np.maximum(peak_bytes[chips], rows)
        steps: list[list[Superstep]] = [[] for _ in self._chips]
        for step in schedule.steps:
            for chip in step.place.chips:
                steps[chip].append(step)
        code = np.array([code_bytes(schedule.target, own) for own in steps])
        fullest = int((peak_bytes + code).argmax())
        chip, tile = divmod(fullest, schedule.target.tiles)

        def is_peak(moment: int) -> bool:
            chips = self._chips_at(moment)
            return chip in chips and bool(self.live_bytes[moment][chips.index(chip), tile] == peak_bytes[chip, tile])

        # A step says more about the cause than the host's writing does, so it wins a tie.
        moment = next(filter(is_peak, range(len(schedule.steps) + 1)), -1)
        lives = dict(self._lifetimes(chip, tile))
        sizes, others = Counter[tuple[str, str, str]](), self._pipeline.held_by_others(moment)
        for variable, life in lives.items():
            copies = (life.first_step <= moment <= life.last_step) * schedule.placement.copies(variable) + others[
                variable
            ]
            sizes[life.name, life.kind, life.role] += copies * life.fullest_tile_bytes
        held = [LiveTensor(name, kind, size, role) for (name, kind, role), size in sizes.items()]
        held.append(LiveTensor("code and vertex state", "code", int(code[chip, tile]), "code"))
        scratch_bytes = int(schedule.steps[moment].scratch_bytes[tile]) if 0 <= moment < len(schedule.steps) else 0
        received_bytes = int(self._buffer_bytes(moment)[tile]) - scratch_bytes
        held.append(LiveTensor("received data", "exchange", received_bytes, "buffers"))
        held.append(LiveTensor("unrolled patches", "temporary", scratch_bytes, "buffers"))
        held.append(LiveTensor("buffers for the host", "exchange", int(self._host_bytes[tile]), "buffers"))
        return Memory(
            capacity_bytes=schedule.target.tile_memory_bytes,
            peak_bytes=(peak_bytes + code).reshape(-1),
            code_bytes=code.reshape(-1),
            resident_bytes=self._resident_bytes.reshape(-1),
            fullest_tile=fullest,
            fullest_step=moment if 0 <= moment < len(schedule.steps) else None,
            fullest_tensors=tuple(
                sorted((item for item in held if item.size_bytes), key=lambda item: -item.size_bytes)
            ),
            lifetimes=tuple(lives.values()),
            offchip_bytes=tuple(offchip_held_bytes(schedule)),
            roles=tuple(self._by_role(lives, code, chip, tile)),
        )

    def _by_role(self, lives: Mapping[Variable, Lifetime], code: Ints, chip: int, tile: int) -> Iterator[RoleMemory]:
        """`tile` of `chip` is the fullest. Buffers are what is live besides the variables."""
        schedule, none = self._schedule, np.zeros(len(self._schedule.steps), np.int64)
        most = [(-1, 0)] * len(self._chips)
        on_tile, is_own = none.copy(), none.copy()
        for moment, rows in self.live_bytes.items():
            for own, row in zip(self._chips_at(moment), rows, strict=True):
                most[own] = max(most[own], (int(row.sum()), moment))
                if own == chip and 0 <= moment < len(none):
                    on_tile[moment], is_own[moment] = row[tile], 1
        on_chips = bytes_on_chips(schedule, self._pipeline, lives, [moment for _, moment in most])
        in_steps = bytes_in_steps(schedule, self._pipeline, lives)
        on_chips["buffers"] = np.array([size_bytes for size_bytes, _ in most]) - sum(on_chips.values())
        in_steps["buffers"] = on_tile - sum(in_steps.values())
        on_chips["code"], in_steps["code"] = code.sum(axis=1), none + code[chip, tile]
        offchip = Counter[str]()
        for variable in schedule.resident:
            offchip[self._roles[variable]] += _offchip_bytes(schedule, variable)
        for role, resident in self._resident_by_role.items():
            chip_bytes, step_bytes = on_chips[role].tolist(), (in_steps[role] * is_own).tolist()
            if any(chip_bytes) or any(step_bytes) or offchip[role]:
                yield RoleMemory(role, resident.reshape(-1), tuple(chip_bytes), tuple(step_bytes), offchip[role])

    def _lifetimes(self, chip: int, tile: int) -> Iterator[tuple[Variable, Lifetime]]:
        schedule, inputs = self._schedule, set(self._schedule.inputs.values())
        for variable in (each for each in schedule.mappings if not each.is_offchip):
            kind = "resident" if variable not in schedule.lifetimes else "input" if variable in inputs else "temporary"
            first, last = schedule.lifetimes.get(variable, (-1, len(schedule.steps)))
            home, sizes = schedule.placement.home(variable), tile_bytes(schedule, variable)
            share = int(sizes[tile]) if home == chip else 0
            copies = schedule.placement.copies(variable) + self._pipeline.held_by_others(last)[variable]
            role = self._roles[variable]
            yield variable, Lifetime(variable.name, kind, home, first, last, int(sizes.sum()), share, copies, role)


_last_model = memo(MemoryModel, size=1)
