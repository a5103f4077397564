"""What a tile pays for each element, by function and by type."""

import operator

import numpy as np
import pytest

import ipusim
from ipusim import expr, ops
from ipusim.dtypes import packed_type
from ipusim.kernels.functions import FUNCTIONS
from ipusim.kernels.packed import unpacking_cycles
from ipusim.ops.composites.arithmetic import gelu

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


def test_a_transposed_operand_that_is_broadcast_is_rearranged_once():
    plain = compute_cycles(lambda x, y: ops.add(x, y), (50, 32, 32), (32, 32))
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
