"""If, Loop and Scan. A body is scheduled once where its shapes allow that, and is otherwise unrolled."""

import contextlib
import functools
from collections.abc import Callable

from ipusim.dtypes import BOOL, INT64
from ipusim.errors import Error, LimitError, MissingInputError, NotStaticError
from ipusim.graph.instructions import MAX_TRIPS, check_trips
from ipusim.ir.builder import Builder
from ipusim.ir.tensor import Tensor, concatenate, normal_axis
from ipusim.ops.onnx.slicing import window_checks
from ipusim.ops.primitives.assign import Store, assign_all
from ipusim.ops.primitives.control import Loop, check_alike, counted_trips, new_like, select
from ipusim.ops.registry import Node, Subgraph, Value, operator

MAX_UNROLLED_TRIPS = 10_000
# So few trips are unrolled in any case, which lets their maps fuse and saves the copies between trips.
_FEW_TRIPS = 4

_Way = Callable[[], list[Value]]


def _scalar(x: Value) -> Tensor:
    if not isinstance(x, Tensor) or x.size != 1:
        raise Error("a condition or a trip count must be a tensor of one element")
    return x.reshape(())


def _either(first: _Way, second: _Way, node: Node, *, may_cut: bool = False) -> list[Value]:
    """Lowers one way or, if that fails, the other. Only the work of the way that succeeds is kept.

    The host can read no size during the first attempt. With `may_cut`, that way gets a last one in which it can.
    """
    try:
        with node.expansion.attempt(), node.graph.body() as work:
            results = first()
    except LimitError:
        raise
    except Error as error:
        try:
            return second()
        except LimitError:
            raise
        except Error as other:
            if may_cut and isinstance(error, NotStaticError):
                return first()
            raise _more_telling(error, other) from None
    node.graph.extend(work)
    return results


def _more_telling(first: Error, second: Error) -> Error:
    """A missing input is the easiest to remedy. That a value is not static says least, as only one way needs it."""
    for error in (second, first):
        if isinstance(error, MissingInputError):
            return error
    return first if isinstance(second, NotStaticError) and not isinstance(first, NotStaticError) else second


@operator("If")
def _if(node: Node, condition: Tensor) -> list[Value]:
    condition = _scalar(condition)
    bodies: tuple[Subgraph, Subgraph] = node["then_branch"], node["else_branch"]

    def chosen() -> list[Value]:
        return bodies[0 if node.value(condition) else 1]()

    def selected() -> list[Value]:
        _check_keeps_step(node)
        return [*select(condition, *bodies)]

    return chosen() if node.graph.is_constant(condition) else _either(selected, chosen, node)


def _check_keeps_step(node: Node) -> None:
    if node.graph.deployment.parts > 1:
        raise NotStaticError("what it runs depends on the data, so micro-batches and replicas could not keep in step")


@operator("Loop")
def _loop(node: Node, limit: Tensor | None = None, condition: Tensor | None = None, *state: Value) -> list[Value]:
    if limit is None and condition is None:
        raise Error("with neither a trip count nor a condition it would never end")
    limit, condition = limit and _scalar(limit), condition and _scalar(condition)
    unrolled = functools.partial(_unrolled_loop, node, limit, condition, list(state))
    rolled = functools.partial(_rolled_loop, node, limit, condition, list(state))
    if node["body"].outputs != 1 + len(state):
        return unrolled()  # the number of trips is then part of a shape
    is_short = (
        limit is not None and node.graph.is_constant(limit) and condition is None and node.value(limit) <= _FEW_TRIPS
    )
    if not is_short and not node.is_differentiated:
        return _either(rolled, unrolled, node)
    return _either(unrolled, rolled, node, may_cut=True)


def _rolled_loop(node: Node, limit: Tensor | None, condition: Tensor | None, initial: list[Value]) -> list[Value]:
    graph, firsts = node.graph, check_alike(initial, initial, "the values that it carries")
    state, trip, goes_on = [new_like(x) for x in firsts], graph.new((), INT64), graph.new((), BOOL)
    true = graph.constant(True)
    most = limit or graph.constant(2**63 - 1)

    def carry(values: list[Tensor], number: Tensor, step: int, wanted: Tensor) -> None:
        assign_all(
            "carry",
            *(Store(variable, lambda x: x, [value]) for value, variable in zip(values, state, strict=True)),
            Store(trip, lambda number: number + step, [number]),
            Store(goes_on, lambda wanted, number, most: wanted & (number + step < most), [wanted, number, most]),
        )

    with graph.body() as start:
        carry(firsts, graph.constant(0), 0, condition or true)
    with graph.body() as body:
        again, *results = node["body"](trip, true, *state)
        again = true if condition is None else _scalar(again)
        carry(check_alike(results, state, "what it carries from trip to trip"), trip, 1, again)
    count = max(int(node.value(most)), 0) if graph.is_constant(most) else None
    is_counted = all(graph.is_constant(flag) and node.value(flag) for flag in (condition or true, again))
    if count is not None and count > MAX_TRIPS:
        if is_counted:
            raise Error(f"its {count:,} trips are past the limit of {MAX_TRIPS:,}")
        count = None  # exporters write a huge count for a while loop
    conditions = [] if is_counted and count is not None else [goes_on]
    trips = 1 if count is None else count
    if conditions:
        _check_keeps_step(node)
    else:
        check_trips(node.expansion.trips * trips * counted_trips(body))

    def scheduled_once() -> list[Value]:
        graph.append(graph.op(Loop(trips, len(state)), conditions, state, start, body))
        return list(state)

    # A window that moves from trip to trip may reach the end of its axis, and only unrolling can cut it short there.
    sources = graph.ancestors(variable for check in window_checks(body) for variable in check.reads)
    if any(variable in sources for x in (trip, *state) for variable in x.view.variables):
        return _either(lambda: _unrolled_loop(node, limit, condition, initial), scheduled_once, node)
    return scheduled_once()


