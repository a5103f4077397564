"""The memory that is free for an op when it is planned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np

from ipusim.deployment import Deployment
from ipusim.dtypes import Array
from ipusim.graph.mappings import Mappings, bytes_by_tile
from ipusim.ir.operators import Op, OperatorGraph
from ipusim.layout.views import Variable, View
from ipusim.targets.target import Target


@dataclass
class Room:
    #: On the fullest tile, with the op's operands there and its result not yet.
    free_bytes: int
    #: How many ops of a chip, from this one on, are likely to lay their weights out as this one does.
    repeats: float = 1
    #: The share of an op's cycles that is not worth another trial. A model of many kinds of product has some.
    tolerance: float = 0
    #: Set by a planner: whether its choice is also good for an equal op that has other room.
    suits: Callable[[Room], bool] | None = None


class Occupancy:
    """Follows what each tile holds as the ops of a graph are emitted in order.

    A value that has no mapping yet counts as spread evenly. Which chip each op will get is not known, so every chip
    is taken to hold an equal share of what lasts: the weights, and what waits for the backward pass.
    """

    def __init__(self, operators: OperatorGraph, mappings: Mappings, target: Target, deployment: Deployment) -> None:
        self._mappings, self._target, self._chips = mappings, target, deployment.chips
        self._stashes = deployment.stashes(0)
        self._last = {variable: op for op in operators.ops for variable in (*op.writes, *op.reads)}
        self._kept = {
            *operators.constants,
            *operators.state,
            *(v for view in operators.outputs.values() for v in view.variables),
        }
        self._held = np.zeros(target.tiles)
        #: For each live value, how many times over it is held, and on which tiles if that is known.
        self._live: dict[Variable, tuple[float, Array | float]] = {}
        for variable in (*operators.constants, *operators.state):
            self._hold(variable, 0 if variable.is_offchip else deployment.fullest_share, View.of(variable))
        for variable in (each.variable for each in operators.inputs.values() if each.variable in self._last):
            self._hold(variable, 1 / self._chips, View.of(variable))

    @property
    def held_bytes(self) -> float:
        """On the fullest tile."""
        return float(self._held.max())

    def is_read_after(self, variable: Variable, op: Op) -> bool:
        return variable in self._kept or self._last.get(variable, op) is not op

    def after(self, op: Op, current: Callable[[View], View]) -> None:
        """`current` gives the variables that hold a value on the tiles."""
        for variable in dict.fromkeys((*op.reads, *op.writes)):
            copies, size_bytes = self._live.get(variable) or (self._copies(variable, op), 0.0)
            is_needed = self.is_read_after(variable, op)
            had_no_mapping = isinstance(size_bytes, float)
            if not is_needed or had_no_mapping:
                self._held -= size_bytes
                self._live.pop(variable, None)
                if is_needed:
                    self._hold(variable, copies, current(View.of(variable)))

    def _copies(self, variable: Variable, op: Op) -> float:
        if not self._last[variable].is_backward:
            return 1
        return (1 if op.is_backward else self._stashes) / self._chips

    def _hold(self, variable: Variable, copies: float, view: View) -> None:
        tiles, size_bytes = self._target.tiles, cast("Array | float", 0.0)
        for each in view.variables:
            table = self._mappings.fixed(each)
            size_bytes = size_bytes + copies * (
                each.chip_bytes / tiles if table is None else bytes_by_tile(table, each, tiles)
            )
        self._held += size_bytes
        # What is kept is never taken off again, and an array for each weight would be gigabytes on a large chip.
        is_settled = variable in self._kept and not isinstance(size_bytes, float)
        self._live[variable] = copies, np.zeros(()) if is_settled else size_bytes
