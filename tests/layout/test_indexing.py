"""Views by arrays of indices, against NumPy. test_oracle.py mixes them with the other views."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.kernels.access import read_view
from ipusim.layout.boxes import Boxes
from support.chips import check_rules, text_model
from support.effort import examples
from support.running import run_by_the_rules, run_function


def random_index(random, shape):
    """It may be one that NumPy refuses."""
    numbers, items, axis = np.random.default_rng(random.getrandbits(32)), [], 0
    common = random.choice([(0,), (1,), (3,), (4,), (2, 3)])
    while axis < len(shape) and random.random() < 0.9:
        size, kind = shape[axis], random.choice(["array"] * 3 + ["list", "mask", "slice", "slice", "int", "new", "..."])
        if kind == "mask":
            sizes = shape[axis : axis + random.randint(1, 2)]
            item, step = numbers.random(sizes) < 0.5, len(sizes)
        elif kind in ("array", "list"):
            item, step = numbers.integers(-size, max(size, 1), [random.choice([n, n, 1]) for n in common]), 1
            item = item.tolist() if kind == "list" else item.astype(random.choice([np.int8, np.int64]))
        else:
            item, step = {
                "slice": (slice(random.choice([None, 1]), None, random.choice([None, 2, -1])), 1),
                "int": (random.choice([int, np.array])(random.randint(-size, size)), 1),
                "new": (None, 0),
                "...": (..., random.randint(0, len(shape) - axis)),
            }[kind]
        items.append(item)
        axis += step
    return tuple(items)


@settings(max_examples=examples(600))
@given(st.randoms(use_true_random=True))
def test_indexing_gives_numpys_elements_and_refuses_what_it_refuses(random):
    shape = tuple(random.choice([0, 1, 2, 3, 3, 4, 5, 5]) for _ in range(random.randint(1, 4)))
    values, index = np.arange(np.prod(shape)).reshape(shape), random_index(random, shape)
    x = ipusim.Graph(tiles=2).input("x", shape, "int64")
    try:
        expected = values[index]
    except IndexError:
        with pytest.raises(ipusim.Error):
            x[index]
        return
    try:
        view = x[index].view
    except ipusim.Error:
        assert not expected.size  # NumPy does not look at indices that choose nothing.
    else:
        np.testing.assert_array_equal(read_view(view, lambda _: values), expected, strict=True)


def test_a_view_keeps_its_own_indices_and_equals_one_of_the_same():
    x, indices = ipusim.Graph().input("x", 5), np.array([3, 0, 3])
    view = x[indices].view
    indices[0] = 1
    assert read_view(view, lambda _: np.arange(5, dtype=np.float32)).tolist() == [3, 0, 3]
    assert {view} == {x[[-2, 0, 3]].view} != {x[indices].view}


def test_consecutive_indices_stay_one_box():
    graph = ipusim.Graph(tiles=2)
    x = graph.input("x", (1000, 7))
    graph.map_blocked(x, (2, 1))
    view = x[np.r_[600:900, 0:700]].view
    assert [len(boxes) for _, boxes in view.pull(Boxes.whole(view.shape))] == [2]
    assert len(graph.mapping_of(view)) == 3


def test_a_mapping_may_be_set_through_indices_and_masks():
    graph = ipusim.Graph(tiles=4)
    x, expected = graph.variable((3, 4)), np.zeros((3, 4), int)
    for index, tiles in [(..., 0), (np.eye(3, 4, dtype=bool), 1), (([2, 0], [1, 3]), [2, 3]), ((1, [0, 0]), [2, 3])]:
        graph.set_tile_mapping(x[index], tiles)
        expected[index] = tiles
    np.testing.assert_array_equal(x.tile_mapping(), expected)


@pytest.mark.parametrize("tiles", [1, 5])
def test_products_read_their_factors_through_indices(tiles):
    random = np.random.default_rng(tiles)
    a, b = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((9, 20), (20, 11)))
    rows, inner, columns = random.integers(0, 9, 14), random.permutation(20), random.integers(0, 11, 6)

    def product(a, b, matmul):
        return matmul(a[rows][:, inner], b[np.ix_(inner, columns)])

    found = run_function(lambda a, b: product(a, b, ops.matmul), a, b, tiles=tiles, spread=True)
    np.testing.assert_array_equal(found, product(a, b, np.matmul))


@pytest.mark.parametrize("tiles", [1, 4])
@pytest.mark.parametrize("indices", [[4, 1, 2], [0] * 37 + [5, 3, 5, 1, 1, 1], [[2, 2], [3, 3]], []], ids=str)
def test_the_gradients_of_repeated_indices_add_up(tiles, indices):
    x = np.zeros((2, 6, 3), np.float32)
    dy = np.random.default_rng(0).integers(-9, 9, x[:, indices].shape).astype(np.float32)
    expected = x.copy()
    np.add.at(expected, (slice(None), indices), dy)
    found = run_function(lambda x, dy: ops.gradients(x[:, indices], [x], dy)[0], x, dy, tiles=tiles, spread=True)
    np.testing.assert_array_equal(found, expected)


def test_only_the_chosen_rows_of_a_remote_buffer_move():
    graph, values = ipusim.Graph(tiles=3), np.arange(400, dtype=np.float32).reshape(100, 4)
    buffer = graph.remote_buffer(values.shape, initial=values)
    rows = buffer[[70, 3, 4, 50]][1:]
    ops.map(lambda x: -x, rows, out=rows)
    graph.output("y", ops.scale(buffer[[3, 70, 3, 50]][1:], 2))

    outputs, profile = run_by_the_rules(graph, {})

    np.testing.assert_array_equal(outputs["y"], 2 * values[[70, 3, 50]] * [[1], [-1], [-1]])
    assert [step.offchip_bytes for step in profile.steps if step.offchip_bytes][:2] == [48, 48]


def model_with(register, lowering):
    register("Pick", domain="own")(lambda node, x: lowering(x))
    weights = np.random.default_rng(0).integers(-2, 3, (8, 8)).astype(np.float32)
    text = "g (float[n, 8] x) => (float[n, m] y) { a = MatMul(x, w) b = own.Pick(a) y = Neg(b) }"
    model = text_model(text, w=weights)
    model.opset_import.add(domain="own", version=1)
    return model, np.arange(32, dtype=np.float32).reshape(4, 8), weights


@pytest.mark.parametrize("columns", [[5, 0, 1, 7], [6, 6, 0, 3, 6, 2]], ids=["distinct", "repeated"])
@pytest.mark.parametrize(
    "system",
    [{}, {"ipus": 2, "micro_batches": 2, "pins": {"a": 0, "y": 1}}, {"replicas": 2}, {"tensor_parallel": 2}],
    ids=["one chip", "pipeline", "replicas", "tensor parallel"],
)
def test_a_lowering_may_index_on_any_system(register, system, columns):
    model, x, weights = model_with(register, lambda x: x[:, columns])
    session = ipusim.Session(model, tiles=3, spread=True, gradients=["x"], **system)

    outputs = session.run({"x": x})

    np.testing.assert_array_equal(outputs["y"], -(x @ weights)[:, columns])
    np.testing.assert_array_equal(outputs["x.grad"], np.tile(-weights[:, columns].sum(axis=1), (4, 1)))
    assert any(".take" in line for line in session.operator_graph({"x": x}))
    check_rules(session, {"x": x}, outputs)


@pytest.mark.parametrize(
    "lowering",
    [
        lambda x: x[np.roll(np.arange(x.shape[0]), 1)],
        lambda x: x[:, (np.arange(8) + x.shape[0]) % 8],
        lambda x: x[:, (np.arange(8) + 2 * x.shape[0]) % 8],
        lambda x: x[:, (np.arange(8) + x.shape[0] - 2) % 8],
    ],
    ids=["samples", "by the size", "nothing for the whole", "nothing for a part"],
)
def test_indices_that_mix_samples_or_follow_their_number_are_refused_in_parts(register, lowering):
    model, x, _ = model_with(register, lowering)
    with pytest.raises(ipusim.Error, match="batch"):
        ipusim.Session(model, tiles=2, micro_batches=2).run({"x": x})


MISTAKES = {
    "index 5 is out of range for axis 1, which has size 5": lambda x: x[None, 0, [1, 5]],
    "index -5 is out of range for axis 0, which has size 4": lambda x: x[[[0], [-5]]],
    "index 18446744073709551615 is out of range": lambda x: x[np.array([2**64 - 1], np.uint64)],
    "axis 1, which has size 5, must be integers, not floats such as 1.5": lambda x: x[:, [0, 1.5]],
    "must be integers, not floats such as 2.0": lambda x: x[2.0],
    r"not <Tensor float32\[5\] of x>; .* use ops.gather": lambda x: x[x[0]],
    r"not <Tensor float32\[\] of x>; .* use ops.gather": lambda x: x[[0, x[0, 0]]],
    "not 'a'": lambda x: x["a"],
    r"must have the shape \(4,\), not \(2,\)": lambda x: x[[True, False]],
    r"shapes \(2,\) and \(3,\) do not broadcast": lambda x: x[[0, 1], [0, 1, 2]],
    "must have one length": lambda x: x[[[0], [1, 2]]],
    "too many indices": lambda x: x[np.ones((4, 5), bool), 0],
    "writes some elements of x more than once": lambda x: x.graph.add(ipusim.Copy(x[:3], x[[1, 0, 1]])),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    def attempt():
        graph = ipusim.Graph(tiles=2)
        MISTAKES[message](graph.input("x", (4, 5)))
        ipusim.estimate(graph)

    with pytest.raises(ipusim.Error, match=message):
        attempt()


def test_the_gradient_of_a_few_indices_has_a_few_pieces(monkeypatch):
    monkeypatch.setattr("ipusim.layout.boxes.MAX_BOXES", 1000)
    graph = ipusim.Graph(tiles=4)
    x = graph.input("x", (200, 200))
    graph.output("dx", ops.gradients(ops.scale(x[[1, 5, 5], [2, 7, 7]], 2.0), [x])[0])
    expected = np.zeros((200, 200), np.float32)
    np.add.at(expected, ([1, 5, 5], [2, 7, 7]), 2)
    np.testing.assert_array_equal(ipusim.Session(graph).run({"x": expected})["dx"], expected)


def test_rows_of_a_large_table_are_copied_whole(monkeypatch):
    monkeypatch.setattr("ipusim.layout.boxes.MAX_BOXES", 1 << 20)
    order, table = np.random.default_rng(0).permutation(6000), np.arange(6000 * 768, dtype=np.int32).reshape(-1, 768)
    graph = ipusim.Graph(tiles=64)
    graph.map_linearly(x := graph.input("x", table.shape, "int32"))
    graph.output("y", ops.map(lambda each: each + 1, x[order]))
    np.testing.assert_array_equal(ipusim.Session(graph, allow_oom=True).run({"x": table})["y"], table[order] + 1)
