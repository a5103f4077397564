"""The operator library. Each function appends its compute sets to the program of its tensors' graph."""

import importlib
import pkgutil

from ipusim.graph.tensor import concatenate
from ipusim.ops.autodiff import gradients
from ipusim.ops.convolution import conv
from ipusim.ops.cumulative import scan
from ipusim.ops.elementwise import add, atan, cast, map, scale
from ipusim.ops.indexing import gather
from ipusim.ops.linear import matmul
from ipusim.ops.losses import log_softmax
from ipusim.ops.normalization import softmax
from ipusim.ops.pooling import pool
from ipusim.ops.primitive import with_gradient
from ipusim.ops.reductions import reduce, reduce_log_sum, reduce_log_sum_exp, reduce_mean
from ipusim.ops.registry import Node, operator
from ipusim.ops.sorting import top_k

__all__ = [
    "Node",
    "add",
    "atan",
    "cast",
    "concatenate",
    "conv",
    "gather",
    "gradients",
    "log_softmax",
    "map",
    "matmul",
    "operator",
    "pool",
    "reduce",
    "reduce_log_sum",
    "reduce_log_sum_exp",
    "reduce_mean",
    "scale",
    "scan",
    "softmax",
    "top_k",
    "with_gradient",
]

# Each family registers its ONNX operators when it is imported.
for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
