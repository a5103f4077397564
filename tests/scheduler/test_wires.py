"""The links' topology, against a router that searches."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim.scheduler.costs.wires import route
from support.chips import check_timeline, residual_network, text_model
from support.effort import examples
from support.router import check_rates, way

LINKS = st.fixed_dictionaries(
    {
        "link.topology": st.sampled_from(["line", "ladder"]),
        "link.rack_chips": st.sampled_from([4, 8, 64]),
        "link.gateway_chips": st.sampled_from([1, 2, 4]),
        "link.bytes_per_second": st.sampled_from([1e6, 64e9]),
        "link.gateway_bytes_per_second": st.sampled_from([3e5, 25e9]),
    }
)


@given(values=LINKS, source=st.integers(0, 200), destination=st.integers(0, 200))
def test_a_route_is_the_shortest_way(values, source, destination):
    link = ipusim.load_target(overrides=values).link
    found = [("gateway" if wire.is_gateway else "link", *wire[:2]) for wire in route(link, source, destination)]
    assert found == way(link, source, destination)


@settings(max_examples=examples(40))
@given(
    values=LINKS,
    counts=st.fixed_dictionaries(
        {"ipus": st.integers(1, 6), "replicas": st.integers(1, 5), "tensor_parallel": st.sampled_from([1, 2, 4])}
    ),
    micro_batches=st.sampled_from([1, 4]),
    pins=st.dictionaries(st.sampled_from(["p0", "p1", "p2", "p3", "p4"]), st.integers(0, 5), max_size=4),
)
def test_no_wire_is_ever_over_its_rate(values, counts, micro_batches, pins):
    target, pins = (
        ipusim.load_target(tiles=2, overrides=values),
        {name: chip % counts["ipus"] for name, chip in pins.items()},
    )
    options = {"dims": {"batch": micro_batches * counts["replicas"]}, "micro_batches": micro_batches, "pins": pins}
    profile = ipusim.estimate(residual_network(), target=target, gradients=["w0", "w2", "w5"], **options, **counts)
    check_timeline(profile)
    check_rates(profile, target)


def crossing_copies(topology):
    """Chips 0 to 3 each send 4 MiB to the chip four further on, at the same time."""
    body = " ".join(f"a{n} = Tanh(x{n})" for n in range(4)) + " " + " ".join(f"y{n} = Exp(a{n})" for n in range(4))
    inputs, outputs = (", ".join(f"float[1024, 1024] {letter}{n}" for n in range(4)) for letter in "xy")
    pins = {f"a{n}": n for n in range(4)} | {f"y{n}": n + 4 for n in range(4)}
    target = ipusim.load_target(overrides={"link.topology": topology})
    return ipusim.estimate(text_model(f"g ({inputs}) => ({outputs}) {{ {body} }}"), target=target, ipus=8, pins=pins)


@pytest.mark.parametrize(("topology", "sharers"), [("line", 4), ("ladder", 2)])
def test_copies_that_share_a_wire_share_its_rate(topology, sharers):
    profile = crossing_copies(topology)
    assert max(wire.size_bytes for wire in profile.wires) == sharers * 2**22
    assert profile.summary()["seconds"] == pytest.approx(sharers * 2**22 / 64e9, rel=0.15)


def test_an_all_reduce_between_racks_goes_at_the_gateways_rate():
    model = text_model(
        "g (float[n, 1048576] x) => (float[n, 1048576] y) { y = Mul(x, w) }", w=np.ones(2**20, np.float32)
    )
    quick = {"link.latency_seconds": 0, "link.hop_seconds": 0, "link.gateway_seconds": 0}
    for replicas, rate in ((64, 64e9), (128, 25e9)):
        options = {"dims": {"n": replicas}, "replicas": replicas, "target": ipusim.load_target(overrides=quick)}
        steps = ipusim.estimate(model, gradients=["w"], **options).steps
        seconds = sum(step.cycles.exchange for step in steps if step.link_bytes) / 1.33e9
        assert seconds == pytest.approx(2 * 2**22 / rate, rel=0.02)


def test_an_unknown_topology_is_named():
    with pytest.raises(ipusim.Error, match=r"link\.topology must be line or ladder, not 'torus'"):
        ipusim.load_target(overrides={"link.topology": "torus"})
