import onnx
import pytest

import ipusim

TEXT = """<ir_version: 10, opset_import: ["" : 21, "local" : 1]>
graphname (float[symbol] inputname) => (y) <float weight = {1}> { y = local.Function<factor = 0.5>(inputname, weight) }
<domain: "local", opset_import: ["" : 20]>
Function <factor> (formal, other) => (z) { inner = Add(formal, other) z = Elu<alpha: float = @factor>(inner) }"""


@pytest.mark.parametrize(
    "name", ["graphname", "symbol", "inputname", "weight", "local", "Function", "factor", "formal", "inner", "alpha"]
)
def test_a_name_that_is_not_utf_8_is_refused_wherever_it_stands(name, tmp_path):
    data = onnx.parser.parse_model(TEXT).SerializeToString()
    (tmp_path / "m.onnx").write_bytes(data.replace(name.encode(), b"\xff" * len(name)))
    with pytest.raises(ipusim.Error, match="not UTF-8"):
        ipusim.Session(tmp_path / "m.onnx")


@pytest.mark.parametrize("opset", ["21", ": 1]", "20"])
@pytest.mark.parametrize("number", [-(2**40), 2**40])
def test_an_opset_out_of_all_range_is_refused(opset, number):
    with pytest.raises(ipusim.Error, match=f"{number}"):
        ipusim.Session(onnx.parser.parse_model(TEXT.replace(opset, opset.replace(opset.strip(": ]"), str(number)))))


@pytest.mark.parametrize(("depth", "message"), [(1500, "more than 40 deep"), (35, "deeper than protobuf reads")])
def test_subgraphs_that_are_too_deep_are_refused(depth, message, tmp_path):
    model = onnx.parser.parse_model(TEXT)
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch").g
    graph.name = "innermost"
    if depth < 40:
        onnx.save(model, model := tmp_path / "m.onnx")
    with pytest.raises(ipusim.Error, match=message):
        ipusim.Session(model)


@pytest.mark.parametrize("newline", ["\r", "\r\n"])
def test_any_line_ends_close_a_comment(newline, tmp_path):
    (tmp_path / "m.onnxtxt").write_text(f"# modèle\n{TEXT}", "utf-8", newline=newline)
    assert list(ipusim.Session(tmp_path / "m.onnxtxt").inputs) == ["inputname"]
