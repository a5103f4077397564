"""Every value of a target acts as its name says: a workload that depends on it moves the right way."""

from functools import partial

import numpy as np
import pytest

import ipusim
from ipusim import expr, ops
from ipusim.kernels.functions import FUNCTIONS
from ipusim.targets import target_values
from support.chips import text_model

# A small chip with FP8. Its links are slower than its four tiles, and eight chips need two racks.
LINKS = {"rack_chips": 4, "gateway_chips": 2, "bytes_per_second": 4e9, "gateway_bytes_per_second": 1e9}
CHIP = ipusim.load_target(
    overrides={"tiles": 4, "matrix.float8.inputs": 32, "offchip.bytes": 100_000, "exchange.wire_bytes_per_cycle": 1}
    | {f"link.{name}": value for name, value in LINKS.items()}
)
VALUES = {key: value for key, value in target_values(CHIP).items() if not isinstance(value, str)}


def profile(target, build, *shapes, dtype="float16", **options):
    graph = ipusim.Graph(target, **options)
    graph.output("y", build(*(graph.input(f"x{n}", shape, dtype) for n, shape in enumerate(shapes))))
    return ipusim.estimate(graph)


def cycles(build, *shapes, **options):
    return lambda target: profile(target, build, *shapes, **options).cycles.total


def add(target):
    return profile(target, ops.add, 100_000, 100_000)


def moving(target, sources, destinations):
    """Rows go from some tiles to others."""
    graph = ipusim.Graph(target)
    x, y = graph.input("x", (2, 4096)), graph.variable((2, 4096), "float32")
    graph.set_tile_mapping(x, np.array(sources)[:, None])
    graph.set_tile_mapping(y, np.array(destinations)[:, None])
    graph.output("y", ops.map(lambda x: x, x, out=y))
    return ipusim.estimate(graph)


adding = cycles(ops.add, 100_000, 100_000)


def scattering(target):
    return moving(target, [0, 0], [1, 2]).cycles.total


def model_cycles(text, weight, **options):
    model = text_model(text, w=np.ones(weight, np.float32))
    return lambda target: ipusim.estimate(model, dims={"n": 8}, target=target, **options).cycles.total


SCALING = "g (float[n, 4096] x) => (float[n, 4096] y) { y = Mul(x, w) }"
EMBEDDING = "g (int64[n, 64] i) => (float[n, 64, 8] y) { y = Gather(w, i) }"
in_a_rack, across_racks = (model_cycles(SCALING, 4096, replicas=count, gradients=["w"]) for count in (4, 8))
in_many_rings = model_cycles(
    SCALING.replace("Mul", "MatMul").replace("4096", "512"), (512, 512), replicas=2, tensor_parallel=4, gradients=["w"]
)
streaming = model_cycles(SCALING, 4096, offload="weights")
transposing = cycles(lambda x: ops.map(expr.exp, x.transpose()), (128, 128))
summing_rows, summing_columns = (cycles(partial(ops.reduce, operation="sum", axes=n), (48, 960)) for n in (1, 0))
matmul = partial(cycles, ops.matmul, (256, 256), (256, 256))
CONV = (2, 32, 16, 16), (32, 32, 3, 3)
strided = partial(ops.conv, strides=2)
pooling = cycles(lambda x: ops.pool(x, "max", (3, 3)), (1, 8, 32, 32))


def weights_gradient(x, w):
    y = ops.conv(x, w)
    return ops.gradients(y, [w], x.graph.input("dy", y.shape, y.dtype))[0]


def levels(target):
    """Of the tree that sums a partial from each of 100 tiles."""
    return len(profile(target.with_tiles(100), partial(ops.reduce, operation="sum"), 100 * 64).steps)


def tiles_in_use(target):
    return np.count_nonzero(profile(target, ops.add, 256, 256).steps[0].compute_cycles)


def offloads(target):
    """Whether the weights fit off-chip."""
    try:
        return model_cycles(SCALING.replace("4096", "32768"), 32768, offload="weights")(target) > 0
    except ipusim.Error as error:
        return "offchip.bytes" not in str(error)


