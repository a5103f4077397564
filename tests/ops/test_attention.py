"""Attention, and the gradients of a real transformer."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import ipusim
from support.models import minilm, minilm_inputs, onnxruntime_outputs
from support.nodes import assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model

random = np.random.default_rng(0)


def normal(*shapes, dtype=np.float64):
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def qkv(dtype=np.float64):
    return normal((2, 4, 3, 5), (2, 2, 6, 5), (2, 2, 6, 2), dtype=dtype)


def blind_mask():
    """The second query sees no key."""
    return np.array([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6], bool)


def test_matches_onnxruntime():
    inputs = *qkv(np.float32), *normal((3, 6), dtype=np.float32)
    assert_matches_onnxruntime(*one_node("Attention", *inputs, is_causal=1, opset=23))


@pytest.mark.parametrize(
    "case",
    [
        one_node("Attention", *qkv(), blind_mask(), softcap=2.0, qk_matmul_output_mode=3, outputs=4, opset=23),
        one_node("Attention", *qkv(), np.where(blind_mask(), 0.5, -np.inf), opset=24),
        one_node("Attention", *qkv(), None, None, None, np.array([2, 5]), is_causal=1, left_window_size=1, opset=25),
        one_node("Attention", *qkv(), None, *normal((2, 2, 1, 5), (2, 2, 1, 2)), is_causal=1, outputs=3, opset=23),
    ],
)
def test_gradients_also_of_rows_that_see_no_key(case):
    assert_gradients_match_differences(*case)


@pytest.mark.parametrize("tiles", [1, 3])
def test_half_precision_with_a_row_that_sees_no_key(tiles):
    inputs = qkv(np.float16)
    y = run_model(*one_node("Attention", *inputs, blind_mask(), opset=23), tiles=tiles)["y"]
    exact = run_model(*one_node("Attention", *(x.astype(float) for x in inputs), blind_mask(), opset=23))["y"]
    assert not y[:, :, 1].any()
    np.testing.assert_allclose(y, exact, atol=5e-3)


def test_a_finite_half_precision_mask_does_not_overflow():
    q, k = np.full((1, 1, 1, 1), 8, np.float16), np.full((1, 1, 2, 1), -8, np.float16)
    assert run_model(*one_node("Attention", q, k, k, np.full((1, 2), -65504, np.float16), opset=23))["y"] == -8


def test_heads_must_divide():
    with pytest.raises(ipusim.Error, match="q_num_heads is 3"):
        run_model(*one_node("Attention", *normal(*[(1, 2, 4)] * 3), q_num_heads=3, kv_num_heads=1, opset=23))


@pytest.mark.thorough
def test_gradients_of_minilm_match_differences():
    model, feeds = onnx.load(minilm()), minilm_inputs(2, 8)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    matrices = [node.input[1] for node in model.graph.node if node.op_type == "MatMul" and node.input[1] in stored]
    names = ["embeddings.word_embeddings.weight", "embeddings.LayerNorm.weight", matrices[0], matrices[-1]]
    seed = random.standard_normal((2, 8, 384), np.float32)
    gradients = ipusim.Session(model, gradients=names).run(feeds | {"last_hidden_state.grad": seed})

    def loss(name, value):
        stored[name].CopyFrom(numpy_helper.from_array(value, name))
        return (onnxruntime_outputs(model, feeds)["last_hidden_state"].astype(float) * seed).sum()

    for name in names:
        weight, gradient = numpy_helper.to_array(stored[name]), gradients[f"{name}.grad"]
        step = 0.003 * weight.std() * random.standard_normal(weight.shape, np.float32)
        difference = (loss(name, weight + step) - loss(name, weight - step)) / 2
        stored[name].CopyFrom(numpy_helper.from_array(weight, name))
        # The change along a random direction may be small by chance, so the tolerance follows its typical size.
        assert abs((gradient * step).sum() - difference) < 0.01 * np.linalg.norm(gradient * step), name
