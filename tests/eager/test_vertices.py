"""Users' vertices: several outputs, uneven operands, workers, and cycles that depend on data."""

import runpy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import ipusim
from ipusim import Execute, Ragged, Vertex
from ipusim.layout.views import View
from ipusim.runtime.engine import Engine
from ipusim.runtime.local import LocalBackend
from support.chips import check_rules, text_model
from support.effort import examples
from support.irregular import Countdown, tile_cycles
from support.manual import ROOT
from support.running import run_by_the_rules

randoms = st.randoms(use_true_random=True)


def add(graph, vertex, *inputs, **keywords):
    compute_set = graph.compute_set("own")
    compute_set.add_vertices(vertex, *inputs, **keywords)
    graph.add(Execute(compute_set))


def sparse_product(graph, matrix):
    add_product = runpy.run_path(str(ROOT / "examples" / "sparse_product.py"))["sparse_product"]
    add_product(graph, matrix.data, matrix.indices, matrix.indptr, matrix.shape[1])


@pytest.mark.parametrize("tiles", [1, 3, 16])
def test_a_sparse_product_matches_scipy_and_moves_only_the_elements_that_tiles_lack(tiles):
    random, graph = np.random.default_rng(tiles), ipusim.Graph(tiles=tiles, spread=True)
    dense = random.integers(-8, 9, (60, 90)) * (random.random((60, 90)) < random.random((60, 1)) ** 6)
    matrix, x = sparse.csr_array(dense.astype(np.float32)), random.integers(-8, 9, 90).astype(np.float32)
    sparse_product(graph, matrix)

    outputs, profile = run_by_the_rules(graph, {"x": x})

    np.testing.assert_array_equal(outputs["y"], matrix @ x)
    homes, owners = (x.tile_mapping() for x in graph.tensors([graph.outputs["y"], View.of(graph.inputs["x"].variable)]))
    needs = {(homes[row], column) for row, column in zip(*dense.nonzero(), strict=True)}
    received = np.bincount([tile for tile, column in needs if owners[column] != tile], minlength=tiles)
    np.testing.assert_array_equal(profile.steps[0].received_bytes, 4 * received)
    np.testing.assert_array_equal(profile.memory.resident_bytes, 4 * np.bincount(homes, (dense != 0).sum(1), tiles))


@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("rows", [5000, pytest.param(100_000, marks=pytest.mark.thorough)])
def test_a_large_sparse_product_matches_scipy_on_a_whole_chip(rows, is_skewed):
    matrix = runpy.run_path(str(ROOT / "scripts" / "bench_sparse.py"))["random_matrix"](
        rows, 10 * rows, is_skewed=is_skewed
    )
    graph, x = ipusim.Graph(), np.arange(rows, dtype=np.float32) % 7
    sparse_product(graph, matrix)
    np.testing.assert_array_equal(ipusim.Session(graph).run({"x": x})["y"], matrix @ x)


