"""Models with shapes that depend on data."""

import numpy as np
import onnx


def parsed(graph, **constants):
    """From ONNX's text format. A node is named after its first output."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')
    for node in model.graph.node:
        node.name = node.output[0]
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def weights(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / np.float32(shape[0]) ** 0.5


def rows(seed, count=12):
    return {"x": np.random.default_rng(seed).standard_normal((count, 8), np.float32)}


def masked():
    """Two layers, of which the second takes only the rows whose first feature is positive."""
    return parsed(
        """masked (float[n, 8] x) => (float[m, 4] y) {
            h = MatMul(x, w)
            first = Gather<axis=1>(h, zero)
            mask = Greater(first, nothing)
            kept = Compress<axis=0>(h, mask)
            bent = Tanh(kept)
            y = MatMul(bent, v)
        }""",
        w=weights(8, 8),
        v=weights(8, 4),
        zero=0,
        nothing=np.float32(0),
    )


def speech():
    """Each row lasts for a number of frames that the model computes, as in speech synthesis."""
    return parsed(
        """speech (float[n, 8] x) => (float[frames, 8] y) {
            h = MatMul(x, w)
            raw = Abs(h)
            longest = ReduceMax<keepdims=0>(raw, one)
            durations = Ceil(longest)
            whole = Cast<to=7>(durations)
            ends = CumSum(whole, zero)
            total = ReduceSum<keepdims=0>(whole)
            step = Squeeze(one)
            times = Range(zero, total, step)
            column = Unsqueeze(times, one)
            is_past = GreaterOrEqual(column, ends)
            past = Cast<to=7>(is_past)
            sources = ReduceSum<keepdims=0>(past, one)
            y = Gather(h, sources)
        }""",
        w=weights(8, 8),
        zero=0,
        one=[1],
    )
