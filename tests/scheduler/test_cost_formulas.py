"""Figures of small programs, worked out from the formulas in docs/cost-model.md and docs/chips.md."""

import numpy as np
import pytest

import ipusim
from ipusim import ops
from support.chips import text_model


def broadcast_step(**overrides):
    """Tile 1 holds a row of 32 bytes, which each of four tiles adds to a row of its own."""
    graph = ipusim.Graph(ipusim.load_target(tiles=4, overrides=overrides))
    x, row = graph.input("x", (4, 8)), graph.input("row", 8)
    graph.map_blocked(x, (4, 1))
    graph.set_tile_mapping(row, 1)
    graph.output("y", ops.add(x, row))
    (step,) = ipusim.estimate(graph).steps
    return step


def test_sending_and_receiving_each_have_their_own_rate():
    rates = {"send_bytes_per_cycle": 1, "receive_bytes_per_cycle": 8, "latency_cycles": 100, "setup_cycles": 1000}
    step = broadcast_step(**{f"exchange.{name}": value for name, value in rates.items()})
    assert step.exchange_cycles.tolist() == [1104, 1132, 1104, 1104]


def test_what_a_tile_receives_takes_its_memory():
    # Beside its rows of x and y, each tile has the broadcast row: one as its owner, and the others as received.
    assert broadcast_step().live_bytes.tolist() == [3 * 32] * 4


@pytest.mark.parametrize(("micro_batches", "replicas"), [(1, 1), (4, 1), (2, 2)])
def test_the_host_moves_a_replicas_whole_share_of_the_batch_and_other_inputs_once(micro_batches, replicas):
    model = text_model("g (float[n, 25] x, float[25] z) => (float[n, 25] y) { y = Add(x, z) }")
    host = {"clock_hz": 1e9, "host.bytes_per_second": 1e9, "host.latency_seconds": 1e-6}
    target = ipusim.load_target(tiles=2, overrides=host)
    profile = ipusim.estimate(model, dims={"n": 8}, target=target, micro_batches=micro_batches, replicas=replicas)
    assert profile.host_cycles == pytest.approx(2 * 1000 + 2 * 800 // replicas + 100, abs=1)


def test_an_all_reduce_has_the_bytes_and_latencies_of_a_ring():
    model = text_model("g (float[n, 1024] x) => (float[n, 1024] y) { y = Mul(x, w) }", w=np.ones(1024, np.float32))
    link = {"link.bytes_per_second": 1e9, "link.latency_seconds": 2e-6, "link.hop_seconds": 1e-7, "link.sync_cycles": 7}
    target = ipusim.load_target(tiles=1, overrides=link | {"clock_hz": 1e9, "exchange.setup_cycles": 0})
    profile = ipusim.estimate(model, dims={"n": 4}, target=target, replicas=4, gradients=["w"])
    scatter, gather = (step for step in profile.steps if step.link_bytes)
    for step in (scatter, gather):
        assert step.received_bytes.tolist() == [3 * 1024]
        # On the ladder, the legs from chip 1 to 2 and from 3 to 0 each pass another chip.
        assert step.cycles[1:] == (pytest.approx(3 * 1024 + 3 * 2000 + 2 * 100, abs=1), 7)
    # A replica's quarter of the sums goes to all the others, and a multicast is sent once.
    assert (scatter.sent_bytes.tolist(), gather.sent_bytes.tolist()) == ([3 * 1024], [1024])
