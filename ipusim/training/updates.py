"""The optimisers' formulas, as maps on the tiles that hold the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from ipusim import ops
from ipusim.dtypes import FLOAT16, FLOAT32, compute_type
from ipusim.ir.tensor import Tensor, concatenate
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.kernels.formula import ExprFunction
from ipusim.ops.primitives.assign import assign
from ipusim.training.optimizers import LAMB, LARS, SGD, Adam, AdamW, Optimizer
from ipusim.training.state import Weight, over_shares, scalar

_HALF_MAX = 65504.0


class _Piece(NamedTuple):
    """A weight or, if that spans chips, one of its pieces."""

    weight: Weight
    master: Tensor
    gradient: Tensor


#: Updates the master copies of a weight's pieces.
_Rule = Callable[[Sequence[_Piece]], None]


def update(optimizer: Optimizer, gradients: Mapping[Weight, Tensor], factor: Tensor, rate: Tensor) -> None:
    """Appends one update by the gradients times `factor`, at the learning rate `rate`."""
    graph, kind = rate.graph, type(optimizer).__name__
    if (limit := graph.options["clip_norm"]) is not None:
        with graph.scope("gradient norm", "ClipNorm"):
            factor = _clipped(factor, gradients.values(), float(limit))
    with graph.scope("update", kind):
        rule = _rule(optimizer, rate)
    # The others apply the decay themselves.
    decay = 0 if isinstance(optimizer, AdamW | LAMB | LARS) else optimizer.weight_decay

    def decayed(gradient: Expr, factor: Expr, weight: Expr) -> Expr:
        return gradient * factor + weight * decay if decay else gradient * factor

    def piece(weight: Weight) -> _Piece:
        master = weight.master()
        # Brought to the weight's tiles once, however many maps then read it.
        return _Piece(weight, master, assign(weight.temporary("gradient"), decayed, gradients[weight], factor, master))

    by_name = defaultdict(list)
    for weight in gradients:
        by_name[weight.name].append(weight)
    # Without norms, each piece is done with before the next begins.
    has_norms = isinstance(optimizer, LAMB | LARS)
    for weights in by_name.values() if has_norms else ([weight] for weight in gradients):
        with graph.scope_for(weights[0].name, "update", kind):
            rule(pieces := [piece(weight) for weight in weights])
            for weight, master, _ in pieces:
                weight.take(master)


def _squared_norms(pieces: Sequence[_Piece]) -> list[Tensor]:
    """Those of the whole weight and of its whole gradient."""
    sums = [_squares(each.master)[None] for each in pieces], [_squares(each.gradient)[None] for each in pieces]
    own = [ops.reduce(concatenate(each), "sum", keepdims=True, wide=True) if each[1:] else each[0] for each in sums]
    whole = over_shares(concatenate(own), "sum")
    return [whole[position] for position in range(len(own))]


def _squares(x: Tensor, scale: float = 1) -> Tensor:
    """The sum of those of `x * scale`, in full precision."""

    def square(x: Expr) -> Expr:
        x = expr.cast(x, compute_type(x.dtype))
        return expr.square(x if scale == 1 else x * scale)

    return ops.reduce(ops.map(square, x, wide=True), "sum", wide=True)


def _store(moment: Tensor, function: ExprFunction, *inputs: Tensor) -> None:
    """A moment in half precision saturates, since no step could be skipped for its overflow any more."""

    def saturated(*each: Expr) -> Expr:
        return expr.minimum(expr.maximum(function(*each), -_HALF_MAX), _HALF_MAX)

    assign(moment, saturated if moment.dtype == FLOAT16 else function, *inputs)


def _clipped(factor: Tensor, gradients: Iterable[Tensor], limit: float) -> Tensor:
    """The factor that brings the gradients' norm, taken over all of them, down to the limit."""
    # The limit's square is brought low in float32's range, so that those of exploding gradients stay finite.
    scale = 2.0 ** max(min(round(math.log2(1e-12 / limit)), 0), -100)
    sums = (_squares(gradient, scale)[None] for gradient in gradients)
    each = [x if x.dtype == FLOAT32 else ops.map(lambda x: expr.cast(x, FLOAT32), x, wide=True) for x in sums]
    total = over_shares(ops.reduce(concatenate(each), "sum", wide=True), "sum")
    return ops.map(
        lambda factor, total: expr.minimum(factor, limit * scale / expr.sqrt(total)), factor, total, wide=True
    )


