"""Finds the batch among a model's inputs and outputs, so that micro-batches and replicas can each take a part."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx

from ipusim.dtypes import Shape
from ipusim.errors import Error
from ipusim.frontend.inputs import Input


class Batch:
    """The batch is the first axis of the first input, or else the dimension that is named for it.

    A model with a fixed batch is a model of one part, so it takes that many times more.
    """

    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self._inputs = {name: spec for name, spec in inputs.items() if spec.shape != ()}
        self._firsts = {name: spec.shape[0] if spec.shape else f"{name}:0" for name, spec in self._inputs.items()}
        required = (name for name, spec in self._inputs.items() if not spec.optional)
        self._leader = min(required, key=lambda name: not _names_batch(self._firsts[name]), default=None)
        self._is_fixed = self._leader is not None and isinstance(self._firsts[self._leader], int)

    def whole_inputs(self, inputs: Mapping[str, Input], parts: int) -> dict[str, Input]:
        """The inputs as the host gives them."""
        found = dict(inputs)
        for name, first in self._firsts.items():
            if self._is_fixed and first == self._firsts[self._leader or ""] and not inputs[name].optional:
                found[name] = replace(inputs[name], shape=(first * parts, *(inputs[name].shape or ())[1:]))
        return found

    def samples(self, shapes: Mapping[str, Shape]) -> int:
        """0 if the first axis may as well be the rows of a matrix, or the batch lies elsewhere."""
        if self._leader is None or not shapes[self._leader] or self._misplaced():
            return 0
        shape, first = shapes[self._leader], self._firsts[self._leader]
        return shape[0] if not self._is_fixed or first == 1 or len(shape) > 2 else 0

    def dims(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The symbolic dimensions that count the batch, and their one size. Each input may have its own name for it."""
        found = [
            (symbol, size, axis)
            for name, spec in self._inputs.items()
            for axis, (symbol, size) in enumerate(zip(spec.shape or (), shapes.get(name, ()), strict=False))
            if isinstance(symbol, str) and size > 1
        ]
        if not found:
            return {}
        # Recurrent models have the batch second. With nothing named for it, the outermost that can shrink stands in.
        _, *place = min(found, key=lambda each: (not _names_batch(each[0]), each[2]))
        return {symbol: size for symbol, size, axis in found if [size, axis] == place}

    def part_shapes(self, shapes: Mapping[str, Shape], parts: int) -> dict[str, Shape]:
        """The shape of a part of each input that holds the batch. Every part gets the other inputs whole."""
        if parts == 1:
            return {}
        if self._leader is None or not shapes[self._leader]:
            raise Error("micro-batches and replicas share out the first axis of the inputs, but this model has none")
        if misplaced := self._misplaced():
            raise Error(
                f"micro-batches and replicas need the batch as the first axis, but {misplaced} has it elsewhere"
            )
        size = shapes[self._leader][0]
        if not size or size % parts:
            raise Error(
                f"the input {self._leader} has a batch of {size}, which is no multiple of the {parts} "
                "micro-batches of all replicas together"
            )
        inner = {each for spec in self._inputs.values() for each in (spec.shape or ())[1:] if isinstance(each, str)}
        if self._firsts[self._leader] in inner:
            raise Error(
                f"the first axis of {self._leader} is no batch: {self._firsts[self._leader]} is also a later axis"
            )
        names = (name for name in self._firsts if name in shapes and shapes[name][:1] == (size,))
        return {name: (size // parts, *shapes[name][1:]) for name in names if self._holds_batch(name, self._leader)}

    def _holds_batch(self, name: str, leader: str) -> bool:
        """For an input whose first axis is as long as the batch, which may be by chance."""
        first, batch = self._firsts[name], self._firsts[leader]
        if first == batch or _names_batch(first):
            return True
        if isinstance(first, int) or (_names_batch(batch) and first != f"{name}:0"):
            return False
        raise Error(
            f"the first axes of {leader} and {name} are equally long, but the model does not say that both are the "
            "batch; give them one name, or the batch a name with 'batch' in it"
        )

    def check_output(
        self, name: str, shape: Shape, declared: onnx.ValueInfoProto | None, part: int, doubled: Callable[[], Shape]
    ) -> None:
        """The parts' outputs are joined along their first axis, which must therefore follow the batch.

        Where the model does not say so, `doubled` gives the output's shape for a batch twice as large.
        """
        symbols = [dim.dim_param for dim in declared.type.tensor_type.shape.dim] if declared else []
        if self._is_fixed or symbols[:1] == [self._firsts[self._leader or ""]]:
            follows = bool(shape) and shape[0] % part == 0
        else:
            follows = bool(shape) and doubled() == (2 * shape[0], *shape[1:])
        if not follows:
            raise Error(
                f"the output {name} does not have the batch as its first axis, "
                "so it cannot be put together from micro-batches or replicas"
            )

    def _misplaced(self) -> str | None:
        return next(
            (name for name, spec in self._inputs.items() if any(map(_names_batch, (spec.shape or ())[1:]))), None
        )


def _names_batch(dimension: int | str) -> bool:
    return isinstance(dimension, str) and "batch" in dimension.lower()
