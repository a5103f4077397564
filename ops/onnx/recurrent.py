"""RNN, GRU and LSTM. One matmul projects all the inputs, and the steps are unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.composites.arithmetic import add
from ipusim.ops.primitives.check import checked
from ipusim.ops.primitives.map import map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.tables import iota
from ipusim.ops.registry import Node, operator

#: Each step is several supersteps of the schedule, so compile time grows with the length.
MAX_STEPS = 4096
_NODES_PER_STEP = 8

Activation = Callable[[Expr], Expr]
Product = Callable[[Tensor, Tensor], Tensor]

# Each function, with the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[ExprFunction, tuple[float, ...]]] = {
    "relu": (lambda x: expr.maximum(x, 0), ()),
    "tanh": (expr.tanh, ()),
    "sigmoid": (expr.sigmoid, ()),
    "affine": (lambda x, alpha, beta: alpha * x + beta, (1, 0)),
    "leakyrelu": (lambda x, alpha: expr.where(x < 0, alpha * x, x), (0.01,)),
    "thresholdedrelu": (lambda x, alpha: expr.where(x < alpha, 0, x), (1,)),
    "scaledtanh": (lambda x, alpha, beta: alpha * expr.tanh(beta * x), (1, 1)),
    "hardsigmoid": (lambda x, alpha, beta: expr.minimum(expr.maximum(alpha * x + beta, 0), 1), (0.2, 0.5)),
    "elu": (lambda x, alpha: expr.where(x < 0, alpha * expr.expm1(x), x), (1,)),
    "softsign": (lambda x: x / (1 + abs(x)), ()),
    "softplus": (lambda x: expr.where(x > 0, x + expr.log1p(expr.exp(-x)), expr.log1p(expr.exp(x))), ()),
}


class Products(NamedTuple):
    """How to multiply by the weights, which come as (input, output)."""

    #: For all directions at once.
    of_inputs: Product = matmul
    #: For each direction.
    of_states: Sequence[Product] = (matmul, matmul)


@dataclass(frozen=True)
class _Cell:
    """One direction's weights and functions. A step takes the projected input and the states, and gives new states."""

    node: Node
    functions: Sequence[Activation]
    multiply: Product
    #: (hidden, gates * hidden)
    recurrence: Tensor
    #: The bias that a GRU with `linear_before_reset` multiplies by its reset gate. The others are in the input.
    last_bias: Tensor
    peepholes: Tensor | None

    def gate(self, number: int, x: Expr) -> Expr:
        limit = self.node.get("clip")
        return self.functions[number](x if limit is None else expr.minimum(expr.maximum(x, -limit), limit))

    def rnn(self, x: Tensor, h: Tensor) -> list[Tensor]:
        return [map(lambda x, h: self.gate(0, x + h), x, self.multiply(h, self.recurrence))]

    def gru(self, x: Tensor, h: Tensor) -> list[Tensor]:
        size = h.shape[1]
        is_linear = self.node.get("linear_before_reset")
        product = self.multiply(h, self.recurrence if is_linear else self.recurrence[:, : 2 * size])
        update, reset = _split(map(lambda x, h: self.gate(0, x + h), x[:, : 2 * size], product[:, : 2 * size]), 2)
        if is_linear:
            past = map(lambda reset, h, bias: reset * (h + bias), reset, product[:, 2 * size :], self.last_bias)
        else:
            past = self.multiply(map(lambda reset, h: reset * h, reset, h), self.recurrence[:, 2 * size :])
        return [map(lambda z, x, past, h: (1 - z) * self.gate(1, x + past) + z * h, update, x[:, 2 * size :], past, h)]

    def lstm(self, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        i, o, f, candidate = _split(add(x, self.multiply(h, self.recurrence)), 4)

        def peeping(gate: Tensor, number: int, c: Tensor) -> Tensor:
            return (
                map(lambda x, p, c: x + p * c, gate, _split(self.peepholes, 3)[number], c) if self.peepholes else gate
            )

        def cell(i: Expr, f: Expr, candidate: Expr, c: Expr) -> Expr:
            i = self.gate(0, i)
            return (1 - i if self.node["input_forget"] else self.gate(0, f)) * c + i * self.gate(1, candidate)

        c = map(cell, peeping(i, 0, c), peeping(f, 2, c), candidate, c)
        return [map(lambda o, c: self.gate(0, o) * self.functions[2](c), peeping(o, 1, c), c), c]


# The step, the number of gates and the default activations.
_KINDS: dict[str, tuple[Callable[..., list[Tensor]], int, list[str]]] = {
    "RNN": (_Cell.rnn, 1, ["Tanh"]),
    "GRU": (_Cell.gru, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_Cell.lstm, 4, ["Sigmoid", "Tanh", "Tanh"]),
}


def _split(x: Tensor, parts: int) -> list[Tensor]:
    size = x.shape[-1] // parts
    return [x[..., part * size : (part + 1) * size] for part in range(parts)]


def _activations(node: Node, directions: int) -> list[list[Activation]]:
    """For each direction. A function takes the next alpha and beta only if it uses them."""
    defaults = _KINDS[node.type][2]
    names = node.get("activations") or defaults * directions
    # RNN's own default names two functions, whatever the direction.
    if len(names) not in (len(defaults) * directions, 2 if node.type == "RNN" else 0):
        raise Error(f"activations must name {len(defaults) * directions} functions, not {names}")
    given = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))

    def bound(name: str) -> Activation:
        if name.lower() not in _ACTIVATIONS:
            raise Error(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
        function, parameters = _ACTIVATIONS[name.lower()]
        values = [next(source, default) for source, default in zip(given, parameters, strict=False)]
        return lambda x: function(x, *values)

    functions = [bound(name) for name in names]
    return [functions[start : start + len(defaults)] for start in range(0, len(names), len(defaults))]


def _check_shapes(**inputs: tuple[Tensor | None, Shape]) -> None:
    for name, (x, shape) in inputs.items():
        if x and x.shape != shape:
            raise Error(f"{name} has the shape {x.shape}, but must have {shape}")


def _unrolled(cell: _Cell, inputs: Tensor, states: list[Tensor], active: Tensor | None, order: int) -> list[Tensor]:
    """All hidden states, then the last states. A sequence keeps its states through the steps past its length."""
    history = []
    for step in range(inputs.shape[0])[::order]:
        new = _KINDS[cell.node.type][0](cell, inputs[step], *states)
        states = [map(expr.where, active[step], *pair) for pair in zip(new, states, strict=True)] if active else new
        history.append(states[0][None])
    y = concatenate(history[::order]) if history else states[0][None][:0]
    return [map(lambda active, y: expr.where(active, y, 0), active, y) if active else y, *states]


@operator(*_KINDS)
def _recurrent(node: Node, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
    return recurrent(node, Products(), x, w, r, *optional)


def recurrent(
    node: Node, products: Products, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None
) -> list[Tensor]:
    bias, lengths, h, c, peepholes = (*optional, *[None] * 5)[:5]
    graph, gates, layout = node.graph, _KINDS[node.type][1], node.get("layout", 0)
    direction = node.choice("direction", "forward", "reverse", "bidirectional")
    orders = {"forward": [1], "reverse": [-1], "bidirectional": [1, -1]}[direction]
    if (x.ndim, r.ndim) != (3, 3):
        raise Error(f"X and R must have 3 axes, not the shapes {x.shape} and {r.shape}")
    if layout not in (0, 1) or not node.get("clip", 1) > 0:
        raise Error(f"layout must be 0 or 1 and clip above 0, not {layout} and {node.get('clip')}")
    x = x.move_axis(layout, 0)
    (steps, batch, features), size, count = x.shape, node.get("hidden_size", r.shape[2]), len(orders)
    if steps > MAX_STEPS:
        raise Error(f"the sequence has {steps:,} steps, and the limit is {MAX_STEPS:,}; run it in pieces")
    node.expansion.spend(steps * count * _NODES_PER_STEP)
    state_shape = (batch, count, size) if layout else (count, batch, size)
    _check_shapes(
        W=(w, (count, gates * size, features)),
        R=(r, (count, gates * size, size)),
        B=(bias, (count, 2 * gates * size)),
        sequence_lens=(lengths, (batch,)),
        initial_h=(h, state_shape),
        initial_c=(c, state_shape),
        P=(peepholes, (count, 3 * size)),
    )
    initial = [each or graph.full(state_shape, 0, x.dtype) for each in ((h, c) if node.type == "LSTM" else (h,))]
    active = None
    if lengths:
        lengths = checked(lengths, "a sequence's length", 0, steps)
        active = map(lambda step, length: step < length, iota(graph, (steps, batch, 1), 0), lengths[:, None])
    inputs = products.of_inputs(x, w.reshape(count * gates * size, features).transpose())
    inputs = inputs.reshape(steps, batch, count, gates * size)
    last_bias = graph.full((count, size), 0, x.dtype)
    if bias:
        own, hidden = _split(bias, 2)
        if node.get("linear_before_reset"):
            last_bias, hidden = hidden[:, 2 * size :], hidden[:, : 2 * size].pad([(0, 0), (0, size)])
        inputs = add(inputs, add(own, hidden))
    results, functions = [], _activations(node, count)
    for n, order in enumerate(orders):
        weights = r[n].transpose(), last_bias[n], peepholes[n] if peepholes else None
        cell = _Cell(node, functions[n], products.of_states[n], *weights)
        results.append(_unrolled(cell, inputs[:, :, n], [s.move_axis(layout, 0)[n] for s in initial], active, order))
    y, *last = (concatenate([each[None] for each in directions]) for directions in zip(*results, strict=True))
    return [y.transpose((2, 1, 0, 3) if layout else (1, 0, 2, 3)), *(state.move_axis(0, layout) for state in last)]
