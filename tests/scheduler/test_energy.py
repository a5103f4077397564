"""Energy, against sums worked out by hand from the target's values."""

import csv

import numpy as np
import pytest

import ipusim
from ipusim import ops
from ipusim.cli import main
from ipusim.profiling.words import metric
from ipusim.targets import target_values
from support.chips import text_model

KEYS = [key for key in target_values(ipusim.load_target()) if key.startswith("energy.")]
SCALING = text_model("g (float[n, 4096] x) => (float[n, 4096] y) { y = Mul(x, w) }", w=np.ones(4096, np.float32))


def only(name, **overrides):
    """A chip on which one thing costs a joule, or a watt."""
    unit = 1 if name.endswith("watts") else 1e12
    return ipusim.load_target(overrides=dict.fromkeys(KEYS, 0) | {f"energy.{name}": unit} | overrides)


def product(target, size, dtype="float16", **options):
    graph = ipusim.Graph(target, **options)
    graph.output("y", ops.matmul(*(graph.input(name, (size, size), dtype) for name in "ab")))
    return ipusim.estimate(graph).summary()


@pytest.mark.parametrize(
    ("dtype", "partials", "picojoules"),
    [("float32", "float32", 3.3), ("float16", "float32", 1.75), ("float16",) * 2 + (1.3,)],
)
def test_a_products_flops_cost_what_is_published(dtype, partials, picojoules):
    target = ipusim.load_target(overrides={"energy.cycle_picojoules": 0})
    spent = product(target, 512, dtype, partials=partials)["energy_by_cause"]
    assert spent["arithmetic"] == pytest.approx(2 * 512**3 * picojoules * 1e-12)


@pytest.mark.parametrize("size", [2048, 4096])
def test_the_hottest_matmul_draws_about_the_chips_limit(size):
    hottest = product("gc200", size, partials="float16")["average_watts"]
    assert 200 <= hottest <= 330
    assert hottest > max(product("gc200", size, dtype)["average_watts"] for dtype in ("float16", "float32"))
    assert product("c600", size, partials="float16")["average_watts"] <= 185


def moved(target):
    """1,000 floats go from one corner of nine tiles to the other, and are added to 1,000 there."""
    graph = ipusim.Graph(target, tiles=9)
    x, y = graph.input("x", (1000,)), graph.input("y", (1000,))
    graph.set_tile_mapping(x, 0)
    graph.set_tile_mapping(y, 8)
    with graph.record() as body:
        ops.add(x, y, out=y)
    graph.add(ipusim.Repeat(5, body))
    graph.output("sum", y)
    return ipusim.estimate(graph).summary()


def test_each_cause_counts_what_happened_in_every_trip():
    def joules(name, **overrides):
        return moved(only(name, **overrides))["energy_joules"]

    plain = moved("gc200")
    assert joules("cycle_picojoules") == pytest.approx(plain["cycles"]["compute"])
    assert joules("memory_byte_picojoules") == pytest.approx(5 * (3 + 2) * 4000)  # Three operands, and the exchange.
    assert joules("exchange_byte_picojoules") == pytest.approx(5 * 4000)
    assert joules("hop_byte_picojoules") == joules("exchange_byte_picojoules", **{"exchange.topology": "mesh"}) == 0
    assert joules("hop_byte_picojoules", **{"exchange.topology": "mesh"}) == pytest.approx(5 * 4 * 4000)
    assert joules("idle_tile_watts") == pytest.approx(9 * plain["seconds"])


@pytest.mark.parametrize("replicas", [2, 8])
def test_links_and_idling_count_every_wire_and_chip(replicas):
    options = {"tiles": 4, "dims": {"n": 8}, "replicas": replicas, "gradients": ["w"]}
    profile = ipusim.estimate(SCALING, target=only("link_byte_picojoules"), **options)
    assert profile.summary()["energy_joules"] == pytest.approx(sum(wire.size_bytes for wire in profile.wires))
    idle = ipusim.estimate(SCALING, target=only("idle_tile_watts"), **options).summary()
    assert idle["average_watts"] == pytest.approx(4 * replicas)


