"""What half precision does to values."""

import numpy as np

from ipusim.dtypes import FLOAT16, FLOAT32, Array, DType, is_float
from ipusim.layout.views import Variable, View
from ipusim.options import Options


def storage_of(dtype: DType, options: Options, *, wide: bool = False) -> DType:
    return FLOAT16 if dtype == FLOAT32 and not wide and options["precision"] == "float16" else dtype


def is_packed(value: View | Variable) -> bool:
    """Whether it has the codes of a packed weight, in integers narrower than its type."""
    return value.storage != value.dtype and not is_float(value.storage)


def half_scalar(value: Array) -> Array:
    """Exporters write float32's limit for "as far as a finite number goes", as in an attention mask."""
    if value.dtype == FLOAT32 and abs(value) == np.finfo(FLOAT32).max:
        return np.sign(value) * np.finfo(FLOAT16).max
    return value
