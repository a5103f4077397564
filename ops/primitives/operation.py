"""What operations have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from ipusim.errors import Error
from ipusim.ir.tensor import Tensor

P = ParamSpec("P")
R = TypeVar("R", bound=Tensor | tuple[Tensor, ...])

#: The gradient of each input in order, or None if it is zero. One that is given as a function is computed only if it
#: is wanted.
Gradients = Sequence[Tensor | Callable[[], Tensor | None] | None]


def operation(function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function of tensors whose work is one row of the profile."""
    name = function.__name__
    kind = name.title().replace("_", "")

    @functools.wraps(function)
    def call(*arguments: P.args, **keywords: P.kwargs) -> R:
        tensors = [argument for argument in (*arguments, *keywords.values()) if isinstance(argument, Tensor)]
        if not tensors:
            raise Error(f"{name} takes tensors; Graph.constant makes one from an array")
        tensors[0].graph.check(*tensors)
        with tensors[0].graph.scope(name, kind):
            return function(*arguments, **keywords)

    return call


def seeds_of(y: Tensor | tuple[Tensor, ...], dy: Any) -> list[tuple[Tensor, Tensor]]:
    """Each result that has a gradient, with that. The two are as a primitive's `gradient` is given them."""
    pairs = zip(y, dy, strict=True) if isinstance(y, tuple) else [(y, dy)]
    return [(result, gradient) for result, gradient in pairs if gradient]