def _unrolled_loop(node: Node, limit: Tensor | None, condition: Tensor | None, state: list[Value]) -> list[Value]:
    graph, body, carried = node.graph, node["body"], len(state)
    count, true = None if limit is None else int(node.value(limit)), graph.constant(True)
    rows: list[list[Value]] = []
    most = count if count is not None and count <= MAX_UNROLLED_TRIPS else None
    while (count is None or len(rows) < count) and (condition is None or node.value(condition, most)):
        _check_unrolled(len(rows) + 1 if condition or count is None else count)
        with (
            node.expansion.trip(len(rows), count) if count and count <= MAX_UNROLLED_TRIPS else contextlib.nullcontext()
        ):
            again, *results = body(graph.constant(len(rows)), true, *state)
        condition, state = condition and _scalar(again), results[:carried]
        rows.append(results[carried:])
    return state + _stacked(graph, rows, lambda: body(graph.constant(0), true, *state)[1 + carried :])


def _check_unrolled(trips: int) -> None:
    if trips > MAX_UNROLLED_TRIPS:
        raise Error(f"it must be unrolled, and has more trips than the limit of {MAX_UNROLLED_TRIPS:,} for that")


def _stacked(graph: Builder, rows: list[list[Value]], sample: Callable[[], list[Value]]) -> list[Value]:
    """Stacks what each trip yielded. Without trips, a sample that is never run gives the shapes."""
    with graph.body():
        shown = rows or [sample()]
    columns = zip(*(check_alike(row, shown[0], "what its trips yield") for row in shown), strict=True)
    return [concatenate([x[None] for x in column])[: len(rows)] for column in columns]


@operator("Scan")
def _scan(node: Node, *inputs: Tensor | None) -> list[Value]:
    tensors = [x for x in inputs if x]
    if node.opset >= 9:
        return list(_unrolled_scan(node, tensors))
    if inputs[0] is not None:
        raise Error("sequence_lens is not supported; convert the model to opset 9 or later")
    # Opset 8 puts a batch axis in front of everything.
    batch = []
    for item in range(size := tensors[0].shape[0]):
        with node.expansion.trip(item, size):
            batch.append(_unrolled_scan(node, [x[item] for x in tensors]))
    return [concatenate([x[None] for x in column]) for column in zip(*batch, strict=True)]


def _unrolled_scan(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    graph, body, scanned = node.graph, node["body"], node["num_scan_inputs"]
    carried = len(inputs) - scanned
    if scanned < 1 or carried < 0:
        raise Error(f"num_scan_inputs is {scanned}, but it has {len(inputs)} input(s)")

    def listed(name: str, count: int) -> list[int]:
        values: list[int] = node.get(name) or [0] * count
        if len(values) != count:
            raise Error(f"{name} must have {count} entries, not {len(values)}")
        return values

    directions = listed("scan_input_directions" if node.opset >= 9 else "directions", scanned)
    ways = zip(inputs[carried:], listed("scan_input_axes", scanned), directions, strict=True)
    sequences = [x.move_axis(axis, 0)[:: -1 if backwards else 1] for x, axis, backwards in ways]
    if len(lengths := {x.shape[0] for x in sequences}) > 1:
        raise Error(f"its scanned inputs must have one length, not {sorted(lengths)}")
    _check_unrolled(trips := lengths.pop())
    state, rows = inputs[:carried], []
    for trip in range(trips):
        with node.expansion.trip(trip, trips):
            results = body(*state, *(x[trip] for x in sequences))
        state = results[:carried]
        rows.append(results[carried:])
    blanks = [graph.full(x.shape[1:], 0, x.dtype) for x in sequences]
    stacks = [x for x in _stacked(graph, rows, lambda: body(*state, *blanks)[carried:]) if isinstance(x, Tensor)]
    ways = zip(
        stacks, listed("scan_output_axes", len(stacks)), listed("scan_output_directions", len(stacks)), strict=True
    )
    return state + [x[:: -1 if backwards else 1].move_axis(0, normal_axis(axis, x.ndim)) for x, axis, backwards in ways]
