"""What a tile pays for each element, by function and by type."""

import operator

import numpy as np
import pytest

import ipusim
from ipusim import expr, ops
from ipusim.dtypes import element_type, packed_type
from ipusim.kernels.functions import FUNCTIONS
from ipusim.kernels.packed import unpacking_cycles
from ipusim.ops.composites.arithmetic import gelu
from support.nodes import Constant, one_node

ELEMENTS = 4800


def compute_cycles(build, *shapes, dtype="float16", target="gc200", **options):
    graph = ipusim.Graph(target, tiles=1, **options)
    graph.output("y", build(*(graph.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes))))
    return ipusim.estimate(graph).cycles.compute


def element_cycles(function, dtype="float16", operands=1, **options):
    """The slope of a map's cycles."""
    short, long = (
        compute_cycles(lambda *x: ops.map(function, *x), *[size] * operands, dtype=dtype, **options)
        for size in (ELEMENTS, 2 * ELEMENTS)
    )
    return (long - short) / ELEMENTS


@pytest.mark.parametrize(("dtype", "published"), [("float16", 5), ("float32", 22)])
def test_gelu_costs_what_was_published(dtype, published):
    assert element_cycles(lambda x: gelu(x, is_approximate=False), dtype) == pytest.approx(published, rel=0.06)


@pytest.mark.parametrize(("dtype", "published"), [("float16", 2.25), ("float32", 3.5)])
def test_only_a_comparison_that_is_stored_pays_for_bools(dtype, published):
    assert element_cycles(lambda x: x > 0, dtype) == published
    assert published < element_cycles(lambda x: (x > 0) & (x < 6), dtype) < 1.5 * published
    relu = element_cycles(lambda x: expr.maximum(x, 0), dtype)
    assert element_cycles(lambda x, dy: expr.where(x > 0, dy, 0), dtype, 2) < 1.5 * relu


@pytest.mark.parametrize("dtype", ["int32", "uint8", "int64"])
@pytest.mark.parametrize(
    ("function", "published"),
    [(operator.add, 7), (operator.mul, 7), (expr.maximum, 7), (operator.truediv, 277), (operator.mod, 292), (pow, 32)],
)
def test_integers_cost_what_was_published(function, published, dtype):
    assert element_cycles(function, dtype, 2) == published


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if function.takes != "floats"])
def test_every_function_of_integers_has_a_figure_for_them(name):
    assert all(ipusim.load_target().functions[entry].int32 for entry in FUNCTIONS[name].priced_as)


def test_integers_are_priced_as_such_among_floats_but_bools_are_not():
    assert element_cycles(lambda n: expr.cast(n / 3, "float16") * 2, "int32") > 270
    assert element_cycles(lambda a, b: a & ~b, "bool", 2) <= element_cycles(operator.add, "float32", 2) + 0.5


@pytest.mark.parametrize(
    ("build", "shapes", "operations"),
    [
        (lambda x: ops.reduce(x, "sum", 1), [(60, 600)], 60 * 600),
        (lambda x: ops.reduce(x, "max", 0), [(60, 600)], 60 * 600),
        (lambda x: ops.pool(x, "max", (2, 2), strides=2), [(1, 6, 80, 80)], 6 * 80 * 80),
        (ops.matmul, [(24, 32), (32, 48)], 2 * 24 * 32 * 48),
    ],
)
def test_reductions_windows_and_products_of_integers_are_scalar(build, shapes, operations):
    assert compute_cycles(build, *shapes, dtype="int32") == pytest.approx(7 * operations, rel=0.03)


def test_masking_codes_of_4_bits_takes_one_instruction_for_a_vector():
    target, half, weights = ipusim.load_target(), np.dtype("float16"), np.array([400])
    narrow, wide = (unpacking_cycles(target, (half, packed_type(name), half), weights) for name in ("int4", "int8"))
    assert narrow - wide == 400 / 4


@pytest.mark.parametrize(
    ("changes", "floats", "integers"),
    [
        ({"tile.vector_bytes": 32}, 4, 1),
        ({"tile.workers": 12}, 2, 2),
        ({"tile.workers": 3, "tile.vector_bytes": 4}, 1 / 4, 1 / 2),
        ({"tile.workers": 12, "tile.rated_workers": 12}, 1, 1),
    ],
)
def test_an_add_speeds_up_with_the_workers_and_for_floats_with_the_vectors(changes, floats, integers):
    target = ipusim.load_target(overrides=changes)
    assert element_cycles(operator.add, "float32", 2, target=target) == 1.5 / floats
    assert element_cycles(operator.add, "int32", 2, target=target) == 7 / integers


@pytest.mark.parametrize("function", [lambda x: x, lambda x: x + 1], ids=["copy", "add"])
def test_a_map_pays_for_a_rearrangement_where_the_innermost_axis_moves(function):
    def cycles(*order):
        return compute_cycles(lambda x: ops.map(function, x.transpose(*order)), (24, 32, 48))

    tile = ipusim.load_target().tile
    assert cycles(1, 0, 2) == cycles(0, 1, 2)
    assert (
        cycles(0, 2, 1) == cycles(0, 1, 2) + tile.transpose_cycles + 24 * 32 * 48 * 2 / tile.transpose_bytes_per_cycle
    )


