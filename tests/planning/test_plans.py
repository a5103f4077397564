import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper, parser
from typer.testing import CliRunner

import ipusim
from ipusim import ops
from ipusim.cli.app import app
from support import effort
from support.models import onnxruntime_outputs


def product(node, x, w):
    proto = parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> m (float{x} x) => (float y) {{ y = {node} }}')
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    proto.graph.initializer.append(numpy_helper.from_array(np.random.default_rng(0).normal(size=w).astype("f"), "w"))
    proto.graph.node[0].name = "p"
    return proto


MATMUL = product("MatMul(x, w)", [2, 21, 70], [2, 70, 18])
CONV = product("Conv<strides = [2, 1], pads = [1, 1, 1, 1], group = 2>(x, w)", [3, 12, 9, 8], [10, 6, 3, 3])


def assert_right(proto, **options):
    session = ipusim.Session(proto, allow_oom=True, **options)
    feeds = session.random_inputs()
    np.testing.assert_allclose(session.run(feeds)["y"], onnxruntime_outputs(proto, feeds)["y"], rtol=1e-4, atol=1e-4)
    return session.profile


@pytest.mark.parametrize("proto", [MATMUL, CONV], ids=["matmul", "conv"])
@pytest.mark.parametrize("options", [{"tiles": 6}, {"tiles": 48}, {"tiles": 6, "memory_proportion": 0.002}], ids=str)
def test_each_listed_plan_can_be_forced_and_takes_the_cycles_listed(proto, options):
    plans = ipusim.plans(proto, "p", **options)
    assert [plan.cycles for plan in plans] == sorted(plan.cycles for plan in plans)
    assert [plan.cycles for plan in plans if plan.is_chosen] == [ipusim.estimate(proto, **options).cycles.total]
    assert len(plans) > 3
    for plan in plans:
        assert assert_right(proto, splits={"p": plan.split}, **options).cycles.total == plan.cycles, plan


@pytest.mark.parametrize(
    ("proto", "axis"),
    [(MATMUL, axis) for axis in ("groups", "rows", "inner", "columns")]
    + [(CONV, axis) for axis in ("groups", "channels", "filters", "batch", "field0", "field1")],
    ids=lambda value: value if isinstance(value, str) else value.graph.node[0].op_type,
)
def test_a_product_can_be_cut_and_sliced_along_each_axis(proto, axis):
    for key in (axis, f"{axis}_slices"):
        assert {plan.split[key] for plan in ipusim.plans(proto, "p", tiles=8, splits={"p": {key: 2}})} == {2}
        assert_right(proto, tiles=8, splits={"*": {key: 2}})


def test_a_planner_gets_the_plans_best_first_and_its_choice_runs():
    seen = {}

    def smallest(name, plans):
        seen[name] = plans
        return min(plans, key=lambda plan: plan.temporary_bytes)

    cycles = assert_right(MATMUL, tiles=8, planner=smallest).cycles.total
    assert seen["p"][0].cycles == ipusim.estimate(MATMUL, tiles=8).cycles.total < cycles
    assert cycles == smallest("p", seen["p"]).cycles
    assert [plan.cycles for plan in ipusim.plans(MATMUL, "p", tiles=8, planner=smallest) if plan.is_chosen] == [cycles]


def test_a_gradients_product_has_plans_of_its_own():
    plain = ipusim.estimate(MATMUL, tiles=8, gradients=["x"]).summary()["ops"]
    slowest = ipusim.plans(MATMUL, "p.grad", tiles=8, gradients=["x"])[-1]
    forced = ipusim.estimate(MATMUL, tiles=8, gradients=["x"], splits={"p.grad": slowest.split}).summary()["ops"]
    assert forced[0] == plain[0]
    assert forced[1]["cycles"] == slowest.cycles > plain[1]["cycles"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": {"q": {"rows": 2}}}, "no node with a matmul or a convolution matches 'q'; the closest names are p"),
        ({"splits": {"p": {"row": 2}}}, "node p: it has no axis called row to split; its axes are groups, rows"),
        ({"splits": {"p": {"rows": 4, "inner": 4}}}, "needs 16 tiles, but there are 8"),
        ({"splits": {"p": {"groups": 3}}}, "groups is 2 long"),
        ({"splits": {"p": {"rows": 0}}}, "whole numbers of parts, 1 or more"),
        ({"splits": {"p": {"rows_slices": 2, "inner_slices": 2}}}, "sliced along one axis"),
        ({"planner": lambda name, plans: 0}, "must return one of the plans"),
    ],
)
def test_a_split_that_cannot_be_is_a_clear_error(options, message):
    with pytest.raises(ipusim.Error, match=message):
        ipusim.estimate(MATMUL, tiles=8, **options)


def test_a_split_that_does_not_fit_is_reported_as_any_program():
    proto, splits = product("MatMul(x, w)", [512, 512], [512, 512]), {"p": {"rows": 1, "inner": 1, "columns": 1}}
    assert ipusim.estimate(proto).memory.fits
    assert not ipusim.estimate(proto, splits=splits).memory.fits
    session = ipusim.Session(proto, splits=splits)
    with pytest.raises(ipusim.DoesNotFitError):
        session.run(session.random_inputs())