def test_streamed_weights_cost_their_bytes():
    options = {"tiles": 4, "dims": {"n": 8}, "replicas": 2, "offload": "weights"}
    summary = ipusim.estimate(SCALING, target=only("offchip_byte_picojoules"), **options).summary()
    assert summary["energy_joules"] == pytest.approx(2 * 4 * 4096)


def test_counted_cycles_decide_a_runs_energy():
    graph = ipusim.Graph(only("cycle_picojoules", **{"tile.compute_set_cycles": 0}), tiles=3)
    x, y, work = graph.input("x", 6), graph.variable(6), graph.compute_set("work")
    work.add_vertices(ipusim.Vertex(lambda x: (x, x), 10, returns_cycles=True), x, out=y)
    graph.add(ipusim.Execute(work))
    graph.output("y", y)
    with ipusim.Session(graph) as session:
        session.run({"x": np.float32([1, 2, 3, 100, 200, 300])})
        assert session.profile.summary()["energy_joules"] == pytest.approx(606)
        assert session.estimate().summary()["energy_joules"] == pytest.approx(60)


def test_a_lookup_does_not_pay_for_its_whole_table():
    def joules(rows):
        graph = ipusim.Graph(only("memory_byte_picojoules"), tiles=4)
        graph.output("y", ops.gather(graph.input("table", (rows, 16)), graph.input("i", (2,), "int32"), 0))
        return ipusim.estimate(graph).summary()["energy_joules"]

    assert joules(32_768) < 4 * 16 * 32_768 / 20


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 4}, {"tensor_parallel": 2, "replicas": 2}])
def test_operators_and_causes_add_up_to_the_total(options, tmp_path):
    with ipusim.Session("example:mlp", tiles=16, dims={"batch": 8}, **options) as session:
        session.run(session.random_inputs())
        summary = session.profile.summary()
        assert summary == session.estimate().summary()
        ipusim.save_operators(session.profile, tmp_path / "ops.csv")
    with (tmp_path / "ops.csv").open(encoding="utf-8-sig") as file:
        listed = [float(row["energy_joules"]) for row in csv.DictReader(file)]
    assert listed == [op["energy_joules"] for op in summary["ops"]]
    assert min(listed) > 0
    total = pytest.approx(summary["energy_joules"])
    assert sum(listed) == total
    assert sum(summary["energy_by_cause"].values()) == total
    assert sum(each["energy_joules"] for each in summary["types"]) == total
    assert 8 * summary["joules_per_sample"] == total
    assert summary["average_watts"] * summary["seconds"] == total


@pytest.mark.parametrize("key", KEYS)
def test_a_negative_energy_is_refused(key):
    with pytest.raises(ipusim.Error, match=f"{key} must be a number from 0 to"):
        ipusim.load_target(overrides={key: -0.1})


def test_a_sweep_names_the_least_energy_where_that_is_not_the_quickest(capsys):
    assert main(["sweep", "example:mlp", "--tiles", "32", "--dim", "batch=8", "--vary", "replicas=1,2"]) == 0
    best = metric(ipusim.estimate("example:mlp", tiles=32, dims={"batch": 8}).summary()["joules_per_sample"], "J")
    assert f"Least energy for a sample that fits: {best}, with replicas=1." in capsys.readouterr().out


def test_tune_finds_the_least_energy_of_a_grid():
    space = {"batch": [1, 4, 16, 64, 256], "replicas": [1, 2], "precision": ["float32", "float16"]}
    rows = [row for row in ipusim.sweep("example:mlp", space, tiles=32) if row["status"] == "fits"]
    best, *others = ipusim.tune("example:mlp", goal="energy", space=space, tiles=32)
    assert best.joules == best.summary["joules_per_sample"] <= 1.01 * min(row["joules_per_sample"] for row in rows)
    assert len(others) + 1 < len(rows)
    assert best.total_ipus < ipusim.tune("example:mlp", space=space, tiles=32)[0].total_ipus
