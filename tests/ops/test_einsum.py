"""Einsum, and the other operators on matrices."""

import numpy as np
import pytest

import ipusim
from ipusim.ops.onnx.einsum import einsum
from support.nodes import assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model
from support.running import run_function

normal = np.random.default_rng(0).standard_normal

EQUATIONS = {
    "bhqd,bhkd->bhqk": [(2, 3, 4, 5), (2, 3, 2, 5)],
    "ij,jk,kl,l": [(2, 3), (3, 4), (4, 5), (5,)],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "a...b, b -> b...": [(2, 3, 4), (4,)],
    "iji->ji": [(3, 2, 3)],
    "iii": [(3, 3, 3)],
    "bA": [(2, 3)],
    "i,i,i->": [(3,), (1,), (3,)],
    ",i,j->ji": [(), (2,), (3,)],
    "ij,jk->ik": [(2, 0), (0, 3)],
}


@pytest.mark.parametrize("equation", EQUATIONS)
def test_einsum_matches_numpy(equation):
    arrays = [normal(shape) for shape in EQUATIONS[equation]]
    y = run_function(lambda *each: einsum(equation, *each), *arrays, tiles=3, spread=True)
    np.testing.assert_allclose(y, np.einsum(equation, *arrays), strict=True)
    assert_gradients_match_differences(*one_node("Einsum", *arrays, equation=equation))


def test_det_matches_onnxruntime():
    assert_matches_onnxruntime(*one_node("Det", normal((2, 3, 5, 5)).astype(np.float32)))


@pytest.mark.parametrize("groups", [2, 9])
def test_grouped_matmul_with_few_and_many_groups(groups):
    x, weights, bias, choices = normal((3, 4)), normal((groups, 4, 5)), normal((groups, 5)), np.array([[0, 1]] * 3)
    case = one_node("GroupedMatMul", x, weights, choices, bias, opset=29)
    np.testing.assert_allclose(run_model(*case)["y"], np.einsum("mk,mskn->msn", x, weights[choices]) + bias[choices])
    assert_gradients_match_differences(*case)


@pytest.mark.parametrize(
    "case",
    [
        one_node("Det", normal((2, 4, 4))),
        one_node("Det", np.arange(9.0).reshape(3, 3)),
        one_node("Gemm", normal((2, 3, 4)), normal((5, 3)), normal(5), transA=1, transB=1, alpha=2.0, opset=29),
    ],
)
def test_gradients(case):
    assert_gradients_match_differences(*case)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("Einsum", normal((2, 3)), equation="ii"), "size of i"),
        (one_node("Einsum", normal(2), normal(3), equation="i,i"), "size of i"),
        (one_node("Einsum", normal(2), equation="i->j"), "letters of the operands"),
        (one_node("Einsum", normal(2), equation="ij"), "1 axes"),
        (one_node("Det", normal((2, 3))), "square"),
        (one_node("GroupedMatMul", normal((1, 2)), normal((2, 2, 2)), np.array([[-1]]), opset=29), "index is -1"),
    ],
)
def test_errors_name_the_value(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