@settings(max_examples=examples(80))
@given(randoms)
def test_uneven_vertices_with_several_outputs_match_a_loop_over_rows(random):
    numbers, count = np.random.default_rng(random.getrandbits(32)), random.choice([1, 2, 5, 12, 150])
    graph, rest = ipusim.Graph(tiles=random.choice([1, 2, 3, 7])), random.choice([(), (), (1,), (2, 3)])
    first, second = (np.cumsum(numbers.integers(0, random.choice([1, 2, 5]), count + 1)) for _ in range(2))
    feeds = {
        "a": numbers.integers(-9, 9, (first[-1] + random.randint(0, 2), *rest), np.int32),
        "b": numbers.integers(-9, 9, second[-1], np.int32),
        "c": numbers.integers(-9, 9, (count, 2), np.int32),
    }
    a, b, c = (graph.input(name, value.shape, "int32") for name, value in feeds.items())
    own = first - first[0]
    sums, scaled = graph.variable((count, *rest), "int32"), graph.variable((own[-1], *rest), "int32")
    tiles, mapped = numbers.integers(0, graph.target.tiles, count), random.choice(["sums", "scaled", "neither"])
    if mapped != "neither":
        tensor, homes = (sums, tiles) if mapped == "sums" else (scaled, np.repeat(tiles, np.diff(own)))
        graph.set_tile_mapping(tensor, homes.reshape(-1, *[1] * len(rest)))
    if random.random() < 0.5:
        graph.set_tile_mapping(a, numbers.integers(0, graph.target.tiles, a.shape))

    def one(a, b, c):
        return a * b.sum() + c[0], a.sum(axis=0) + c[1] * len(b)

    def many(a, b, c):
        return tuple(map(np.stack, zip(*map(one, a, b, c), strict=True)))

    def cycles(a, b, c):
        assert (a[1:], c) == (rest, (2,))
        return 1 + 10 * a[0] + 100 * b[0]

    vertex = Vertex(many, cycles, vectorized=True) if random.random() < 0.5 else Vertex(one, cycles)
    workers = random.choice([None, random.randrange(6), numbers.integers(0, 6, count)])
    add(graph, vertex, Ragged(a, first), Ragged(b, second), c, out=[Ragged(scaled, own), sums], worker=workers)
    graph.output("scaled", scaled)
    graph.output("sums", sums)

    outputs, profile = run_by_the_rules(graph, feeds)

    rows = [
        (feeds["a"][slice(*first[i : i + 2])], feeds["b"][slice(*second[i : i + 2])], feeds["c"][i])
        for i in range(count)
    ]
    np.testing.assert_array_equal(outputs["scaled"], np.concatenate([one(*row)[0] for row in rows]))
    np.testing.assert_array_equal(outputs["sums"], [one(*row)[1] for row in rows])
    homes = sums.tile_mapping().reshape(count, -1)[:, 0]
    is_given = {"sums": np.ones(count, bool), "scaled": np.diff(own) > 0, "neither": np.zeros(count, bool)}[mapped]
    np.testing.assert_array_equal(homes[is_given], tiles[is_given])
    costs = [cycles(*(each.shape for each in row)) for row in rows]
    expected = tile_cycles(graph.target, zip(homes, np.broadcast_to(workers, count), costs, strict=True))
    np.testing.assert_array_equal(profile.steps[0].compute_cycles, expected)


def test_functions_are_called_once_for_each_length_and_unmapped_inputs_follow():
    graph, stacks, shapes = ipusim.Graph(tiles=4), [], []
    offsets = np.append(0, np.cumsum(np.arange(3000) % 3))
    x, y = graph.input("x", 3000), graph.variable(3000)
    vertex = Vertex(lambda x: stacks.append(x.shape) or x.sum(-1), lambda x: shapes.append(x) or 1, vectorized=True)
    add(graph, vertex, Ragged(x, offsets), out=y)
    graph.output("y", y)
    session = ipusim.Session(graph)

    assert session.run({"x": np.ones(3000, np.float32)})["y"].tolist() == [0, 1, 2] * 1000
    assert (stacks, shapes) == ([(1000, 0), (1000, 1), (1000, 2)], [(0,), (1,), (2,)])
    np.testing.assert_array_equal(x.tile_mapping(), np.repeat(y.tile_mapping(), np.diff(offsets)))
    assert session.profile.summary()["exchange_bytes"] == 0


def test_outputs_may_be_slices_of_one_variable_or_lie_in_a_grid():
    graph = ipusim.Graph(tiles=4)
    x, pairs, grid = graph.input("x", 16), graph.variable((16, 2)), graph.variable((4, 4))
    graph.map_blocked(grid, (2, 2))
    add(graph, Vertex(lambda x: (x, -x), 1), x, out=(pairs[:, 0], pairs[:, 1]))
    add(graph, Vertex(lambda pair: pair[0] - pair[1], 1), pairs, out=grid.flatten())
    graph.output("y", grid.flatten())
    assert run_by_the_rules(graph, {"x": np.arange(16, dtype=np.float32)})[0]["y"].tolist() == [*range(0, 32, 2)]


def test_uneven_outputs_are_rounded_stochastically_alike_in_any_group():
    graph = ipusim.Graph(tiles=3, precision="float16", stochastic_rounding=True)
    offsets = [0, 0, 0, 500, 600, 600, 2000]
    x, y, z = graph.input("x", 2000), graph.variable(2000), graph.variable(6)
    add(graph, Vertex(lambda x: (x + 2**-12, len(x)), 1), Ragged(x, offsets), out=(Ragged(y, offsets), z))
    graph.output("y", y)
    y = run_by_the_rules(graph, {"x": np.ones(2000, np.float32)})[0]["y"]
    assert set(y.tolist()) == {1, 1 + 2**-10}
    assert 0.2 < (y > 1).mean() < 0.3


