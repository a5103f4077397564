"""onnxruntime's operators that ONNX has under another name or domain."""

import numpy as np
import pytest

import ipusim
from support.contrib import contrib, normal
from support.nodes import Constant, assert_matches_onnxruntime, one_node, run_model

X = normal(2, 3, 4, 5)
CASES = {
    "trilu": contrib("Trilu", X, np.int64(1), upper=0),
    "grid sample": contrib("GridSample", X, normal(2, 3, 3, 2), mode="bilinear", padding_mode="border"),
    "gather": contrib("GatherND", X, np.int32([[1, 2], [0, 0]])),
    "expand": contrib("ExpandDims", X, Constant(-2, np.int32)),
    "range": contrib("Range", Constant(2, np.int32), Constant(7, np.int32)),
}


@pytest.mark.parametrize("case", CASES)
def test_against_onnxruntime(case):
    assert_matches_onnxruntime(*CASES[case])


@pytest.mark.parametrize("name", ["MemcpyFromHost", "MemcpyToHost"])
def test_a_copy_between_a_gpu_and_its_host_changes_nothing(name):
    np.testing.assert_array_equal(run_model(*one_node(name, X))["y"], X)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (contrib("Trilu", X, np.float32(1)), "k must be integers"),
        (contrib("Range", Constant(2, np.int32), Constant(7.0)), "one type of number"),
        (contrib("GridSample", X, normal(2, 3, 3, 2), order=1), "the attribute order"),
    ],
)
def test_what_is_wrong_is_refused_by_name(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)


def test_a_layout_for_one_processor_is_refused_with_advice():
    with pytest.raises(ipusim.Error, match=r"nchwc\.ReorderInput .*ORT_ENABLE_EXTENDED"):
        run_model(*one_node("ReorderInput", X, domain="com.microsoft.nchwc"))
