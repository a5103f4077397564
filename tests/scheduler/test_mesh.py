"""A mesh's loads and cycles, against a router that walks every element along its wires."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ipusim
from ipusim import ops
from ipusim.layout import regions
from ipusim.profiling.findings import findings
from ipusim.scheduler import mesh
from support.effort import examples
from support.running import assert_same_bits
from support.views import PADDING, World

randoms = st.randoms(use_true_random=True)


def mesh_of(tiles, **values):
    overrides = {f"exchange.{name}": value for name, value in {"topology": "mesh", **values}.items()}
    return ipusim.load_target(overrides={"tiles": tiles, **overrides})


def walk(source, destination, width):
    """Pairs of neighbouring places, along the row and then the column."""
    while source != destination:
        across = destination % width - source % width
        step = int(np.sign(across)) or width * int(np.sign(destination - source))
        yield source, source + step
        source += step


def routed(transfers, width):
    """For triples of an element, its owner and a tile that needs it: each wire's elements, and each tile's hops."""
    carried, hops = set(), Counter()
    for element, source, destination in transfers:
        wires = list(walk(source, destination, width))
        carried.update((element, wire) for wire in wires)
        hops[destination] = max(hops[destination], len(wires))
    return Counter(wire for _, wire in carried), hops


def loads_of(step, chip):
    """As the profile has them."""
    found, width = Counter(), chip.mesh_width
    grid = np.zeros(chip.mesh_shape, int) if step.mesh_bytes is None else step.mesh_bytes.reshape(chip.mesh_shape)
    for direction, row, column in np.argwhere(grid).tolist():
        ends = row * width + column, row * width + column + (1 if direction < 2 else width)
        found[ends[::-1] if direction % 2 else ends] = grid[direction, row, column]
    return found


def copy_between(target, sources, destinations, elements=1000):
    """Row i of a variable lies on `sources[i]`, and goes to each tile of `destinations[i]`."""
    graph, destinations = ipusim.Graph(target), np.array(destinations)
    x, y = graph.input("x", (len(sources), 1, elements)), graph.variable((*destinations.shape, elements), "float32")
    graph.set_tile_mapping(x, np.array(sources)[:, None, None])
    graph.set_tile_mapping(y, destinations[..., None])
    graph.add(ipusim.Copy(x.broadcast_to(y.shape), y))
    graph.output("y", y)
    return ipusim.estimate(graph)


@settings(max_examples=examples(400))
@given(randoms)
def test_loads_and_cycles_are_those_of_a_brute_force_router(random):
    tiles, rate, hop = random.choice([2, 3, 5, 9, 12, 16, 23, 37]), random.choice([0.5, 4]), random.choice([0, 1, 7])
    target, width = mesh_of(tiles, wire_bytes_per_cycle=rate, hop_cycles=hop), math.ceil(math.sqrt(tiles))
    world = World(ipusim.Graph(target), random)
    graph, twin = world.graph, world.view(random.randint(0, 6))
    out = graph.variable(twin.ids.shape, "int32")
    pairs = set(zip(twin.ids.ravel().tolist(), world.map(out).ravel().tolist(), strict=True))
    graph.add(ipusim.Copy(twin.tensor, out))
    graph.output("out", out)
    transfers = [(element, int(world.owners[element]), tile) for element, tile in pairs if element != PADDING]
    loads, hops = routed(transfers, width)

    with pytest.MonkeyPatch.context() as patch:
        if random.random() < 0.5:  # The ways that large tables take.
            patch.setattr(regions, "_FEW_PAIRS", 0)
            patch.setattr(mesh, "_CHUNK", 3)
        profile = ipusim.estimate(graph)

    for step in profile.steps:
        assert loads_of(step, profile.chip) == {wire: 4 * count for wire, count in loads.items()}
        assert step.hops == max(hops.values(), default=0)
        own = np.maximum(step.sent_bytes, step.received_bytes) / 4
        busy = np.maximum(own, 4 * max(loads.values(), default=0) / rate) + [hop * hops[n] for n in range(tiles)]
        fixed = target.exchange.latency_cycles + target.exchange.setup_cycles
        np.testing.assert_array_equal(step.exchange_cycles, np.where(own, np.ceil(busy + fixed), 0))
        for place in (np.arange(tiles) % width, np.arange(tiles) // width):
            for side in (place < width // 2, place >= width // 2):
                crossing = {element for element, source, tile in transfers if side[source] and not side[tile]}
                assert step.trip_cycles.exchange >= 4 * len(crossing) / (width * rate), "it beats the bisection"


def test_distance_costs_hops():
    near, far = (copy_between(mesh_of(100, hop_cycles=3), [0], [[tile]]).cycles for tile in (1, 99))
    assert (far.exchange - near.exchange, far.sync) == (3 * 17, near.sync)


def test_transfers_share_a_wire_in_one_direction_only():
    def cycles(sources, destinations):
        return copy_between(mesh_of(16, hop_cycles=0), sources, destinations).cycles.exchange

    alone = cycles([0], [[2]])
    assert cycles([0, 3], [[2], [1]]) == cycles([0, 4], [[2], [6]]) == alone
    assert cycles([0, 1], [[2], [3]]) == alone + 1000


def test_a_multicast_crosses_each_wire_of_its_tree_once():
    profile = copy_between(mesh_of(25), [12], [range(25)])
    assert sorted(loads_of(profile.steps[0], profile.chip).values()) == [4000] * 24
    assert profile.summary()["mesh"] == {"width": 5, "wire_bytes": 96_000, "max_wire_bytes": 4000, "max_hops": 4}


@pytest.mark.parametrize("kind", ["transpose", "gather"])
def test_exchanges_among_all_tiles_list_no_pairs_of_tiles(kind):
    """There are 2**28 such pairs, which is past the limit on boxes."""
    width = 128
    tiles = width**2
    graph = ipusim.Graph(mesh_of(tiles))
    x = graph.input("x", (tiles, tiles) if kind == "transpose" else (tiles,), "int8")
    y = graph.variable((tiles, tiles), "int8")
    graph.map_blocked(x, (tiles, 1)[: x.ndim])
    graph.map_blocked(y, (tiles, 1))
    graph.add(ipusim.Copy(x.transpose() if kind == "transpose" else x.broadcast_to(y.shape), y))
    graph.output("y", y)
    # In the middle of a row, half its tiles send to half of all. At the end of a column, all other rows have joined.
    busiest = width // 2 * tiles // 2 if kind == "transpose" else tiles - width
    assert ipusim.estimate(graph).summary()["mesh"]["max_wire_bytes"] == busiest


@pytest.mark.parametrize("tiles", [7, 64])
def test_a_mesh_without_limits_is_a_crossbar(tiles):
    free = mesh_of(tiles, hop_cycles=0, wire_bytes_per_cycle=1e12)
    assert ipusim.estimate("example:mlp", target=free).cycles == ipusim.estimate("example:mlp", tiles=tiles).cycles


@pytest.mark.parametrize("options", [{}, {"ipus": 2, "micro_batches": 2}, {"offload": "weights", "io_tiles": 3}])
def test_the_topology_changes_no_value_if_the_plans_stay(options):
    common = {"splits": {"*": {"groups": 1, "rows": 2, "inner": 3, "columns": 2}}, "dims": {"batch": 4}, **options}
    with (
        ipusim.Session("example:mlp", tiles=17, **common) as crossbar,
        ipusim.Session("example:mlp", target=mesh_of(17, wire_bytes_per_cycle=0.5), **common) as meshed,
    ):
        inputs = crossbar.random_inputs()
        assert_same_bits(meshed.run(inputs), crossbar.run(inputs))
        assert meshed.profile.summary() == meshed.estimate(inputs).summary()
        assert meshed.profile.cycles.exchange > crossbar.profile.cycles.exchange


def product(target, **options):
    graph = ipusim.Graph(target, **options)
    a, b = graph.input("a", (512, 256), "float16"), graph.input("b", (256, 512), "float16")
    graph.map_linearly(a)
    graph.output("y", ops.matmul(a, b))
    return ipusim.estimate(graph)


def test_the_planner_avoids_a_plan_that_suits_only_a_crossbar():
    target = mesh_of(225, wire_bytes_per_cycle=1)
    _, split = product(ipusim.load_target(tiles=225)).steps[0].plan
    forced = {axis: int(parts) for axis, parts in (each.split(":") for each in split.split(","))}
    slow = product(target, splits={"*": forced})
    assert product(target).cycles.total < 0.7 * slow.cycles.total
    assert "wire-bound" in [finding.kind for finding in findings(slow)]


@pytest.mark.parametrize("io_tiles", [0, 5])
def test_a_plan_takes_the_cycles_that_the_planner_saw(io_tiles):
    """With I/O tiles the planner has 21 tiles, which alone would lie five to a row and not six."""
    seen = []
    profile = product(
        mesh_of(26, wire_bytes_per_cycle=1), io_tiles=io_tiles, planner=lambda _, p: seen.append(p[0]) or p[0]
    )
    assert profile.cycles.total == seen[0].cycles


def test_repeated_layers_share_their_arrays_also_in_a_file(tmp_path):
    profile = ipusim.estimate("example:bert", target=mesh_of(1472), precision="float16")
    ipusim.save_profile(profile, tmp_path / "bert.profile")
    loaded = ipusim.load_profile(tmp_path / "bert.profile")
    assert loaded.summary() == profile.summary()
    for each in (profile, loaded):
        arrays = [value for step in each.steps for value in vars(step).values() if isinstance(value, np.ndarray)]
        assert len({array.ctypes.data for array in arrays}) < len(arrays) / 5


def test_a_chip_may_have_a_million_tiles():
    profile = copy_between(mesh_of(2**20), [0], [[2**20 - 1]])
    assert profile.steps[0].hops == 2046
    with pytest.raises(ipusim.Error, match="tiles must be a whole number from 1 to 1048576"):
        mesh_of(2**20 + 1)


def test_an_unknown_topology_is_refused():
    with pytest.raises(ipusim.Error, match=r"exchange\.topology must be crossbar or mesh, not 'torus'"):
        mesh_of(16, topology="torus")


def test_slow_sending_is_not_blamed_on_the_wires():
    profile = copy_between(mesh_of(16, send_bytes_per_cycle=0.5, wire_bytes_per_cycle=1), [0], [[5]])
    assert "wire-bound" not in [finding.kind for finding in findings(profile)]