def test_the_workers_of_all_calls_are_shared_and_a_perfect_balance_costs_nothing():
    def cycles(*workers):
        graph = ipusim.Graph(tiles=1)
        compute_set = graph.compute_set()
        for worker in workers:
            compute_set.add_vertices(Vertex(lambda: 0, 100), out=graph.variable(3), worker=worker)
        graph.add(Execute(compute_set))
        return ipusim.estimate(graph).cycles.compute - graph.target.tile.compute_set_cycles

    assert cycles(None, None) == cycles([0, 1, 2], [3, 4, 5]) == 600
    assert cycles([0, 1, 2], [2, 3, 4]) == 1200
    assert cycles(0, 0) == 3600
    assert cycles(0, None) == 2100


@pytest.mark.parametrize("is_placed", [False, True])
@pytest.mark.parametrize("tiles", [1, 3, 50])
def test_a_run_has_the_cycles_that_vertices_counted_in_any_groups(tiles, is_placed):
    case = Countdown(tiles, tiles, is_placed)
    estimate, session = ipusim.estimate(case.graph), ipusim.Session(case.graph)
    np.testing.assert_array_equal(case.step(estimate).compute_cycles, case.trip([7] * 40))

    session.run({"left": 2 * case.left})
    case.check(session.run({"left": case.left}), session.profile)
    compiled = session._sizer.compile({"left": case.left})
    for groups in {min(2, tiles), tiles}:
        engine = Engine(compiled.schedule, compiled.loaders({}), LocalBackend(groups))
        case.check(engine.run({"left": case.left}), compiled.profile_of(engine.course))
    session.run({"left": 0 * case.left})
    assert case.step(session.profile).trips == 0


def test_each_trip_waits_for_its_own_slowest_tile():
    graph = ipusim.Graph(tiles=2)
    x = graph.input("x", 2)
    with graph.record() as body:
        add(graph, Vertex(lambda x: (x, 1000 * x), 1, returns_cycles=True), x[::-1], out=x)
    graph.add(ipusim.Repeat(4, body))
    graph.output("y", x)
    session, start = ipusim.Session(graph), graph.target.tile.compute_set_cycles
    assert ipusim.estimate(graph).summary()["exact"] is False

    session.run({"x": np.array([1, 3], np.float32)})

    assert session.profile.summary()["exact"] is True
    assert session.profile.steps[0].compute_cycles.tolist() == [2000 + start] * 2
    assert session.profile.cycles.compute == 4 * (3000 + start)


@pytest.mark.parametrize("system", [{"ipus": 2, "micro_batches": 2}, {"replicas": 2}], ids=["pipeline", "replicas"])
def test_counts_are_the_means_over_the_parts_of_a_batch(register, system):
    @register("Slow", domain="own")
    def slow(node, x):
        y = x.graph.variable(x.shape)
        add(x.graph, Vertex(lambda row: (row + 1, 1000 * row[0]), 1, returns_cycles=True), x, out=y)
        return y

    model = text_model("g (float[n, 1] x) => (float[n, 1] y) { a = Abs(x) y = own.Slow(a) }")
    model.opset_import.add(domain="own", version=1)
    pins = {"pins": {"a": 0, "y": 1}} if "ipus" in system else {}
    session, x = ipusim.Session(model, tiles=2, **system, **pins), np.array([[1], [4], [7], [2]], np.float32)

    outputs = session.run({"x": x})

    np.testing.assert_array_equal(outputs["y"], x + 1)
    (step,) = (each for each in session.profile.steps if each.name == "own")
    start = ipusim.load_target("gc200").tile.compute_set_cycles
    assert (step.compute_cycles - start).tolist() == [4000, 3000]
    assert step.slowest_cycles - start == (5500 if pins else 7000)
    check_rules(session, {"x": x}, outputs)


def _apart(graph, x, y):
    graph.set_tile_mapping(y, 0)
    graph.set_tile_mapping(x, 1)
    add(graph, Vertex(lambda: (0, 0), 1), out=(y, Ragged(x, ROWS)))


def _summing(function, **keywords):
    return lambda g, x, y: add(g, Vertex(function, 1, **keywords), Ragged(x, ROWS), out=y)