def test_the_command_marks_the_plan_that_runs_and_prints_splits_that_the_flag_takes():
    def printed(*words):
        result = CliRunner().invoke(app, [*words, "--tiles", "16"])
        assert result.exit_code == 0, result.output
        return result.stdout

    def first_row(*flags):
        return json.loads(printed("estimate", "example:mlp", "--json", "--no-fuse", *flags))["ops"][0]["cycles"]

    rows = [line.lstrip("* ").split() for line in printed("plans", "example:mlp", "/fc1/Gemm").splitlines()[1:-2]]
    listed = json.loads(printed("plans", "example:mlp", "/fc1/Gemm", "--json"))
    assert [int(row[2].replace(",", "")) for row in rows] == [plan["cycles"] for plan in listed]
    assert first_row("--split", f"/fc1/Gemm={rows[-1][0]}") > first_row()
    with pytest.raises(ipusim.Error, match="matches 3 products"):
        ipusim.plans("example:mlp", "*Gemm", tiles=16)


def matmul_cycles(shapes, overrides=None, tiles=None):
    graph = ipusim.Graph(ipusim.load_target("gc200", tiles=tiles, overrides=overrides or {}), precision="float16")
    graph.output("y", ops.matmul(*(graph.input(name, shape) for name, shape in zip("ab", shapes, strict=True))))
    return ipusim.estimate(graph).cycles.total


def test_operands_that_already_lie_well_stay_where_they_are():
    def cycles(tiles):
        graph = ipusim.Graph(tiles=tiles, precision="float16")
        a, b = (graph.input(name, (1024, 64, 64)) for name in "ab")
        for x in (a, b):
            graph.map_blocked(x, (1024, 1, 1))
        graph.output("y", ops.matmul(a, b))
        return ipusim.estimate(graph).cycles.total

    assert cycles(1472) <= cycles(1024)


SEND, RECEIVE = "exchange.send_bytes_per_cycle", "exchange.receive_bytes_per_cycle"


def test_quicker_receiving_does_not_lure_the_planner_into_slow_sending():
    slow, quick = (matmul_cycles([(128, 768), (768, 3072)], {SEND: 0.5, RECEIVE: rate}) for rate in (2, 4))
    assert quick <= 1.03 * slow


SIZES, RATES = st.sampled_from([1, 8, 24, 100, 128, 384, 768, 1000, 3072]), st.sampled_from([0.5, 1, 2, 4, 8])


@settings(max_examples=effort.examples(60))
@given(SIZES, SIZES, SIZES, RATES, RATES, st.sampled_from([64, 368, 1472]), st.data())
def test_better_hardware_is_never_more_than_three_percent_slower(rows, inner, columns, send, receive, tiles, data):
    values = {SEND: send, RECEIVE: receive, "tile_memory_bytes": 624 * 1024, "tiles": tiles}
    better = data.draw(st.sampled_from(list(values)))
    shapes = [(rows, inner), (inner, columns)]
    assert matmul_cycles(shapes, values | {better: 2 * values[better]}) <= 1.03 * matmul_cycles(shapes, values)


def test_a_large_table_is_spread_evenly():
    graph = ipusim.Graph(precision="float16")
    table = graph.constant(np.zeros((51_865, 384), np.float32))
    graph.output("y", ops.gather(table, graph.input("ids", (1, 4), "int64")))
    held = ipusim.estimate(graph).memory.resident_bytes
    assert held.max() <= 1.5 * held.mean()


@pytest.mark.thorough
@pytest.mark.parametrize("partials", ["float16", "float32"])
def test_llama_fits_seventeen_chips_with_either_partials(partials):
    assert ipusim.estimate("example:llama_7b", ipus=17, partials=partials).memory.fits


def test_each_listed_plan_can_be_forced_when_memory_is_very_short():
    proto = product("Conv<pads = [1, 1, 1, 1]>(x, w)", [2, 6, 13, 13], [10, 6, 3, 3])
    options = {"tiles": 16, "memory_proportion": 0.002}
    splits = [plan.split for plan in ipusim.plans(proto, "p", **options)]
    for split in [*splits, {"field0": 5, "field0_slices": 3}]:
        assert ipusim.estimate(proto, splits={"p": split}, **options).cycles.total


def test_a_planner_that_takes_the_chosen_plan_changes_nothing():
    def chosen(_, plans):
        (plan,) = (plan for plan in plans if plan.is_chosen)
        return plan

    assert ipusim.estimate(CONV, tiles=9, planner=chosen).cycles == ipusim.estimate(CONV, tiles=9).cycles


@pytest.mark.parametrize(
    ("node", "x", "w", "tiles"),
    [
        ("MatMul(x, w)", [506, 503], [503, 168], 8),
        ("Conv<pads = [1, 1, 1, 1]>(x, w)", [1, 64, 77, 77], [128, 64, 3, 3], 32),
    ],
)
def test_the_transposed_copies_of_a_backward_product_count_against_its_room(node, x, w, tiles):
    proto = product(node, x, w)
    proto.graph.node[0].output[0] = "h"
    proto.graph.node.add(op_type="Relu", input=["h"], output=["y"])
    assert ipusim.estimate(proto, tiles=tiles, gradients=["w"]).memory.fits