def _rule(optimizer: Optimizer, rate: Tensor) -> _Rule:
    if isinstance(optimizer, SGD):
        return _sgd(optimizer, rate)
    return _lars(optimizer, rate) if isinstance(optimizer, LARS) else _adam(optimizer, rate)


def _lars(settings: LARS, rate: Tensor) -> _Rule:
    decay = settings.weight_decay

    def local_rate(rate: Expr, weights: Expr, gradients: Expr) -> Expr:
        """Where either norm is 0 the paper's rate is 0 or undefined, and a bias of zeros would never move."""
        size, slope = expr.sqrt(weights), expr.sqrt(gradients)
        trust = settings.trust_coefficient * size / (slope + decay * size)
        return rate * expr.where((size > 0) & (slope > 0), trust, 1)

    def rule(pieces: Sequence[_Piece]) -> None:
        own = ops.map(local_rate, rate, *_squared_norms(pieces), wide=True)
        for weight, master, gradient in pieces:
            velocity = weight.zeros("momentum", may_be_half=True)
            operands = velocity, gradient, master, own
            _store(velocity, lambda v, g, w, rate: v * settings.momentum + rate * (g + w * decay), *operands)
            assign(master, lambda w, v: w - v, master, velocity)

    return rule


def _sgd(settings: SGD, rate: Tensor) -> _Rule:
    def rule(pieces: Sequence[_Piece]) -> None:
        ((weight, master, gradient),) = pieces
        velocity, momentum = gradient, settings.momentum
        if momentum:
            velocity = weight.zeros("momentum", may_be_half=True)
            _store(velocity, lambda v, g: v * momentum + g, velocity, gradient)
        if settings.nesterov:
            assign(master, lambda w, g, v, rate: w - rate * (g + v * momentum), master, gradient, velocity, rate)
        else:
            assign(master, lambda w, v, rate: w - rate * v, master, velocity, rate)

    return rule


def _adam(settings: Adam, rate: Tensor) -> _Rule:
    (beta1, beta2), decay = settings.betas, settings.weight_decay if isinstance(settings, AdamW | LAMB) else 0
    count = scalar(rate.graph, "updates", dtype="int32")
    assign(count, lambda count: count + 1, count)
    # LAMB's learning rate comes in only after its step has been measured.
    pace = rate.graph.full((), 1) if isinstance(settings, LAMB) else rate
    stride = ops.map(lambda pace, count: pace / _correction(beta1, count), pace, count, wide=True)
    boost = ops.map(lambda count: 1 / expr.sqrt(_correction(beta2, count)), count, wide=True)

    def step(mean: Expr, square: Expr, stride: Expr, boost: Expr) -> Expr:
        return stride * mean / (expr.sqrt(square) * boost + settings.epsilon)

    def moved(w: Expr, rate: Expr, *moments: Expr) -> Expr:
        return (w * (1 - rate * decay) if decay else w) - step(*moments)

    def trusted(rate: Expr, weights: Expr, steps: Expr) -> Expr:
        return rate * expr.where((weights > 0) & (steps > 0), expr.sqrt(weights) / expr.sqrt(steps), 1)

    def moments(weight: Weight, gradient: Tensor) -> tuple[Tensor, ...]:
        mean, square = weight.zeros("first moment", may_be_half=True), weight.zeros("second moment")
        _store(mean, lambda mean, g: mean * beta1 + g * (1 - beta1), mean, gradient)
        assign(square, lambda square, g: square * beta2 + g * (1 - beta2) * g, square, gradient)
        return mean, square, stride, boost

    def adam(pieces: Sequence[_Piece]) -> None:
        ((weight, master, gradient),) = pieces
        assign(master, moved, master, rate, *moments(weight, gradient))

    def lamb(pieces: Sequence[_Piece]) -> None:
        for weight, master, gradient in pieces:  # The step takes the gradient's place.
            assign(gradient, lambda w, *each: step(*each) + w * decay, master, *moments(weight, gradient))
        own = ops.map(trusted, rate, *_squared_norms(pieces), wide=True)
        for _, master, change in pieces:
            assign(master, lambda w, change, rate: w - rate * change, master, change, own)

    return lamb if isinstance(settings, LAMB) else adam


def _correction(beta: float, count: Expr) -> Expr:
    """1 - beta ** count, which in float32 would lose half of its digits for a beta of 0.999."""
    return -expr.expm1(expr.cast(count, FLOAT32) * (math.log(beta) if beta else -math.inf))
