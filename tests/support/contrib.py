"""Models of one of onnxruntime's operators."""

import numpy as np
import pytest

from support.nodes import one_node

TILES = pytest.mark.parametrize(
    "tiles", [pytest.param(1, marks=pytest.mark.thorough), 3, pytest.param(16, marks=pytest.mark.thorough)]
)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def contrib(op_type, *inputs, without=(), **keywords):
    """`without` are the outputs that the node leaves out."""
    model, feeds = one_node(op_type, *inputs, domain="com.microsoft", **keywords)
    for number in sorted(without, reverse=True):
        model.graph.node[0].output[number] = ""
        del model.graph.output[number]
    return model, feeds