def function(key):
    """The cycles of a map that is priced by this key of the table of functions."""
    _, entry, dtype = key.split(".")
    other = "float32" if dtype == "float16" else "float16"
    special = {
        "compare": lambda x: x > 0,
        "mask": lambda x: expr.where(x > 0, x, 0),
        "select": lambda x: expr.where(x > 0, x, 0),
        "cast_integer": lambda x: expr.cast(x, "int32"),
        "cast_float": lambda x: expr.cast(expr.cast(x, other), dtype),
    }
    if entry in special:
        return cycles(partial(ops.map, special[entry]), 4800, dtype=dtype)
    takes = ("any", "numbers") if dtype == "int32" else ("any", "numbers", "floats")
    name = next(name for name, each in FUNCTIONS.items() if each.priced_as == (entry,) and each.takes in takes)
    operands = 2 if entry in ("add", "div", "max", "pow", "remainder") else 1
    return cycles(lambda *x: ops.map(partial(expr.apply, name), *x), *[4800] * operands, dtype=dtype)


def on_mesh(figure):
    return lambda target: figure(ipusim.load_target(target, overrides={"exchange.topology": "mesh"}))


def joules(build, *shapes, **options):
    return lambda target: profile(target, build, *shapes, **options).summary()["energy_joules"]


def model_joules(**options):
    model = text_model(SCALING, w=np.ones(4096, np.float32))
    return lambda target: ipusim.estimate(model, dims={"n": 8}, target=target, **options).summary()["energy_joules"]


def moving_joules(target):
    return moving(target, [0, 0], [1, 2]).summary()["energy_joules"]


