"""What a tile pays for each element, by function and by type."""

import pytest

import ipusim
from ipusim import expr, ops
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
