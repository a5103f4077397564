import numpy as np
import onnx

import ipusim
from ipusim.cli import main
from support.chips import text_model

MODEL = text_model(
    "g (float[2, 4] x) => (float[2, 3] y) { twice = Add(w, w) p = MatMul(x, twice) unused = Exp(p) y = Tanh(p) }",
    w=np.ones((4, 3), np.float32),
)


def test_the_graph_is_printed_as_the_passes_left_it():
    lines = ipusim.Session(MODEL, precision="float16").operator_graph()
    assert [line.partition("  # ")[2] for line in lines] == ["x", "twice", "p (MatMul)", "y (Tanh)", "y"]
    assert "float16[1, 2, 3] = mat_mul(" in lines[2]


def test_the_flag_prints_it_with_the_backward_pass(tmp_path, capsys):
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert main(["estimate", str(tmp_path / "m.onnx"), "--tiles", "2", "--grad", "x", "--show-ops"]) == 0
    shown = capsys.readouterr().out
    lines = ipusim.Session(MODEL, tiles=2, gradients=["x"]).operator_graph()
    assert any("p.grad" in line for line in lines)
    assert "\n".join(lines) in shown
