"""The planner of matmuls and convolutions.

A formula ranks every grid, and slices of the product too if memory rules the quickest out. The best few are then
emitted on trial and priced as the schedule will be, until the formula promises nothing quicker.
"""

import difflib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ipusim.dtypes import Array
from ipusim.eager.emission import forced_split, still_split
from ipusim.eager.graph import Graph
from ipusim.eager.room import Room
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor
from ipusim.layout.mappings import ceil_div
from ipusim.planning.grids import CYCLES_PER_BYTE, Limits, is_close, nearest
from ipusim.planning.plans import SLICES, Listing, Plan
from ipusim.planning.products import Estimates, Multiplying, Product, Slicing, estimates, slice_length
from ipusim.planning.trials import Choice, Cost, Operands, run, trial

_SLICE_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
# Slices too small to keep the tiles busy would all pile up on the same few.
_LEAST_SHARE_OF_TILES = 0.8
# Slices are not looked at for less than this gain.
_WORTHWHILE = 1.02
# On a mesh the formula can only guess how far the operands travel.
_MAX_TRIALS = {"crossbar": 4, "mesh": 8}
_MAX_RETRIES = 3
_LISTED = 10
MAX_SLICES = 1024


class Candidate(NamedTuple):
    choice: Choice
    #: By the formula.
    cycles: float
    temporary_bytes: float
    total_bytes: float


class Figures(NamedTuple):
    """By the formula, for the grids of every slicing one after another."""

    cycles: Array
    temporary_bytes: Array
    total_bytes: Array
    tiles: Array
    counts_on_layout: Array


