"""An ONNX operator of your own, with its gradient: rounding to a grid, trained straight through.

Run it with Python (add `ray` for that backend). `ipusim run MODEL --plugin examples/custom_operator.py` makes the
operator available to a model.
"""

import sys

import numpy as np
import onnx.parser

import ipusim
from ipusim import Tensor, expr, ops


def straight_through(dy: Tensor, y: Tensor, x: Tensor, levels: int) -> list[Tensor]:
    """Rounding is flat, so the gradient that ipusim would derive is zero. This one ignores the rounding."""
    return [ops.map(lambda dy, x: expr.where(abs(x) <= 1, dy, 0), dy, x)]


@ops.with_gradient(straight_through)
def fake_quantize(x: Tensor, levels: int) -> Tensor:
    return ops.map(lambda x: expr.rint(expr.minimum(expr.maximum(x, -1), 1) * levels) / levels, x)


@ops.operator("FakeQuantize", domain="com.example")
def lower(node: ops.Node, x: Tensor) -> Tensor:
    return fake_quantize(x, node.get("levels", 127))


MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
quantized (float[4] x) => (float[4] y) {
    q = com.example.FakeQuantize <levels = 4> (x)
    y = Mul(q, q)
}
"""

if __name__ == "__main__":
    model, backend = onnx.parser.parse_model(MODEL), "ray" if "ray" in sys.argv else "local"
    with ipusim.Session(model, tiles=4, spread=True, gradients=["x"], backend=backend) as session:
        outputs = session.run({"x": np.array([-3, -0.3, 0.4, 0.8], np.float32)})
    np.testing.assert_array_equal(outputs["y"], [1, 0.0625, 0.25, 0.5625])
    np.testing.assert_array_equal(outputs["x.grad"], [0, -0.5, 1, 1.5])
    for row in session.profile.summary()["ops"]:
        print(f"{row['type']:20} {row['cycles']:5} cycles")
