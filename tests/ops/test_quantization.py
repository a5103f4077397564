"""Quantised operators, packed formats, and a real quantised model."""

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import ipusim
from ipusim.ops.onnx.gguf import FORMATS
from support.models import minilm, minilm_inputs, onnxruntime_outputs
from support.nodes import Constant, assert_matches_onnxruntime, one_node, run_model

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(0, 30, (2, 3, 7)).astype(np.float32)


def codes(*shape, dtype=np.uint8):
    return RANDOM.integers(0, 256, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.1, 0.3, shape).astype(np.float32)


@pytest.mark.parametrize(
    "case",
    [
        one_node("QuantizeLinear", X, scales(), opset=10),
        one_node("QuantizeLinear", X, scales(7), codes(7, dtype=np.int8), axis=-1),
        one_node("QuantizeLinear", X, scales(2, 3, 3), codes(2, 3, 3), axis=2, block_size=3),
        one_node("QuantizeLinear", X[:0], scales(3), codes(3)),
        one_node("DequantizeLinear", codes(2, 3, 7), scales(3), codes(3), opset=13),
        one_node("DequantizeLinear", Constant(codes(5, 2)), scales(3, 2), codes(3, 2), axis=0, block_size=2),
        one_node("DequantizeLinear", codes(5, dtype=np.int32) * 9999, scales()),
        one_node("DynamicQuantizeLinear", X, outputs=3),
        one_node("DynamicQuantizeLinear", X * 0, outputs=3),
        one_node("DynamicQuantizeLinear", -abs(X), outputs=3),
        one_node("MatMulInteger", codes(2, 3, 900), codes(900, 5), codes(), codes(5)),
        one_node("MatMulInteger", codes(9), Constant(codes(9, 5))),
        one_node("ConvInteger", codes(2, 4, 6, 5), codes(6, 2, 3, 2), codes(), codes(), group=2, pads=[1, 0, 2, 1]),
        one_node(
            "QLinearMatMul",
            *(codes(2, 3, 9), scales(), codes(), codes(9, 5), scales(5), codes(5), scales() * 200, codes()),
        ),
        one_node(
            "QLinearConv",
            *(codes(1, 2, 7), scales(), codes(), codes(3, 2, 3), scales(3), np.full(3, 120, np.uint8)),
            *(scales() * 200, codes(), codes(3, dtype=np.int32) * 50),
            pads=[1, 1],
            strides=[2],
        ),
    ],
    ids=lambda case: case[0].graph.node[0].op_type,
)
def test_matches_onnxruntime(case):
    assert_matches_onnxruntime(*case, rtol=1e-6, atol=0)


def test_a_vector_of_zero_points_of_the_first_matrix_is_for_its_rows():
    a, b, zero = codes(3, 3), codes(3, 3), codes(3)
    y = run_model(*one_node("MatMulInteger", a, b, zero))["y"]
    np.testing.assert_array_equal(y, (a.astype(int) - zero[:, None]) @ b)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_formats_decode_as_in_onnxs_reference(name):
    elements, block_bytes, _ = FORMATS[name]
    model, feeds = one_node("DequantizePacked", codes(6 * block_bytes), format=name, shape=[3, 2 * elements], opset=29)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(run_model(model, feeds)["y"], ReferenceEvaluator(model).run(None, feeds)[0])


@pytest.mark.parametrize("word", [TensorProto.UINT8, TensorProto.UINT32])
@pytest.mark.parametrize(("bits", "shape"), [(1, (37, 2)), (3, (5, 2)), (4, (7, 3)), (8, (5,)), (2, (0, 3))])
def test_unpack_undoes_pack(bits, shape, word):
    x = codes(*shape) >> 8 - bits
    model, feeds = one_node("Pack", x, bits=bits, axis=0, output_type=word, opset=29)
    packed = run_model(model, feeds)["y"]
    np.testing.assert_array_equal(packed, ReferenceEvaluator(model).run(None, feeds)[0], strict=True)
    unpacked = run_model(*one_node("Unpack", packed, Constant(len(x)), bits=bits, axis=0, opset=29))["y"]
    np.testing.assert_array_equal(unpacked, x, strict=True)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (one_node("QuantizeLinear", X, scales(4)), r"shape \(4,\) does not suit axis 1"),
        (one_node("QuantizeLinear", X, scales(2, 3, 2), axis=2, block_size=3), "blocks of 3"),
        (one_node("QuantizeLinear", X, scales(), output_dtype=1), "output_dtype is float32"),
        (one_node("MatMulInteger", codes(2, 3), codes(3, 4), codes(2, 3)), "axis that is summed"),
        (one_node("Unpack", codes(3), Constant(9), bits=4, opset=29), "9 codes of 4 bit"),
        (one_node("DequantizePacked", codes(66), format="gguf:iq2_xxs", shape=[256], opset=29), "gguf:iq2_xxs"),
        (one_node("DequantizePacked", codes(17), format="gguf:q4_0", shape=[32], opset=29), "18 bytes"),
    ],
)
def test_bad_nodes_are_named(case, message):
    with pytest.raises(ipusim.Error, match=message):
        run_model(*case)


def test_quantised_minilm_is_as_near_to_float32_as_in_onnxruntime():
    path, feeds = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), minilm_inputs(2, 16)
    (exact,), (theirs,) = onnxruntime_outputs(minilm(), feeds).values(), onnxruntime_outputs(path, feeds).values()
    (ours,) = ipusim.Session(path).run(feeds).values()
    assert np.linalg.norm(ours - exact) <= 1.25 * np.linalg.norm(theirs - exact)
