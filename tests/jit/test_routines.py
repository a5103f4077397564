import copy
import functools
import gc
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from fuzz.kernels import check_kernel, make_kernel_trial

import ipusim
from ipusim import ops
from ipusim.dtypes import FLOAT32
from ipusim.jit import llvm, products, routines, spares
from ipusim.jit.loops import record_copy
from ipusim.jit.regions import Region
from ipusim.jit.spares import Shelf, Spares
from ipusim.kernels.formula import unchanged
from ipusim.kernels.matrix import MatMul, Product
from ipusim.kernels.reduce import Reduce
from ipusim.kernels.vertices import Slab
from ipusim.runtime import local
from ipusim.runtime.group import TileGroup
from support.kernels import placed, run_kernel
from support.running import assert_same_bits, run_function, run_in_groups

EIGHT = Region.dense(0, FLOAT32, (8,))


def copying(source=EIGHT):
    record_copy(recorder := routines.Recorder(2), source, EIGHT._replace(buffer=1))
    return recorder.finished()


@pytest.mark.parametrize(
    "buffers",
    [
        (np.zeros(7, "f"), np.zeros(8, "f")),
        (np.zeros(8, "f"), np.zeros(8, "e")),
        (np.zeros(8, "f")[::-1], np.zeros(8, "f")),
        (np.zeros(8, "f"), np.frombuffer(bytes(32), "f")),
    ],
    ids=["short", "narrow", "strided", "read-only"],
)
def test_a_buffer_that_does_not_hold_its_regions_is_refused_at_the_launch(buffers):
    with pytest.raises(AssertionError, match="outside its buffer"):
        copying().run(buffers, Spares())


def test_regions_that_disagree_or_start_before_their_buffer_are_refused():
    with pytest.raises(AssertionError, match="starts before"):
        copying(EIGHT._replace(offset=6, strides=(-1,)))
    with pytest.raises(AssertionError, match="do not have the shape"):
        copying(EIGHT._replace(shape=(7,)))
    a, b, out = (Region.dense(n, FLOAT32, shape) for n, shape in enumerate([(1, 2, 3), (1, 4, 5), (1, 1, 2, 5)]))
    with pytest.raises(AssertionError, match="do not agree"):
        MatMul(2, 4, 5).record(routines.Recorder(3), Slab([a, b], [out]))
    with pytest.raises(AssertionError, match="do not have the shape"):
        Reduce("sum", after=unchanged(FLOAT32)).record(routines.Recorder(2), Slab([a], [b.only(2)]))


@pytest.fixture
def kept():
    """The results that shelves are given, for the length of one test."""
    with mock.patch.object(Shelf, "keep", autospec=True, side_effect=Shelf.keep) as keep:
        yield keep.call_args_list


def test_weights_are_packed_once_for_prefill_and_decoding(kept):
    model = Path(__file__).parents[1] / "data" / "decoders" / "llama"
    with ipusim.GenerationSession(model, context=16, chunk_tokens=4, tiles=1) as session:
        session.generate([[5, 17, 3]], 1)
        for_prefill = len(kept)
        for _ in range(2):
            session.generate([[5, 17, 3]], 3)
        assert len(kept) == for_prefill >= 14


def test_weights_are_packed_in_every_run_where_memory_is_short(kept):
    roomy, tight = (ipusim.Session("example:mlp", tiles=8) for _ in range(2))
    inputs = roomy.random_inputs()
    expected = [roomy.run(inputs) for _ in range(2)]
    assert len(kept) == 2 * 3  # Beside each weight, and then in its place.
    with mock.patch.object(spares, "can_spare", return_value=False):
        for each in expected:
            assert_same_bits(tight.run(inputs), each)
    assert len(kept) == 2 * (3 + 1)  # The last layer is too small to matter.


def test_a_product_in_many_calls_has_the_same_bits():
    with mock.patch.multiple(products, _FAR_BYTES=1000, _NEAR_BYTES=300, _ITEM_PRODUCTS=500):
        for trial in map(make_kernel_trial, range(150)):
            if isinstance(trial.kernel, Product):
                check_kernel(trial)


def test_a_packed_weight_replaces_one_that_nothing_else_reads():
    graph, values = ipusim.Graph(tiles=4), np.random.default_rng(0).normal(size=(4, 32, 32)).astype(np.float32)
    x = graph.input("x", (32, 32))
    alone, twice, mapped, shown = map(graph.constant, values)
    y = functools.reduce(ops.matmul, [x, alone, twice, twice.transpose(), mapped, shown])
    graph.output("y", ops.add(y, mapped))
    graph.output("shown", shown)
    session, feeds = ipusim.Session(graph), {"x": np.eye(32, dtype=np.float32)}
    first = session.run(feeds)
    assert_same_bits(session.run(feeds), first)
    assert_same_bits(run_in_groups(graph, feeds, 4)[0], first)
    (group,) = session._runner._engine._backend._groups
    assert [group._memory[w.view.whole].size for w in (alone, twice, mapped, shown)] == [0, 1024, 1024, 1024]


def held_bytes(session):
    return sum(group.held_bytes for group in session._runner._engine._backend._groups)


