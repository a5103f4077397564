"""Finds the batch among a model's inputs."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ipusim.dtypes import Shape, is_float
from ipusim.errors import Error
from ipusim.frontend.inputs import Input

#: The nodes that go through their input's first axis step by step, so that the batch is likely the second.
RECURRENT = ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM", "Scan")


class Batch:
    """The batch is the dimension that is named for it, or else the first axis of the first input.

    It is `axis` of the input `leader`. A model whose first axis is fixed is a model of one part, so it takes that many
    times more.
    """

    def __init__(self, inputs: Mapping[str, Input]) -> None:
        self._inputs = {name: spec for name, spec in inputs.items() if spec.shape != ()}
        self._shapes = {name: spec.shape or (f"{name}:0",) for name, spec in self._inputs.items()}
        self._required = [name for name, spec in self._inputs.items() if spec.is_state or not spec.optional]
        places = [(name, axis) for name in self._required for axis in range(len(self._shapes[name]))]
        named = [(name, axis) for name, axis in places if _names_batch(self._shapes[name][axis])]
        self.leader, self.axis = min(named or places, key=lambda place: place[1], default=("", 0))
        self.is_fixed = isinstance(self._dimension, int) and self.axis == 0

    @property
    def _dimension(self) -> int | str:
        return self._shapes[self.leader][self.axis] if self.leader else ""

    def unfixed(self) -> "Batch":
        """The same axis, as if the model took any size along it."""
        other = copy.copy(self)
        other.is_fixed = False
        return other

    def others(self, mixer: str) -> Iterator["Batch"]:
        """Where else the batch may be, since a node of the type `mixer` works along this axis."""
        if _names_batch(self._dimension):
            return
        seen = {self._dimension}
        for name, axis in ((name, axis) for name in self._required for axis in (0, 1)):
            shape = self._shapes[name]
            # The last axis of a matrix of floats has its features.
            if axis >= len(shape) or (axis and len(shape) == 2 and is_float(self._inputs[name].dtype)):
                continue
            is_symbolic = isinstance(shape[axis], str) and shape[axis] not in seen and not self.is_fixed
            if is_symbolic or (axis and mixer in RECURRENT):
                other = self.unfixed()
                other.leader, other.axis = name, axis
                seen.add(shape[axis])
                yield other

    def explanation(self) -> str:
        if _names_batch(self._dimension):
            return "Run the batch whole"
        return (
            f"The batch was taken to be axis {self.axis} of {self.leader}; "
            "if it is another, give that dimension a name with 'batch' in it"
        )

    def rounded_up(self, sizes: Mapping[str, int], parts: int) -> dict[str, int]:
        """Sizes of symbolic dimensions, with the batch's as the next multiple of `parts`."""
        return {name: size + -size % parts * (name == self._dimension) for name, size in sizes.items()}

    def whole_inputs(self, inputs: Mapping[str, Input], parts: int) -> dict[str, Input]:
        """The inputs as the host gives them."""
        found = dict(inputs)
        for name in self._required if self.is_fixed else ():
            first, *rest = self._shapes[name]
            if first == self._dimension and parts > 1:
                remark = f": its fixed batch of {first} for each of {parts} parts. {self.explanation()}"
                found[name] = replace(inputs[name], shape=(first * parts, *rest), remark=remark)
        return found

    def samples(self, shapes: Mapping[str, Shape]) -> int:
        """0 if the first axis may as well be the rows of a matrix."""
        if not self.leader or not (shape := shapes[self.leader]):
            return 0
        return shape[self.axis] if not self.is_fixed or self._dimension == 1 or len(shape) > 2 else 0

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

    def symbols(self) -> list[str]:
        """The symbolic dimensions that hold the samples. An input's first may have no name but its own."""
        if self.is_fixed or not isinstance(self._dimension, str):
            return []
        found = (
            symbol
            for name in self._required
            for axis, symbol in enumerate(self._inputs[name].shape or ())
            if symbol == self._dimension or _names_batch(symbol) or (axis == self.axis and symbol == f"{name}:{axis}")
        )
        return list(dict.fromkeys(map(str, found)))

    def axes(self, shapes: Mapping[str, Shape]) -> dict[str, int]:
        """The inputs that say that they hold the batch, each with its axis."""
        if not self.leader or not shapes[self.leader]:
            raise Error("micro-batches and replicas share out an axis of the inputs, but this model has none")
        size, found = shapes[self.leader][self.axis], {self.leader: self.axis}
        for name in (name for name in self._shapes if shapes.get(name)):
            pairs = zip(self._shapes[name], shapes[name], strict=False)
            own = [axis for axis, (each, length) in enumerate(pairs) if length == size and self._is_batch(each, axis)]
            found |= {name: own[0]} if own and name not in found else {}
        return found

    def _is_batch(self, dimension: int | str, axis: int) -> bool:
        """For one that is as long as the batch, which may be by chance."""
        if isinstance(dimension, int):
            return axis == self.axis == 0 and dimension == self._dimension
        return dimension == self._dimension or _names_batch(dimension)

    def check_divides(self, samples: int, parts: int) -> None:
        if not samples or samples % parts:
            raise Error(
                f"the input {self.leader} has a batch of {samples}, which is no multiple of the {parts} "
                "micro-batches of all replicas together"
            )


def _names_batch(dimension: int | str) -> bool:
    return isinstance(dimension, str) and "batch" in dimension.lower()
