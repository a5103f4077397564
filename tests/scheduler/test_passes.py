"""Fusion, in-placing and the folding of BatchNormalization change the schedule, and not the answer."""

from random import Random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

import ipusim
from ipusim import expr, ops
from support.effort import examples
from support.models import onnxruntime_outputs
from support.nodes import model_of, run_model
from support.running import assert_same_bits, run_by_the_rules

X = {"x": np.linspace(-2, 2, 24, dtype=np.float32).reshape(4, 6)}


def node(op_type, inputs, output, **attributes):
    domain = "ai.graphcore" if op_type == "Scale" else ""
    return helper.make_node(op_type, inputs.split(), [output], name=output, domain=domain, **attributes)


def types_in(model, **options):
    return [row["type"] for row in ipusim.estimate(model, **options).summary()["ops"]]


CHAIN = [node("Scale", "x", "s", scale=2.0), node("Atan", "s", "y")]


def test_a_chain_is_one_step_in_which_each_operator_keeps_its_row():
    summary = ipusim.estimate(model_of(CHAIN, X)).summary()
    scale, atan = (row["cycles"] for row in summary["ops"])
    assert summary["supersteps"] == 1
    assert 0 < scale < atan
    assert scale + atan == summary["cycles"]["total"]
    assert ipusim.estimate(model_of(CHAIN, X), fuse=False).summary()["supersteps"] == 2


def test_maps_run_in_place_unless_an_output_a_view_or_a_gradient_needs_the_operand():
    assert types_in(model_of(CHAIN, X), fuse=False) == ["ScaleInplace", "AtanInplace"]
    assert types_in(model_of(CHAIN, X), in_place=False) == ["Scale", "Atan"]
    assert types_in(model_of(CHAIN, X, ["s", "y"])) == ["ScaleInplace", "Atan"]
    assert types_in(model_of([*CHAIN, node("Transpose", "s", "t")], X, ["t", "y"])) == ["ScaleInplace", "Atan"]
    assert types_in(model_of(CHAIN, X), gradients=["x"]) == ["ScaleInplace", "Atan", "AtanGrad", "ScaleGrad"]


def random_program(random, graph):
    """Maps, reductions, overwrites and loops over a pool of tensors."""
    pool = [graph.input(name, (6, 6)) for name in "ab"] + [graph.variable((6, 6), initial=0.5)]

    def operand():
        x = random.choice(pool[-3:] if random.random() < 0.7 else pool)
        return random.choice([x, x, x, x, x.transpose(), x[::-1], x[0]])

    def extend(count):
        for _ in range(count):
            kind = random.choice(
                ["joined", "unary", "unary", "binary", "binary", "reduce", "overwrite", "loop", "branch"]
            )
            if kind == "unary":
                result = ops.map(random.choice([expr.sin, abs, lambda x: x * 0.5 + 1]), operand())
            elif kind == "joined":
                halves = [ops.map(expr.sin, operand().broadcast_to((6, 6))[rows]) for rows in (slice(3), slice(3, 6))]
                result = ops.map(expr.cos, ops.concatenate(halves))
            elif kind == "binary":
                result = ops.map(lambda x, y: expr.tanh(x - y), operand(), operand())
            elif kind == "reduce":
                total = ops.reduce(ops.map(expr.cos, operand()), random.choice(["sum", "max"]), -1, keepdims=True)
                result = ops.map(expr.tanh, total)
            elif kind == "overwrite":
                ops.map(expr.cos, operand(), out=random.choice(pool[:3]))
                continue
            else:
                with graph.record() as body:
                    extend(count // 3)
                test = ops.map(lambda x: x > 0, pool[0][1, 2])
                graph.add(ipusim.Repeat(2, body) if kind == "loop" else ipusim.If(test, body))
                continue
            pool.append(result.broadcast_to((6, 6)))

    extend(9)
    for number, x in enumerate(pool):
        if x is pool[-1] or random.random() < 0.2:
            graph.output(f"y{number}", x)


@settings(max_examples=examples(25))
@given(st.integers(0, 2**32))
def test_the_passes_change_no_bit_of_a_float32_program(seed):
    def outputs(**passes):
        graph = ipusim.Graph(tiles=3, spread=True, **passes)
        random_program(Random(seed), graph)
        values = np.random.default_rng(seed).standard_normal((2, 6, 6), np.float32)
        return run_by_the_rules(graph, dict(zip("ab", values, strict=True)))[0]

    plain = outputs()
    assert_same_bits(outputs(fuse=True, in_place=True), plain)
    assert_same_bits(outputs(in_place=True), plain)


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("outputs", [["y"], ["y", "c"]])
def test_batch_normalization_folds_into_a_convolution_that_only_it_reads(has_bias, outputs):
    random = np.random.default_rng(0)
    feeds = {"x": random.standard_normal((2, 4, 5, 5), np.float32)}
    constants = {name: random.random(6, np.float32) + 0.5 for name in ("b", "scale", "shift", "mean", "variance")}
    constants["w"] = random.standard_normal((6, 2, 3, 3), np.float32)
    nodes = [
        node("Conv", "x w b" if has_bias else "x w", "c", group=2),
        node("BatchNormalization", "c scale shift mean variance", "y", epsilon=0.25),
    ]
    model = model_of(nodes, feeds, outputs, constants)

    np.testing.assert_allclose(run_model(model, feeds)["y"], onnxruntime_outputs(model, feeds)["y"], atol=1e-5)
    assert ("BatchNormalization" in types_in(model, in_place=False)) == ("c" in outputs)
    assert "BatchNormalization" in types_in(model, in_place=False, fold_batch_norm=False)