@pytest.mark.parametrize("shapes", [[(64, 64), (32, 64, 8)], [(32, 4, 1, 64), (4, 64, 64)]], ids=["left", "heads"])
def test_a_weight_that_repeats_along_the_batch_is_kept_once(shapes):
    values, graph = [np.random.default_rng(0).normal(size=shape).astype("f") for shape in shapes], ipusim.Graph(tiles=4)
    weight, x = sorted(values, key=np.ndim)
    operands = (graph.constant(each) if each is weight else graph.input("x", x.shape) for each in values)
    graph.output("y", ops.matmul(*operands))
    session = ipusim.Session(graph)
    for _ in range(2):
        np.testing.assert_allclose(session.run({"x": x})["y"], np.matmul(*values), atol=1e-4)
    assert held_bytes(session) <= 1.1 * weight.nbytes


@pytest.mark.parametrize("quantize", ["none", "int4"])
def test_a_group_that_may_not_double_its_weights_holds_little_more_than_those(quantize):
    session = ipusim.Session("example:mlp", tiles=1, quantize=quantize, allow_oom=True)
    inputs = session.random_inputs()
    with mock.patch.object(local, "TileGroup", lambda *arguments, **_: TileGroup(*arguments, may_double=False)):
        session.load(inputs)
    before = held_bytes(session)
    assert_same_bits(session.run(inputs), session.run(inputs))
    assert held_bytes(session) <= 1.1 * before


def test_a_long_inner_axis_needs_no_table():
    a, b, out = (
        Region.dense(n, FLOAT32, shape) for n, shape in enumerate([(1, 1, 10**11), (1, 10**11, 1), (1000, 1, 1, 1)])
    )
    MatMul(1, 10**8, 1).record(recorder := routines.Recorder(3), Slab([a, b], [out]))
    assert len(recorder.finished().always.steps) == 3


def test_a_copy_of_a_session_that_has_run_has_its_packed_weights():
    session = ipusim.Session("example:mlp", tiles=8)
    expected = session.run(inputs := session.random_inputs())
    twin = copy.deepcopy(session)
    session.close()
    del session
    gc.collect()
    assert_same_bits(twin.run(inputs), expected)


def test_the_code_of_functions_that_have_gone_is_freed():
    def engine():
        return llvm.compile_function("define void @kernel() { ret void }", False).engine

    with mock.patch.object(llvm, "_FUNCTIONS_PER_ENGINE", 1):
        first, *_ = (weakref.ref(engine()) for _ in range(3))
    gc.collect()
    assert first() is None


def test_packed_weights_go_with_their_source():
    shelf, source = Shelf(), np.zeros(3)
    shelf.keep("recipe", [source], results := [np.ones(3)])
    assert shelf.find("recipe", [source]) is results
    assert shelf.find("recipe", [source.copy()]) is None
    del source
    assert not shelf._entries


def test_a_weight_that_the_program_changes_is_packed_again():
    graph = ipusim.Graph(tiles=2)
    w = graph.variable((4, 4), initial=1.0)
    graph.output("y", ops.matmul(graph.constant(np.ones((1, 4), np.float32)), w))
    ops.scale(w, 2, out=w)
    session = ipusim.Session(graph)
    assert [session.run()["y"][0, 0] for _ in range(3)] == [4, 8, 16]


@pytest.mark.parametrize("parts", [2, 16, 17, 50])
@pytest.mark.parametrize("partials", ["float16", "float32"])
def test_partials_that_stay_in_registers_give_the_bits_of_those_that_are_sent(parts, partials):
    """`run_function` compares one group with groups of one tile."""
    a, b = np.random.default_rng(0).normal(size=(2, 40, 8 * parts)).astype(np.float16)
    with mock.patch.object(MatMul, "record", autospec=True, side_effect=MatMul.record) as record:
        y = run_function(ops.matmul, a, b.T, tiles=parts, splits={"*": {"inner": parts}}, partials=partials)
    assert {call.args[0].summing is None for call in record.call_args_list} == {False, True}
    np.testing.assert_allclose(y, a.astype(float) @ b.T.astype(float), atol=0.1)


@pytest.mark.parametrize("along_rows", [False, True])
def test_long_sums_are_as_exact_as_numpys_pairwise_ones(along_rows):
    terms = np.random.default_rng(0).random((100_000, 24), np.float32)
    terms[:, :8] = terms[0, :8]  # Equal terms round the same way each time.
    exact = terms.sum(axis=0, dtype=np.float64)
    found = run_kernel(Reduce("sum", along_rows), [placed(terms)], placed(terms[0]))
    assert abs(found / exact - 1).max() <= 1.5 * abs(terms.T.copy().sum(axis=1) / exact - 1).max()


def test_only_a_run_loads_the_compiler_and_it_needs_no_program():
    program = """import sys, ipusim
session = ipusim.Session("example:mlp")
session.estimate()
assert "llvmlite" not in sys.modules
session.run(session.random_inputs())
assert "llvmlite" in sys.modules"""
    subprocess.run([sys.executable, "-c", program], env={"PATH": ""}, check=True)
