"""The operator library. Each function appends ops to its tensors' graph."""

import importlib
import pkgutil

from ipusim.ir.tensor import concatenate
from ipusim.ops import contrib, onnx
from ipusim.ops.autodiff.backward import gradients
from ipusim.ops.composites.arithmetic import add, atan, scale
from ipusim.ops.composites.collectives import all_gather, all_reduce, reduce_scatter, shard
from ipusim.ops.composites.reductions import reduce_log_sum, reduce_log_sum_exp, reduce_mean
from ipusim.ops.composites.softmax import log_softmax, softmax
from ipusim.ops.primitives.composite import with_gradient
from ipusim.ops.primitives.convolution import conv
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.map import cast, map
from ipusim.ops.primitives.matmul import matmul
from ipusim.ops.primitives.reduce import reduce
from ipusim.ops.primitives.scan import scan
from ipusim.ops.primitives.sort import top_k
from ipusim.ops.primitives.update import scatter_into
from ipusim.ops.primitives.window import pool
from ipusim.ops.registry import Node, operator

__all__ = [
    "Node",
    "add",
    "all_gather",
    "all_reduce",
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
    "reduce_scatter",
    "scale",
    "scan",
    "scatter_into",
    "shard",
    "softmax",
    "top_k",
    "with_gradient",
]

# Each family registers its ONNX operators when it is imported.
for _package in (onnx, contrib):
    for _family in pkgutil.iter_modules(_package.__path__):
        importlib.import_module(f"{_package.__name__}.{_family.name}")
