"""The optimisers' formulas, as maps on the tiles that hold the weights."""

import math
from collections.abc import Callable

from ipusim import ops
from ipusim.dtypes import FLOAT32
from ipusim.ir.tensor import Tensor
from ipusim.kernels import expr
from ipusim.kernels.expr import Expr
from ipusim.ops.primitives.assign import assign
from ipusim.training.optimizers import SGD, Adam, AdamW, Optimizer
from ipusim.training.state import Weight, scalar

#: Updates a weight's master copy, given that and its gradient.
_Rule = Callable[[Weight, Tensor, Tensor], None]


def update(optimizer: Optimizer, gradients: dict[Weight, Tensor], factor: Tensor, rate: Tensor) -> None:
    """Appends one update by the gradients times `factor`, at the learning rate `rate`."""
    graph, kind = rate.graph, type(optimizer).__name__
    with graph.scope("update", kind):
        rule = _sgd(optimizer, rate) if isinstance(optimizer, SGD) else _adam(optimizer, rate)
    decay = 0 if isinstance(optimizer, AdamW) else optimizer.weight_decay

    def decayed(gradient: Expr, factor: Expr, weight: Expr) -> Expr:
        return gradient * factor + weight * decay if decay else gradient * factor

    for weight, gradient in gradients.items():
        with graph.scope(f"{weight.name}.update", kind):
            master = weight.master()
            # Brought to the weight's tiles once, however many maps then read it.
            rule(weight, master, assign(weight.temporary("gradient"), decayed, gradient, factor, master))
            if master is not weight.tensor:
                assign(weight.tensor, lambda x: x, master)


def _sgd(settings: SGD, rate: Tensor) -> _Rule:
    def rule(weight: Weight, master: Tensor, gradient: Tensor) -> None:
        velocity, momentum = gradient, settings.momentum
        if momentum:
            velocity = weight.zeros("momentum")
            assign(velocity, lambda v, g: v * momentum + g, velocity, gradient)
        if settings.nesterov:
            assign(master, lambda w, g, v, rate: w - rate * (g + v * momentum), master, gradient, velocity, rate)
        else:
            assign(master, lambda w, v, rate: w - rate * v, master, velocity, rate)

    return rule


def _adam(settings: Adam, rate: Tensor) -> _Rule:
    (beta1, beta2), decay = settings.betas, settings.weight_decay if isinstance(settings, AdamW) else 0
    count = scalar(rate.graph, "updates", dtype="int32")
    assign(count, lambda count: count + 1, count)
    stride = ops.map(lambda rate, count: rate / _correction(beta1, count), rate, count, wide=True)
    boost = ops.map(lambda count: 1 / expr.sqrt(_correction(beta2, count)), count, wide=True)

    def moved(w: Expr, mean: Expr, square: Expr, rate: Expr, stride: Expr, boost: Expr) -> Expr:
        shrunk = w * (1 - rate * decay) if decay else w
        return shrunk - stride * mean / (expr.sqrt(square) * boost + settings.epsilon)

    def rule(weight: Weight, master: Tensor, gradient: Tensor) -> None:
        mean, square = weight.zeros("first moment"), weight.zeros("second moment")
        assign(mean, lambda mean, g: mean * beta1 + g * (1 - beta1), mean, gradient)
        assign(square, lambda square, g: square * beta2 + g * (1 - beta2) * g, square, gradient)
        assign(master, moved, master, mean, square, rate, stride, boost)

    return rule


def _correction(beta: float, count: Expr) -> Expr:
    """1 - beta ** count, which in float32 would lose half of its digits for a beta of 0.999."""
    return -expr.expm1(expr.cast(count, FLOAT32) * (math.log(beta) if beta else -math.inf))
