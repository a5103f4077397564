"""What a model's inputs must look like, and the checks of what a user gives."""

import math
import numbers
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from ipusim.dtypes import FLOAT32, INT64, Array, DType, Shape, is_float, is_foreign
from ipusim.errors import Error
from ipusim.layout.views import check_size
from ipusim.support.host_memory import require_host_memory
from ipusim.support.listing import listed
from ipusim.support.torch_values import untensored

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Input:
    """A name in `shape` is a symbolic dimension; None is a shape that the model leaves open altogether.

    An optional input has a value in the model, which is used unless it is fed.
    """

    dtype: DType
    shape: tuple[int | str, ...] | None
    optional: bool = False
    #: Whether the last run leaves its value on the tiles. It is then optional, and starts as zeros.
    is_state: bool = field(default=False, repr=False)
    #: Why `shape` is not the one that the model declares, for messages.
    remark: str = field(default="", compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.dtype}[{'any shape' if self.shape is None else ', '.join(map(str, self.shape))}]"


def checked_dims(inputs: Mapping[str, Input], dims: Mapping[str, int]) -> dict[str, int]:
    symbols = dict.fromkeys(size for spec in inputs.values() for size in spec.shape or () if isinstance(size, str))
    for name, size in dims.items():
        if name not in symbols:
            raise Error(f"the model has no symbolic dimension called {name}; it has: {listed(symbols, _NAMES_SHOWN)}")
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or int(size) < 0:
            raise Error(f"the dimension {name} must be a whole number, 0 or more, not {size!r}")
    return {name: int(size) for name, size in dims.items()}


def checked_feeds(
    inputs: Mapping[str, Input], given: Mapping[str, ArrayLike] | None, *, complete: bool
) -> dict[str, Array]:
    """The given values as arrays of the declared types.

    Only Python numbers and lists are converted, and float32 to bfloat16 and FP8, which NumPy's files cannot hold.
    """
    given = {} if given is None else given
    if not isinstance(given, Mapping):
        raise Error(f"inputs are a mapping from names to arrays, not a {type(given).__name__}")
    required = {name: spec for name, spec in inputs.items() if not spec.optional}
    if unknown := [name for name in given if name not in inputs]:
        raise Error(f"the model has no input called {unknown[0]}; its inputs are: {listed(required, _NAMES_SHOWN)}")
    if complete and (missing := [f"{name} ({spec})" for name, spec in required.items() if name not in given]):
        raise Error(f"no value was given for the input {' or '.join(missing)}")
    return {name: _array(name, inputs[name], value) for name, value in given.items()}


def _array(name: str, spec: Input, value: ArrayLike) -> Array:
    try:
        array = np.asarray(value := untensored(value))
        is_python = not hasattr(value, "dtype") and array.dtype.kind in ("biuf" if is_float(spec.dtype) else "biu")
        stands_in = array.dtype == FLOAT32 and is_foreign(spec.dtype)
        if is_python or stands_in or array.dtype.newbyteorder("=") == spec.dtype:
            return np.asarray(value, spec.dtype)
    except (ValueError, OverflowError) as error:
        raise Error(f"the input {name} is not an array of {spec.dtype}: {error}") from None
    raise Error(f"the input {name} is {array.dtype}, but the model takes {spec.dtype}; convert it with astype")


def bound_shapes(
    inputs: Mapping[str, Input], feeds: Mapping[str, Array], dims: Mapping[str, int], defaults: Mapping[str, int]
) -> dict[str, Shape]:
    """The shape of each input that is fed or required. Feeds bind dimensions too, and must agree with `dims`."""
    sizes = {name: (size, "as set") for name, size in dims.items()}
    for name, array in feeds.items():
        declared = inputs[name].shape
        if declared is None:
            continue
        pairs = list(zip(declared, array.shape, strict=False))
        if len(declared) != array.ndim or any(isinstance(want, int) and want != size for want, size in pairs):
            takes = f"{inputs[name]}{inputs[name].remark}"
            raise Error(f"the input {name} has the shape {list(array.shape)}, but the model takes {takes}")
        for want, size in pairs:
            if isinstance(want, str) and sizes.setdefault(want, (size, f"in {name}"))[0] != size:
                raise Error(
                    f"the dimension {want} is {size} in the input {name}, but {sizes[want][0]} {sizes[want][1]}"
                )
    known = {**defaults, **{name: size for name, (size, _) in sizes.items()}}
    shapes, unbound = {}, {}
    for name, spec in inputs.items():
        if name in feeds:
            shapes[name] = feeds[name].shape
        elif spec.is_state or not spec.optional:
            if spec.shape is None:
                raise Error(f"the model does not say what shape the input {name} has; give that input")
            unbound.update({size: name for size in spec.shape if isinstance(size, str) and size not in known})
            shapes[name] = tuple(known.get(size, 0) if isinstance(size, str) else size for size in spec.shape)
    if unbound:
        which = ", ".join(f"{size} (of {name})" for size, name in unbound.items())
        flags = " ".join(f"--dim {shlex.quote(f'{size}=N')}" for size in unbound)
        raise Error(f"unbound dimension{'s' * (len(unbound) > 1)}: {which}; give inputs, or {flags} (in Python, dims=)")
    return shapes


def symbol_sizes(inputs: Mapping[str, Input], shapes: Mapping[str, Shape]) -> dict[str, int]:
    """The size that these shapes of the inputs give each symbolic dimension."""
    axes = (zip(spec.shape or (), shapes.get(name, ()), strict=False) for name, spec in inputs.items())
    return {symbol: size for pairs in axes for symbol, size in pairs if isinstance(symbol, str)}


def random_feeds(inputs: Mapping[str, Input], shapes: Mapping[str, Shape], seed: int) -> dict[str, Array]:
    """Floats are standard normal. Integers are 0 or 1, which suits masks and indices alike."""
    random, feeds, kept_bytes = np.random.default_rng(seed), {}, 0
    for name, shape in shapes.items():
        check_size(shape)
        dtype = inputs[name].dtype
        drawn = FLOAT32 if is_float(dtype) else INT64
        kept_bytes += math.prod(shape) * dtype.itemsize
        require_host_memory(kept_bytes + math.prod(shape) * drawn.itemsize * (drawn != dtype), "making random inputs")
        values = random.standard_normal(shape, np.float32) if is_float(dtype) else random.integers(2, size=shape)
        feeds[name] = np.asarray(values).astype(dtype, copy=False)
    return feeds