def _two(function):
    return lambda g, x, y: add(g, Vertex(function, 1), Ragged(x, ROWS), out=(y, Ragged(g.variable(6), ROWS)))


ROWS = [0, 1, 4, 6]
MISTAKES = {
    "offset 7 is out of range for axis 0, which has size 6": lambda g, x, y: Ragged(x, [0, 7]),
    "offset -1 is out of range": lambda g, x, y: Ragged(x, [-1, 2]),
    "offsets must not fall, but 4 at 1 is before 2": lambda g, x, y: Ragged(x, np.array([0, 4, 2], np.uint8)),
    "known when compiling, not float64": lambda g, x, y: Ragged(x, [0, 1.5]),
    "known when compiling, not a tensor": lambda g, x, y: Ragged(x, y),
    r"not the shapes \(6,\) and \(0,\)": lambda g, x, y: Ragged(x, []),
    "Graph.constant makes one": lambda g, x, y: Ragged(np.ones(6), ROWS),
    r"one size, not 2 uneven rows, \(3,\)": lambda g, x, y: add(g, Vertex(np.sum, 1), Ragged(x, [0, 1, 6]), out=y),
    "at least one output": lambda g, x, y: add(g, Vertex(np.sum, 1), y, out=()),
    "no worker 6; a tile's workers are 0 to 5": lambda g, x, y: add(g, Vertex(abs, 1), y, out=y, worker=[0, 6, 1]),
    "no worker -1": lambda g, x, y: add(g, Vertex(abs, 1), y, out=y, worker=-1),
    "workers must be whole numbers": lambda g, x, y: add(g, Vertex(abs, 1), y, out=y, worker=0.5),
    "one for each of the 3 vertices": lambda g, x, y: add(g, Vertex(abs, 1), y, out=y, worker=[0, 1]),
    "that of the vertex's other outputs": _apart,
    "more than once": lambda g, x, y: add(g, Vertex(lambda: (0, 0), 1), out=(y, y)),
    r"returned float32\[1\], but its output is float32\[\] \(number 0\)": _summing(abs),
    r"float32\[\], but its output is float32\[1\] \(a stack of 1 along": _summing(np.sum, vectorized=True),
    "returned a NoneType that is no array of numbers": _summing(lambda x: None),
    r"returned float32\[1\], but its output 1 is float32\[2\] \(number 2\)": _two(lambda x: (0, x[:1])),
    r"a tuple of 2, with its 2 output\(s\), but returned a ndarray": _two(abs),
    "and then its cycles, but returned 1": _summing(lambda x: (0,), returns_cycles=True),
    r"its count of cycles is float64\[\]": _summing(lambda x: (0, x), returns_cycles=True),
    "must be from 0 to .*, but number 1 returned -1": _summing(lambda x: (0, 2 - len(x)), returns_cycles=True),
    "but number 0 returned nan": _summing(lambda x: (x[:, 0], x[:, 0] * np.nan), vectorized=True, returns_cycles=True),
    "but number 0 returned inf": _summing(lambda x: (0, np.inf), returns_cycles=True),
    "from 0 to 1e.12, not -1": lambda g, x, y: add(g, Vertex(np.sum, lambda x: 2 - x[0]), Ragged(x, ROWS), out=y),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    def attempt():
        graph = ipusim.Graph(tiles=2)
        MISTAKES[message](graph, graph.input("x", 6), graph.variable(3))
        ipusim.Session(graph).run({"x": np.ones(6, np.float32)})

    with pytest.raises(ipusim.Error, match=message):
        attempt()


@pytest.mark.parametrize(
    ("function", "cycles", "message"),
    [
        (lambda x: {}, 1, "returned object"),
        (lambda x: x * 1j, 1, "returned complex"),
        (lambda x: x, lambda shape: shape[0], r"raised IndexError for the shapes \[\(\)\]"),
        (lambda x: x, 1e19, "from 0 to 1e"),
    ],
)
def test_a_result_or_a_cost_that_is_no_plain_number_is_refused(function, cycles, message):
    graph = ipusim.Graph(tiles=2)
    work, y = graph.compute_set("work"), graph.variable(4)
    work.add_vertices(Vertex(function, cycles), graph.input("x", 4), out=y)
    graph.add(Execute(work))
    graph.output("y", y)
    with pytest.raises(ipusim.Error, match=message):
        ipusim.Session(graph).run({"x": np.ones(4, np.float32)})
