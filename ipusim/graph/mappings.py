"""Keeps each variable's tile mapping, and chooses one where the user has not."""

import copy
from collections import ChainMap
from collections.abc import MutableMapping, Sequence

import numpy as np

from ipusim.dtypes import DType, Ints, Shape, bytes_of, device_bytes
from ipusim.errors import Error
from ipusim.kernels.elementwise import lanes
from ipusim.layout.boxes import Boxes
from ipusim.layout.mappings import linear
from ipusim.layout.memo import memo
from ipusim.layout.regions import coalesce, covered, overlay, stack
from ipusim.layout.views import Variable, View
from ipusim.targets import Target

# A result copies an operand's mapping unless its fullest tile would hold this many times a linear share,
# or the mapping has this many boxes for each tile.
_MAX_IMBALANCE = 3
# A product that runs in slices leaves a box of its result on each tile for each slice.
_MAX_BOXES_PER_TILE = 16
_NEARLY = 1.1


class Mappings:
    """A mapping can be set piece by piece until a program uses the variable; from then on it is fixed."""

    def __init__(self, target: Target, *, spread: bool) -> None:
        self._target = target
        self._spread = spread
        #: For a model, whose layouts are all the compiler's choice: a row of so few elements may lie on one tile.
        self.few_elements = 0.0
        self._fixed: MutableMapping[Variable, Boxes] = {}
        self._pieces: dict[Variable, list[Boxes]] = {}
        self._offers: MutableMapping[Variable, tuple[Boxes, ...]] = {}

    def fork(self) -> "Mappings":
        """A copy for trying a plan, which leaves these as they are."""
        other = copy.copy(self)
        other._fixed, other._offers = ChainMap({}, self._fixed), ChainMap({}, self._offers)
        return other

    def fixed(self, variable: Variable) -> Boxes | None:
        return self._fixed.get(variable)

    def is_in_pieces(self, variable: Variable) -> bool:
        """Whether something has been said of its mapping, which is not yet fixed."""
        return (variable in self._offers or variable in self._pieces) and variable not in self._fixed

    def fix(self, variable: Variable, table: Boxes) -> None:
        self._fixed[variable] = table

    def least_elements(self, storage: DType) -> int:
        """The fewest elements that are worth a tile."""
        return 1 if self._spread else max(1, self._target.tile.min_mapped_bytes // device_bytes(storage))

    def linear(self, shape: Shape, storage: DType) -> Boxes:
        grain = 1 if self._spread else lanes(self._target, storage)
        return linear(shape, self._target.tiles, grain, self.least_elements(storage))

    def is_mapped(self, view: View) -> bool:
        return all(variable in self._fixed or variable in self._pieces for variable in view.variables)

    def of(self, variable: Variable) -> Boxes:
        """Fixes the variable's mapping, as linear if nothing was said."""
        if variable not in self._fixed:
            pieces = self._pieces.get(variable)
            self._fixed[variable] = (
                _joined(variable, pieces) if pieces else self.linear(variable.shape, variable.storage)
            )
        return self._fixed[variable]

    def of_view(self, view: View) -> Boxes:
        return view.push(self.of)

    def assign(self, view: View, table: Boxes) -> None:
        """Maps a view's elements as the user asks."""
        for variable, piece in view.pull_variables(table):
            if variable in self._fixed:
                raise Error(f"the tile mapping of {variable.name} is already in use; set it before anything reads it")
            self._pieces.setdefault(variable, []).append(piece)

    def suggest(self, view: View, table: Boxes) -> None:
        """Maps each unmapped variable of a view by this partition of the view, if it shows each element once."""
        if self.is_mapped(view):
            return
        if view.whole:
            self._fixed[view.whole] = table
            return
        for variable, piece in view.pull_variables(table):
            if not self.is_mapped(View.of(variable)) and _is_partition(piece):
                self._fixed[variable] = piece

    def offer(self, view: View, table: Boxes) -> None:
        """As `suggest`, for a view that may be one of several slices which together show a variable."""
        self.suggest(view, table)
        for variable, piece in view.pull_variables(table):
            if not self.is_mapped(View.of(variable)):
                self._offers[variable] = offers = (*self._offers.get(variable, ()), piece)
                if sum(int(each.volumes.sum()) for each in offers) >= variable.size:
                    whole, default = stack(offers), self.linear(variable.shape, variable.storage)
                    is_good = _is_partition(whole) and fullest(whole) <= _MAX_IMBALANCE * fullest(default)
                    self._fixed[variable] = whole if is_good else default

    def settle(self, view: View) -> None:
        """Fixes the mappings of a view's variables, except those that further slices may still lay out."""
        for variable in view.variables:
            if variable not in self._offers:
                self.of(variable)

    def best_spread(self, views: Sequence[View], shape: Shape, storage: DType) -> Boxes:
        """A mapping for an elementwise result: that of its best-spread operand, or else the linear one.

        Of operands that are about as well spread, it is the newest's, whose step the map may then be fused with.
        Short rows go to the tiles of what is broadcast along them, where the next reduction finds them whole.
        """
        default, limit = self.linear(shape, storage), _MAX_BOXES_PER_TILE * self._target.tiles
        mapped = (view for view in views if view.variables and self.is_mapped(view))
        tables = ((view, self.of_view(view)) for view in sorted(mapped, key=lambda view: -view.variables[0].index))
        whole = [(view, table) for view, table in tables if len(table) <= limit and table.volumes.sum() == table.size]
        least = min((fullest(table) for _, table in whole), default=0)
        for view, table in whole:
            if view.repeats and fullest(table) <= self.few_elements and len(table) == view.variables[0].size:
                return table
            if fullest(table) <= _NEARLY * least:
                return table if fullest(table) <= _MAX_IMBALANCE * fullest(default) else default
        return default


@memo
def fullest(table: Boxes) -> int:
    return int(table.count(1).max())


@memo
def _is_partition(table: Boxes) -> bool:
    return int(table.volumes.sum()) == table.size == covered(table)


def _joined(variable: Variable, pieces: list[Boxes]) -> Boxes:
    """One mapping from pieces. Where they overlap, the later wins."""
    table = stack(pieces)
    if _is_partition(table):
        return table
    cells, box, cell = overlay(table.relabel(0))
    if missing := variable.size - int(cells.volumes.sum()):
        raise Error(f"{missing:,} of the {variable.size:,} elements of {variable.name} are mapped to no tile")
    latest = np.zeros(len(cells), np.int64)
    np.maximum.at(latest, cell, box)
    return coalesce(cells.relabel(table.label[latest]))


tile_counts = memo(Boxes.count)


def bytes_by_tile(table: Boxes, variable: Variable, tiles: int) -> Ints:
    return bytes_of(tile_counts(table, tiles), variable.storage)