matmul_joules = partial(joules, ops.matmul, (256, 256), (256, 256))
FALLS, RISES = -1, 1
# For each key: a figure of a workload, and what it does when the value doubles.
EFFECTS = {
    "tiles": (adding, FALLS),
    "clock_hz": (lambda target: add(target).summary()["seconds"], FALLS),
    "tile_memory_bytes": (lambda target: profile(target, ops.add, 600_000, 600_000).memory.fits, RISES),
    "tile.workers": (adding, FALLS),
    "tile.vector_bytes": (adding, FALLS),
    "tile.rated_workers": (adding, RISES),
    "tile.rated_vector_bytes": (adding, RISES),
    "tile.copy_bytes_per_cycle": (cycles(partial(ops.map, lambda x: x), 100_000), FALLS),
    "tile.min_mapped_bytes": (tiles_in_use, FALLS),
    "tile.compute_set_cycles": (adding, RISES),
    "tile.map_vertex_cycles": (adding, RISES),
    "tile.transpose_cycles": (transposing, RISES),
    "tile.transpose_bytes_per_cycle": (transposing, FALLS),
    "exchange.send_bytes_per_cycle": (scattering, FALLS),
    "exchange.receive_bytes_per_cycle": (lambda target: moving(target, [1, 2], [0, 0]).cycles.total, FALLS),
    "exchange.latency_cycles": (scattering, RISES),
    "exchange.sync_cycles": (scattering, RISES),
    "exchange.setup_cycles": (scattering, RISES),
    "exchange.hop_cycles": (on_mesh(scattering), RISES),
    "exchange.wire_bytes_per_cycle": (on_mesh(lambda target: moving(target, [0, 1], [3, 3]).cycles.total), FALLS),
    "energy.float32_picojoules": (matmul_joules(dtype="float32"), RISES),
    "energy.float16_picojoules": (matmul_joules(), RISES),
    "energy.float16_half_partials_picojoules": (matmul_joules(partials="float16"), RISES),
    "energy.float8_picojoules": (matmul_joules(dtype="float8_e4m3fnuz"), RISES),
    "energy.cycle_picojoules": (joules(ops.add, 1000, 1000), RISES),
    "energy.memory_byte_picojoules": (joules(ops.add, 1000, 1000), RISES),
    "energy.exchange_byte_picojoules": (moving_joules, RISES),
    "energy.hop_byte_picojoules": (on_mesh(moving_joules), RISES),
    "energy.link_byte_picojoules": (model_joules(replicas=2, gradients=["w"]), RISES),
    "energy.offchip_byte_picojoules": (model_joules(offload="weights"), RISES),
    "energy.idle_tile_watts": (moving_joules, RISES),
    "link.bytes_per_second": (in_a_rack, FALLS),
    "link.rack_chips": (across_racks, FALLS),
    "link.gateway_chips": (in_many_rings, RISES),
    "link.gateway_bytes_per_second": (across_racks, FALLS),
    "link.gateway_seconds": (across_racks, RISES),
    "link.latency_seconds": (in_a_rack, RISES),
    "link.hop_seconds": (in_a_rack, RISES),
    "link.sync_cycles": (in_a_rack, RISES),
    "offchip.bytes": (offloads, RISES),
    "offchip.bytes_per_second": (streaming, FALLS),
    "offchip.latency_seconds": (streaming, RISES),
    "host.bytes_per_second": (lambda target: add(target).host_cycles, FALLS),
    "host.latency_seconds": (lambda target: add(target).host_cycles, RISES),
    "reduce.bytes_per_cycle": (summing_rows, FALLS),
    "reduce.output_cycles": (summing_rows, RISES),
    "reduce.vertex_cycles": (summing_rows, RISES),
    "reduce.term_cycles": (summing_columns, RISES),
    "reduce.final_partials": (levels, FALLS),
    "matrix.pass_cycles": (matmul(), RISES),
    "matrix.vertex_cycles": (matmul(), RISES),
    "matrix.load_bytes_per_cycle": (matmul(), FALLS),
    "matrix.line_cycles": (cycles(ops.conv, *CONV), RISES),
    "matrix.vector_cycles": (cycles(ops.matmul, (512, 4, 2), (512, 2, 4)), RISES),
    "matrix.gather_cycles": (cycles(strided, (2, 3, 32, 32), (16, 3, 3, 3)), RISES),
    "matrix.strided_channels": (cycles(strided, (2, 8, 32, 32), (16, 8, 3, 3)), RISES),
    "matrix.patches_bytes": (
        lambda target: profile(target.with_tiles(1), weights_gradient, (1, 32, 24, 24), CONV[1]).memory.max_tile_bytes,
        RISES,
    ),
    "matrix.unroll_bytes_per_cycle": (cycles(weights_gradient, *CONV), FALLS),
    **{
        f"matrix.{mode}.{name}": (workload, effect)
        for mode, workload in {
            "float32": matmul(dtype="float32"),
            "float16": matmul(),
            "float16_half_partials": matmul(partials="float16"),
            "float8": matmul(dtype="float8_e4m3fnuz"),
        }.items()
        for name, effect in {"inputs": FALLS, "outputs": FALLS, "cycles_per_row": RISES}.items()
    },
    "window.tap_cycles": (pooling, RISES),
    "window.vector_cycles": (pooling, RISES),
    "lookup.index_cycles": (model_cycles(EMBEDDING, (100, 8)), RISES),
    "lookup.copied_bytes": (model_cycles(EMBEDDING, (384, 4)), FALLS),
    "lookup.serial_index_cycles": (model_cycles(EMBEDDING, (100, 8), gradients=["w"]), RISES),
    **{
        f"code.{name}_bytes": (lambda target: moving(target, [0, 1], [1, 0]).memory.max_tile_bytes, RISES)
        for name in ("base", "kernel", "vertex", "exchange")
    },
    **{key: (function(key), RISES) for key in VALUES if key.startswith("functions.")},
}


@pytest.mark.parametrize("key", VALUES)
def test_doubling_a_value_moves_a_workload_as_its_name_says(key):
    assert key in EFFECTS, f"list a workload that depends on {key}"
    figure, direction = EFFECTS[key]
    doubled = ipusim.load_target(CHIP, overrides={key: 2 * VALUES[key]})
    assert np.sign(float(figure(doubled)) - float(figure(CHIP))) == direction


@pytest.mark.parametrize(
    "workload",
    [adding, summing_rows, cycles(lambda x: ops.pool(x, "max", (3, 3)), (1, 8, 128, 128))],
    ids=["add", "sum", "pool"],
)
def test_wider_vectors_and_more_workers_speed_up_large_work(workload):
    assert workload(ipusim.load_target(CHIP, overrides={"tile.vector_bytes": 32})) < workload(CHIP) / 2
    assert workload(ipusim.load_target(CHIP, overrides={"tile.workers": 12})) < workload(CHIP) * 0.7
