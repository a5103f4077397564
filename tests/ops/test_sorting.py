"""ArgMax, TopK and the scans: the operators that look along a whole axis."""

import numpy as np
import pytest

import ipusim
from ipusim.ops.primitives.scan import scan
from ipusim.ops.primitives.sort import top_k
from support.nodes import Constant, assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model
from support.running import run_function

random = np.random.default_rng(0)


def with_ties(*shape, dtype=np.float32):
    return random.integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize(
    "case",
    [
        one_node("ArgMax", with_ties(3, 23, 2), axis=1, select_last_index=1),
        one_node("ArgMin", with_ties(41, dtype=np.int32), keepdims=0, opset=7),
        one_node("Hardmax", with_ties(2, 5, 3), opset=11),
        one_node("Hardmax", with_ties(2, 5, 3), axis=1),
        one_node("TopK", with_ties(2, 9), k=3, outputs=2, opset=9),
        one_node("TopK", with_ties(90, 2, dtype=np.int64), Constant([2]), axis=0, largest=0, outputs=2),
        one_node("CumSum", with_ties(53, 2), Constant(0), exclusive=1, reverse=1),
        one_node("CumSum", with_ties(2, 0), Constant(1)),
    ],
)
def test_matches_onnxruntime(case):
    assert_matches_onnxruntime(*case, tiles=16)


@pytest.mark.parametrize(("size", "k", "tiles"), [(301, 3, 1), (301, 3, 12), (301, 301, 12), (97, 60, 24), (5, 0, 3)])
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_stable_and_nan_is_largest(size, k, tiles, largest):
    x = random.choice(np.array([-np.inf, -1, 0, 2, np.inf, np.nan], np.float16), (2, size))
    keys = np.nan_to_num(x.astype(float), nan=9, posinf=8, neginf=-8)
    expected = np.argsort(-keys if largest else keys, kind="stable")[:, :k]
    found = run_function(lambda x: top_k(x, k, largest=largest)[1], x, tiles=tiles, spread=True)
    np.testing.assert_array_equal(found, expected)


def test_arg_max_finds_the_first_nan():
    assert run_model(*one_node("ArgMax", np.array([1, np.inf, np.nan, 3, np.nan])))["y"] == [2]


@pytest.mark.parametrize(
    "case",
    [
        one_node("TopK", np.zeros((1, 50_000), np.float32), Constant([50]), outputs=2),
        one_node("TopK", np.zeros(50_000, np.float32), Constant([50_000]), outputs=2),
        one_node("ArgMax", np.zeros(50_000, np.float32)),
        one_node("CumSum", np.zeros(50_000, np.float32), Constant(0)),
    ],
)
def test_a_long_axis_is_never_on_one_tile(case):
    profile = ipusim.Session(case[0]).estimate()
    assert max(step.received_bytes.max() for step in profile.steps) < 10_000


@pytest.mark.parametrize("tiles", [1, 3, 40])
def test_scans_accumulate_in_float32(tiles):
    y = run_function(lambda x: scan(x, "sum", 0), np.ones(5000, np.float16), tiles=tiles, spread=True)
    np.testing.assert_array_equal(y, np.arange(1, 5001).astype(np.float16))


@pytest.mark.parametrize("tiles", [1, 3, 40])
def test_log_cum_sum_exp_of_infinities(tiles):
    x = np.repeat([-np.inf, 1000, -np.inf, np.inf, np.nan], 9)
    y = run_model(*one_node("LogCumSumExp", x, opset=29), tiles=tiles)["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, np.logaddexp.accumulate(x))


@pytest.mark.parametrize(
    "case",
    [
        one_node("TopK", random.standard_normal((40, 2)), Constant([3]), axis=0, outputs=2),
        one_node("CumSum", random.standard_normal((2, 21)), Constant(1), exclusive=1),
        one_node("CumProd", random.standard_normal((21, 2)), Constant(0), reverse=1, opset=26),
        one_node("CumProd", np.array([[2.0, 0, 3, 0, 5], [0, 1, 2, 3, 4]]), Constant(1), opset=26),
        one_node("LogCumSumExp", 300 * random.standard_normal((2, 21)), axis=1, opset=29),
        one_node("LogCumSumExp", random.standard_normal(21), opset=29),
    ],
)
def test_gradients(case):
    assert_gradients_match_differences(*case, tiles=8)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("TopK", with_ties(3), Constant([4]), outputs=2), "k is 4"),
        (one_node("ArgMax", with_ties(0, 2)), "no elements"),
        (one_node("CumSum", with_ties(3), Constant(1)), "axis 1 is out of range"),
    ],
)
def test_errors_name_the_value(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
