import itertools

import onnx
import pytest
from onnx.helper import make_node

from ipusim.errors import Error
from ipusim.frontend.onnx.order import node_inputs, node_label, sorted_nodes

NESTED_IF = """y = If(x) <
    then_branch = yes () => (float t) <float own = {1}> {
        u = Add(own, a)
        t = If(x) <then_branch = deep () => (float d) { d = Add(u, b) }, else_branch = bare () => (float a) {}>
    },
    else_branch = no () => (float c) {}
>"""


def graph(*nodes):
    return onnx.parser.parse_graph("g (float x) => (float y) <float w = {1}> {" + "\n".join(nodes) + "}")


def order(*nodes, outer=()):
    return "".join(map(node_label, sorted_nodes(graph(*nodes), outer)))


def test_a_sorted_graph_keeps_its_order():
    assert order("b = Neg(x)", "c = Neg(b)", "a = Neg(w)", "y = Sum(a, c, b)") == "bcay"


def test_every_stored_order_is_sorted():
    for nodes in itertools.permutations(["a = Neg(x)", "b = Neg(a)", "c = Add(a, a)", "y = Add(c, b)"]):
        assert order(*nodes) in {"abcy", "acby"}


def test_nodes_that_no_output_needs_are_dropped():
    assert order("a = Neg(x)", "b = Add(a, unknown)", "y = Neg(x)") == "y"


def test_an_output_may_be_an_input_or_a_sparse_initializer():
    model = graph()
    model.output[0].name = "x"
    model.output.add(name="s")
    model.sparse_initializer.add().values.name = "s"
    assert sorted_nodes(model) == []


def test_omitted_inputs_and_outputs_are_not_names():
    model = graph()
    model.node.extend([make_node("Op", ["a", "", "w"], ["y", ""]), make_node("Op", ["x"], ["", "a"])])
    assert [node_label(node) for node in sorted_nodes(model)] == ["a", "y"]
    assert node_inputs(model.node[0]) == ["a", "w"]


def test_a_name_is_a_better_label_than_an_output():
    assert node_label(make_node("Neg", ["x"], ["y"], name="/negate")) == "/negate"


def test_what_subgraphs_capture_counts_as_input():
    assert node_inputs(graph(NESTED_IF).node[0]) == ["x", "a", "b", "c"]
    assert order(NESTED_IF, "a = Neg(x)", "b = Neg(x)", "c = Neg(x)", "u = Neg(x)") == "abcy"


def test_a_subgraph_reads_outer_names_unless_it_has_its_own():
    assert order("y = Add(a, b)", "b = Neg(a)", outer={"a", "b"}) == "by"


def test_a_long_reversed_chain_needs_no_recursion():
    names = ["x", *map(str, range(20_000)), "y"]
    model = graph()
    model.node.extend(make_node("Add", [a, a], [b]) for a, b in reversed(list(itertools.pairwise(names))))
    assert [node.output[0] for node in sorted_nodes(model)] == names[1:]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (["y = Neg(y)"], "cycle, 'y' -> 'y';"),
        (["y = Neg(a)", "a = Neg(c)", "b = Neg(a)", "c = Neg(b)"], "cycle, 'b' -> 'c' -> 'a' -> 'b';"),
        (["y = Neg(n0)", *(f"n{i} = Neg(n{(i + 1) % 99})" for i in range(99))], r"'n93' -> \.\.\. -> 'n98';"),
        (["y = Neg(z)"], "node 'y' reads 'z', but no node"),
        (["a = Neg(x)"], "graph outputs 'y', but no node"),
        (["[one] y = Neg(x)", "[two] y = Abs(x)"], "'y' is produced twice, by node 'one' and by node 'two'"),
        (["w = Neg(x)", "y = Neg(w)"], "'w' is produced twice, by an input or initializer"),
    ],
)
def test_a_broken_graph_is_refused(nodes, message):
    with pytest.raises(Error, match=message):
        order(*nodes)