class Search:
    """The plans of one product."""

    def __init__(self, graph: Graph, product: Product, y: Tensor, operands: Operands, split: Mapping[str, int]) -> None:
        self._graph, self._product, self._tensors, self._room = graph, product, (y, operands), graph.room
        self._limits, capacity_bytes = Limits.of(graph), graph.target.tile_memory_bytes
        self._grain = self._limits.grain(product.dtype)
        self._share_bytes = graph.options["memory_proportion"] * capacity_bytes
        # Where not even the result has room, starving the planner would only distort the cycles.
        self._is_full = self._room.free_bytes <= y.size * product.result.element_bytes / graph.target.tiles
        self._free_bytes = np.inf if self._is_full else self._room.free_bytes
        #: What trials have shown the formula to leave out, such as a transposed copy of an operand.
        self._unseen_bytes = 0.0
        self._forced, self._slicing = forced_parts(product, split, graph.target.tiles, self._grain)
        self._estimates: dict[Slicing, Estimates] = {}
        self._costs: dict[Choice, Cost] = {}
        self._add_estimates()

    def best(self) -> Choice:
        candidates = self._shortlist()
        if len(candidates) == 1:
            return candidates[0].choice
        best = self._best_on_trial(candidates)
        for _ in range(_MAX_RETRIES):
            unseen_bytes = _total_bytes(self._costs[best.choice], self._room) - best.total_bytes
            if best.total_bytes + unseen_bytes <= self._free_bytes or unseen_bytes <= self._unseen_bytes:
                break
            self._unseen_bytes = unseen_bytes
            self._add_estimates()
            best = min(best, self._best_on_trial(self._shortlist()), key=self._rank)
        return best.choice

    def _best_on_trial(self, candidates: list[Candidate]) -> Candidate:
        """Once one fits, the next is tried only if the formula promises that it is quicker."""
        best = None
        for each in candidates:
            if best and not self._excess_bytes(best):
                cost = self._costs[best.choice]
                if each.cycles * (1 + self._room.tolerance) >= cost.cycles - cost.rearranging_cycles:
                    break
            if each.choice not in self._costs:
                self._costs[each.choice] = trial(self._graph, self._product, each.choice, *self._tensors, exact=False)
            best = min(best or each, each, key=self._rank)
        assert best
        return best

    def _rank(self, candidate: Candidate) -> tuple[float, float, Choice]:
        cost = self._costs[candidate.choice]
        return self._excess_bytes(candidate), cost.cycles + CYCLES_PER_BYTE * cost.temporary_bytes, candidate.choice

    def suits(self, choice: Choice) -> Callable[[Room], bool]:
        """Tells whether this search would make the same choice in another room, or one as good."""
        figures, cost, planned_bytes, is_full = (
            self._figures(),
            self._costs.get(choice),
            self._room.free_bytes,
            self._is_full,
        )
        within_share = figures.temporary_bytes <= self._share_bytes
        has_room = figures.total_bytes + self._unseen_bytes <= self._free_bytes
        quickest, best = (
            figures.cycles.min(where=each, initial=np.inf) for each in (within_share, within_share & has_room)
        )
        is_cramped = best > _WORTHWHILE * quickest or not has_room.any()

        def test(other: Room) -> bool:
            if is_close(other.free_bytes, planned_bytes) or (is_full and other.free_bytes <= 0):
                return True
            if cost is None:
                return not is_cramped
            return _total_bytes(cost, other) <= other.free_bytes and not (
                is_cramped and other.free_bytes > planned_bytes
            )

        return test

    def plans(self, best: Choice) -> dict[Choice, Plan]:
        """The best, the next few, and some that trade cycles for less memory. All are priced exactly."""
        figures = self._figures()
        order = np.argsort(figures.cycles, kind="stable")
        # Going from quick to slow, those that need a fifth less memory than any before; and of them an even few.
        least_so_far = np.minimum.accumulate(np.floor(4 * np.log2(figures.total_bytes[order] + 1)))
        smaller = order[np.flatnonzero(np.diff(least_so_far)) + 1]
        smaller = smaller[np.unique(np.linspace(0, len(smaller) - 1, min(_LISTED, len(smaller))).astype(np.int64))]
        others = (self._candidate(position).choice for position in (*order[:_LISTED], *smaller))
        return {choice: self._plan(choice) for choice in dict.fromkeys((best, *self._costs, *others))}

    def split(self, choice: Choice) -> dict[str, int]:
        """As `splits=` takes it."""
        names, sizes = [axis.name for axis in self._product.axes], list(self._product.sizes)
        sizes[choice.slicing.axis] = choice.length
        split = dict(zip(names, map(ceil_div, sizes, choice.block), strict=True))
        if choice.slicing.slices > 1:
            split[names[choice.slicing.axis] + SLICES] = choice.slicing.slices
        return split

    def _plan(self, choice: Choice) -> Plan:
        cost, split = trial(self._graph, self._product, choice, *self._tensors, exact=True), self.split(choice)
        tiles = math.prod(split[axis.name] for axis in self._product.axes)
        fits = cost.temporary_bytes <= self._share_bytes and _total_bytes(cost, self._room) <= self._room.free_bytes
        return Plan(split, cost.cycles, cost.temporary_bytes, tiles, fits)

    def _add_slices(self, slicing: Slicing) -> Estimates:
        found = estimates(self._product, self._graph.target, self._grain, slicing, self._forced)
        self._estimates[slicing] = found
        return found

    def _add_estimates(self) -> None:
        """Slices are added only as far as memory calls for them."""
        if self._slicing:
            self._add_slices(self._slicing)
            return
        whole = self._add_slices(Slicing())
        quickest, best = whole.cycles.min(), self._quickest_that_fits(whole)
        tiles = whole.parts.prod(axis=0)[whole.cycles.argmin()]
        for position, axis in enumerate(self._product.axes):
            least = quickest
            for count in _SLICE_COUNTS:
                slicing = Slicing(position, count)
                if best <= _WORTHWHILE * least or count * (self._forced[position] or 1) > axis.size:
                    break
                if ceil_div(axis.size, slice_length(self._product, slicing, self._grain)) < count:
                    continue
                found = self._add_slices(slicing)
                if found.parts.prod(axis=0).max() < _LEAST_SHARE_OF_TILES * tiles:
                    del self._estimates[slicing]
                    break
                least, best = found.cycles.min(), min(best, self._quickest_that_fits(found))

    def _quickest_that_fits(self, found: Estimates) -> float:
        has_room = _total_bytes(found, self._room) + self._unseen_bytes <= self._free_bytes
        return float(found.cycles.min(where=has_room & (found.temporary_bytes <= self._share_bytes), initial=np.inf))

    def _excess_bytes(self, candidate: Candidate) -> float:
        """By how much its trial is over what is free, or over the proportion where the formula kept within that."""
        cost = self._costs[candidate.choice]
        over_share = cost.temporary_bytes - self._share_bytes if candidate.temporary_bytes <= self._share_bytes else 0
        return float(max(_total_bytes(cost, self._room) - self._free_bytes, over_share, 0))

    def _figures(self) -> Figures:
        rows = [
            Figures(
                each.cycles,
                each.temporary_bytes,
                _total_bytes(each, self._room),
                each.parts.prod(axis=0),
                each.counts_on_layout,
            )
            for each in self._estimates.values()
        ]
        return Figures(*map(np.concatenate, zip(*rows, strict=True)))

    def _shortlist(self) -> list[Candidate]:
        """The quickest that fit. If none does, those that come nearest."""
        cycles, temporary_bytes, total_bytes, tiles, counts_on_layout = self._figures()
        has_room = total_bytes + self._unseen_bytes <= self._free_bytes
        allowed = has_room & (temporary_bytes <= self._share_bytes)
        if not allowed.any():
            allowed = nearest(total_bytes, has_room if has_room.any() else ~has_room)
        if self._limits.spread:
            allowed &= tiles == tiles[allowed].max()
        ranks = np.where(allowed, cycles + CYCLES_PER_BYTE * temporary_bytes, np.inf)
        # In case those are disappointed by how the operands really lie, the best that does not count on it joins them.
        surest = _lowest(np.where(counts_on_layout, np.inf, ranks), 1)
        best = _lowest(ranks, _MAX_TRIALS[self._graph.target.exchange.topology])
        return [self._candidate(each) for each in dict.fromkeys([*best, *surest])]

    def _candidate(self, position: int) -> Candidate:
        for slicing, found in self._estimates.items():
            if position < len(found.cycles):
                length = slice_length(self._product, slicing, self._grain)
                choice = Choice(tuple(found.lengths[:, position].tolist()), slicing, length)
                total_bytes = _total_bytes(found, self._room)[position]
                return Candidate(choice, found.cycles[position], found.temporary_bytes[position], total_bytes)
            position -= len(found.cycles)
        raise IndexError(position)