def test_fusion_into_a_reduction_does_not_hide_a_transposition():
    def cycles(order):
        def build(graph):
            x, z = (graph.input(name, (128, 128)) for name in "xz")
            graph.output("y", ops.reduce(ops.map(lambda x, z: x * z, x.transpose(order), z), "sum", 1))

        return ipusim.estimate(build, tiles=1, fuse=True).cycles.total

    assert cycles((1, 0)) > cycles((0, 1)) + 128 * 128 * 4 / 8


def test_a_transposed_operand_that_is_broadcast_is_rearranged_once():
    plain = compute_cycles(ops.add, (50, 32, 32), (32, 32))
    transposed = compute_cycles(lambda x, y: ops.add(x, y.transpose()), (50, 32, 32), (32, 32))
    tile = ipusim.load_target().tile
    assert transposed - plain == tile.transpose_cycles + 32 * 32 * 2 / tile.transpose_bytes_per_cycle


def test_a_copy_between_tiles_pays_for_transposing_too():
    def cycles(*order):
        graph = ipusim.Graph(tiles=2)
        x, y = graph.input("x", (64, 64)), graph.variable((64, 64), "float32")
        graph.set_tile_mapping(x, 0)
        graph.set_tile_mapping(y, 1)
        graph.output("y", ops.map(lambda x: x, x.transpose(*order), out=y))
        return ipusim.estimate(graph).cycles.compute

    assert cycles(0, 1) == 0
    assert cycles(1, 0) > 64 * 64 * 4 / ipusim.load_target().tile.transpose_bytes_per_cycle


def product(build, shapes, dtype, target):
    """The profile, and the compute cycles of its longest step."""
    graph = ipusim.Graph(target, partials="float16")
    graph.output("y", build(*(graph.input(name, shape, dtype) for name, shape in zip("ab", shapes, strict=True))))
    profile = ipusim.estimate(graph)
    return profile, max(step.cycles.compute for step in profile.steps)


@pytest.mark.parametrize(
    ("shapes", "measured"),
    [
        ([(729, 1152), (1152, 3456)], 22_415 / 37_277),
        ([(729, 1152), (1152, 1152)], 8_178 / 14_153),
        ([(729, 4304), (4304, 1152)], 28_265 / 52_187),
        ([(16, 729, 72), (16, 72, 729)], 5_502 / 8_488),
    ],
)
def test_fp8_gains_on_a_c600_what_was_measured(shapes, measured):
    """From a profile of SigLIP in osmarks/ipu-stack."""
    (_, half), (_, quarter) = (product(ops.matmul, shapes, dtype, "c600") for dtype in ("float16", "float8_e4m3fnuz"))
    assert quarter / half == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("build", "shapes"), [(ops.matmul, [(2048, 2048)] * 2), (ops.conv, [(8, 256, 30, 30), (256, 256, 3, 3)])]
)
def test_only_a_c600_multiplies_fp8_and_other_chips_say_so(build, shapes):
    (lacking, slow), (having, quick) = (product(build, shapes, "float8_e5m2fnuz", name) for name in ("bow", "c600"))
    assert quick < 0.7 * slow
    assert ["cannot multiply FP8" in " ".join(each.notes) for each in (lacking, having)] == [True, False]
    assert having.chip.peak_flops_per_second == pytest.approx(560e12, rel=0.012)


@pytest.mark.parametrize(("dtype", "is_noted"), [("bfloat16", True), ("float16", False), ("float8_e4m3fn", False)])
def test_bfloat16_gets_a_note_and_fp8_that_is_not_multiplied_gets_none(dtype, is_noted):
    profile, _ = product(ops.add, [(8,), (8,)], dtype, "gc200")
    assert ["no bfloat16" in note for note in profile.notes] == [True] * is_noted


@pytest.mark.parametrize(("zero_point", "is_fp8"), [(0, True), (1, False)])
def test_a_quantised_matmul_of_fp8_stays_fp8_unless_it_has_a_zero_point(zero_point, is_fp8):
    random, dtype = np.random.default_rng(0), element_type("float8_e4m3fn")
    a, b = (random.integers(-8, 9, shape).astype(dtype) for shape in [(2, 24, 96), (96, 32)])
    one, zero = Constant(np.array(1, np.float32)), Constant(np.array(0, dtype))
    a_zero, scale = Constant(np.array(zero_point, dtype)), Constant(np.array(8, np.float32))
    model, feeds = one_node("QLinearMatMul", a, one, a_zero, Constant(b), one, zero, scale, zero)
    session = ipusim.Session(model, tiles=4, spread=True)
    expected = (a.astype(np.float32) - zero_point) @ b.astype(np.float32) / 8
    (y,) = session.run(feeds).values()
    np.testing.assert_array_equal(y, expected.astype(dtype))
    assert ("cannot multiply FP8" in " ".join(session.profile.notes)) == is_fp8
