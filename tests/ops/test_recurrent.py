"""RNN, GRU and LSTM."""

import numpy as np
import pytest

import ipusim
from ipusim.ops.onnx.recurrent import MAX_STEPS
from support.nodes import assert_gradients_match_differences, assert_matches_onnxruntime, one_node, run_model

random = np.random.default_rng(0)
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def inputs_of(kind, directions=1, dtype=np.float32, steps=3):
    batch, features, size, gates = 2, 3, 4, GATES[kind] * 4
    shapes = [(gates, features), (gates, size), (2 * gates,), (batch, size)]
    shapes += [(batch, size), (3 * size,)] if kind == "LSTM" else []
    w, r, bias, *rest = (random.normal(0, 0.6, (directions, *shape)).astype(dtype) for shape in shapes)
    x = random.standard_normal((steps, batch, features)).astype(dtype)
    return [x, w, r, bias, np.array([steps, 1], np.int32), *rest]


def node_of(kind, inputs, **attributes):
    return one_node(kind, *inputs, outputs=3 if kind == "LSTM" else 2, hidden_size=4, **attributes)


@pytest.mark.parametrize(
    ("kind", "attributes"),
    [
        ("RNN", {"direction": "reverse", "opset": 7, "clip": 0.5}),
        ("RNN", {"direction": "bidirectional", "activations": ["Softsign", "Elu"], "activation_alpha": [0.7, 0.7]}),
        ("GRU", {"direction": "bidirectional", "clip": 0.8}),
        ("GRU", {"linear_before_reset": 1, "activations": ["Sigmoid", "Relu"]}),
        ("LSTM", {"direction": "bidirectional", "clip": 0.6}),
        ("LSTM", {"input_forget": 1}),
        (
            "LSTM",
            {
                "activations": ["HardSigmoid", "Tanh", "ScaledTanh"],
                "activation_alpha": [0.3, 2.0],
                "activation_beta": [0.4, 0.5],
            },
        ),
    ],
)
def test_matches_onnxruntime(kind, attributes):
    inputs = inputs_of(kind, 2 if attributes.get("direction") == "bidirectional" else 1)
    assert_matches_onnxruntime(*node_of(kind, inputs, **attributes))


@pytest.mark.parametrize("kind", GATES)
def test_gradients(kind):
    assert_gradients_match_differences(*node_of(kind, inputs_of(kind, dtype=float), direction="reverse"), tiles=1)


def test_layout_only_moves_axes():
    inputs = inputs_of("GRU", 2)
    y, h = run_model(*node_of("GRU", inputs, direction="bidirectional")).values()
    inputs[0], inputs[5] = inputs[0].swapaxes(0, 1), inputs[5].swapaxes(0, 1)
    moved = run_model(*node_of("GRU", inputs, direction="bidirectional", layout=1))
    np.testing.assert_allclose(moved["y0"], y.transpose(2, 0, 1, 3), atol=1e-6)
    np.testing.assert_allclose(moved["y1"], h.swapaxes(0, 1), atol=1e-6)


def test_no_steps_leave_the_initial_state():
    inputs = inputs_of("RNN", dtype=np.float16, steps=0)
    y, h = run_model(*node_of("RNN", [*inputs[:4], None, inputs[5]])).values()
    assert y.shape == (0, 1, 2, 4)
    np.testing.assert_array_equal(h, inputs[5])


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (node_of("RNN", inputs_of("RNN", steps=MAX_STEPS + 1)), "4,097 steps"),
        (node_of("RNN", inputs_of("RNN", 2)), r"W has the shape \(2, 4, 3\)"),
        (node_of("RNN", inputs_of("RNN"), activations=["Gelu"]), "'Gelu'"),
        (node_of("RNN", [*inputs_of("RNN")[:4], np.array([1, 4], np.int32)]), "length is 4"),
    ],
)
def test_errors_name_the_value(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)
