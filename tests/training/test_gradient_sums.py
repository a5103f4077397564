"""A weight's gradient joins its sum at once, on the chip where it arises."""

import numpy as np
import pytest

import ipusim
from support.chips import residual_network, text_model

RANDOM = np.random.default_rng(0)
TIED = text_model(
    "g (int64[n] ids) => (float[n, 500] y) { e = Gather(table, ids) a = MatMul(e, w) h = Tanh(a) b = MatMul(h, v) "
    "t = Transpose(table) y = MatMul(b, t) }",
    **{
        name: RANDOM.standard_normal((rows, 16), np.float32) / 4
        for name, rows in (("table", 500), ("w", 16), ("v", 16))
    },
)
DATA = {"ids": RANDOM.integers(500, size=16)}, RANDOM.integers(500, size=16)
TABLE_BYTES = 500 * 16 * 4


def trained(**options):
    session = ipusim.TrainingSession(TIED, ipusim.SGD(0.5), tiles=2, **options)
    session.step(*DATA, flush=True)
    return session.weights(), session.profile


@pytest.mark.parametrize("options", [{}, {"replicas": 2}, {"accumulate": 2, "recompute": True}], ids=str)
@pytest.mark.parametrize("head", [0, 2])
def test_a_tied_table_trains_as_on_one_chip(head, options):
    weights, _ = trained(ipus=3, micro_batches=4, pins={"e": 0, "a": 1, "b": 2, "y": head}, **options)
    for name, value in trained()[0].items():
        np.testing.assert_allclose(weights[name], value, atol=1e-6)


def test_its_gradient_crosses_a_link_once_for_the_whole_batch():
    _, profile = trained(ipus=2, micro_batches=8, pins={"e": 0, "y": 1})
    crossings = [(step.chips, step.trips) for step in profile.steps if step.link_bytes >= TABLE_BYTES]
    assert [trips for chips, trips in crossings if chips == (1, 0)] == [1]


def test_a_head_beside_its_embedding_leaves_no_gradient_of_the_table_waiting():
    _, profile = trained(ipus=3, micro_batches=8, pins={"e": 0, "a": 1, "b": 2, "y": 0, "loss*": 0})
    tables = [life for life in profile.memory.lifetimes if life.size_bytes >= TABLE_BYTES]
    assert {(life.chip, life.copies) for life in tables} == {(0, 1)}


@pytest.mark.parametrize("options", [{"micro_batches": 2}, {"accumulate": 2}], ids=str)
def test_the_gradients_are_not_all_alive_beside_their_sums(options):
    session = ipusim.TrainingSession(residual_network(12, 128), ipusim.SGD(), dims={"batch": 2}, tiles=2, **options)
    weights_bytes = 12 * 128 * 128 * 4
    assert session.estimate().memory.peak_bytes.sum() < 2.5 * weights_bytes


def test_a_head_beside_its_embedding_does_not_make_the_middle_chips_stash_their_backward_work():
    options = {"dims": {"batch": 512}, "tiles": 2, "ipus": 4, "micro_batches": 16, "recompute": True}
    pins = {"h0": 0, "p0": 1, "p4": 2, "p8": 3, "y": 0, "loss*": 0}
    profile = ipusim.TrainingSession(residual_network(12, 32), ipusim.SGD(), pins=pins, **options).estimate()
    kinds = [profile.operators[step.operator].type for step in profile.steps]
    waiting = [life for life in profile.memory.lifetimes if life.copies > 1 and life.chip and life.first_step >= 0]
    assert waiting
    assert not [life.name for life in waiting if kinds[life.first_step].endswith(("Grad", "Recompute"))]