def _total_bytes(of: Estimates | Cost, room: Room) -> Any:
    return of.temporary_bytes + of.lasting_bytes + of.weights_bytes * room.repeats


def forced_parts(
    product: Product, split: Mapping[str, int], tiles: int, grain: int
) -> tuple[tuple[int | None, ...], Slicing | None]:
    """The parts along each axis that a user's split names, and its slicing unless it leaves that open."""
    names = [axis.name for axis in product.axes]
    if unknown := [name for name in split if name.removesuffix(SLICES) not in names]:
        raise Error(f"it has no axis called {unknown[0]} to split; its axes are {', '.join(names)}")
    slices = {
        names.index(name.removesuffix(SLICES)): int(n) for name, n in split.items() if name.endswith(SLICES) and n > 1
    }
    if len(slices) > 1:
        raise Error(f"a product is sliced along one axis, not along {' and '.join(names[each] for each in slices)}")
    forced = tuple(int(split[name]) if name in split else None for name in names)
    if (needed := math.prod(parts or 1 for parts in forced)) > tiles:
        raise Error(f"its split needs {needed:,} tiles, but there are {tiles:,}")
    for position, (axis, parts) in enumerate(zip(product.axes, forced, strict=True)):
        count = slices.get(position, 1)
        if count > axis.size or (parts or 1) > slice_length(product, Slicing(position, count), grain):
            count *= parts or 1
            raise Error(f"its axis {axis.name} is {axis.size:,} long, so it cannot be cut into {count:,} parts")
    if slices:
        if (count := max(slices.values())) > MAX_SLICES:
            raise Error(f"{count:,} slices are past the limit of {MAX_SLICES:,}")
        return forced, Slicing(*slices.popitem())
    is_whole = all(parts or axis.size == 1 for axis, parts in zip(product.axes, forced, strict=True))
    return forced, Slicing() if is_whole or any(name.endswith(SLICES) for name in split) else None


def emit_product(graph: Graph, primitive: Multiplying, y: Tensor, *operands: Tensor) -> Tensor:
    """Plans a product whose operands have elements, and appends its compute sets."""
    product, origin, planner = Product.of(graph, primitive, y, *operands[:2]), graph.origin(), graph.options["planner"]
    search = Search(graph, product, y, operands, forced_split(graph.options, origin) or still_split(graph, operands[1]))
    choice = search.best()
    listing: Listing | None = None
    if isinstance(planner, Listing):
        is_listed = origin.product not in graph.products and origin.has_product(planner.node)
        listing = planner if is_listed else None
        planner = planner.planner
    graph.products[origin.product] = origin
    if planner or listing:
        plans = search.plans(choice)
        ranked = sorted(plans, key=lambda each: (each != choice, not plans[each].fits, plans[each].cycles))
        offered = [replace(plans[each], is_chosen=each == choice) for each in ranked]
        picked = planner(origin.product, list(offered)) if planner else offered[0]
        if not isinstance(picked, Plan) or picked not in offered:
            raise Error(f"the planner must return one of the plans that it is given, not {picked!r:.80}")
        choice = ranked[offered.index(picked)]
        if listing:
            listing.plans[origin.product] = [replace(plans[each], is_chosen=each == choice) for each in ranked]
    # A later op that repeats this one asks whether the choice holds for its own room.
    graph.room.suits = search.suits(choice)
    split = ",".join(f"{axis}:{parts}" for axis, parts in search.split(choice).items())
    with graph.attributed(replace(origin, plan=(origin.product, split))):
        return run(graph, product, choice, y, operands)


def check_products(graph: Graph) -> None:
    """Each node that the options name must have a product."""
    planner = graph.options["planner"]
    for pattern in (*graph.options["splits"], *([planner.node] if isinstance(planner, Listing) else [])):
        if not any(origin.has_product(pattern) for origin in graph.products.values()):
            close = difflib.get_close_matches(pattern, graph.products, cutoff=0)
            hint = f"the closest names are {', '.join(close)}" if close else "the model has none"
            raise Error(f"no node with a matmul or a convolution matches {pattern!r}; {hint}")


def _lowest(values: Array, count: int) -> list[int]:
    """The positions of so many of the lowest finite values, in order. Of equal ones, the first come first."""
    limit = np.partition(values, min(count, len(values)) - 1)[min(count, len(values)) - 1]
    few = np.flatnonzero((values <= limit) & np.isfinite(values))
    found: list[int] = few[np.argsort(values[few], kind="stable")][:count].tolist()
    return found
