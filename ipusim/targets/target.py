"""What a target file describes. gc200.toml explains each value and gives its source."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Tile:
    workers: int
    vector_bytes: int
    rated_workers: int
    rated_vector_bytes: int
    copy_bytes_per_cycle: float
    min_mapped_bytes: int
    compute_set_cycles: float
    map_vertex_cycles: float
    transpose_cycles: float
    transpose_bytes_per_cycle: float

    @property
    def scalar_speedup(self) -> float:
        """Over the tile for which the rates are stated. Each worker runs its instructions at a fixed pace."""
        return self.workers / self.rated_workers

    @property
    def vector_speedup(self) -> float:
        return self.scalar_speedup * self.vector_bytes / self.rated_vector_bytes

    @property
    def copy_rate(self) -> float:
        """The bytes that these workers and vectors copy in a cycle."""
        return self.copy_bytes_per_cycle * self.vector_speedup


@dataclass(frozen=True)
class Exchange:
    send_bytes_per_cycle: float
    receive_bytes_per_cycle: float
    latency_cycles: float
    sync_cycles: float
    setup_cycles: float
    topology: str
    hop_cycles: float
    wire_bytes_per_cycle: float


@dataclass(frozen=True)
class Link:
    bytes_per_second: float
    latency_seconds: float
    hop_seconds: float
    sync_cycles: float
    topology: str
    rack_chips: int
    gateway_chips: int
    gateway_bytes_per_second: float
    gateway_seconds: float


@dataclass(frozen=True)
class Offchip:
    bytes: int
    bytes_per_second: float
    latency_seconds: float


@dataclass(frozen=True)
class Host:
    bytes_per_second: float
    latency_seconds: float


@dataclass(frozen=True)
class Reduce:
    bytes_per_cycle: float
    output_cycles: float
    term_cycles: float
    vertex_cycles: float
    final_partials: int


@dataclass(frozen=True)
class MatrixMode:
    """The matrix unit holds a block of `inputs` by `outputs` weights and streams rows past it."""

    inputs: int
    outputs: int
    cycles_per_row: float


@dataclass(frozen=True)
class Matrix:
    pass_cycles: float
    vertex_cycles: float
    load_bytes_per_cycle: float
    line_cycles: float
    vector_cycles: float
    unroll_bytes_per_cycle: float
    patches_bytes: int
    strided_channels: int
    gather_cycles: float
    float32: MatrixMode
    float16: MatrixMode
    float16_half_partials: MatrixMode
    float8: MatrixMode

    @property
    def has_float8(self) -> bool:
        return self.float8.inputs > 0


@dataclass(frozen=True)
class Window:
    tap_cycles: float
    vector_cycles: float


@dataclass(frozen=True)
class Lookup:
    index_cycles: float
    serial_index_cycles: float
    copied_bytes: int


@dataclass(frozen=True)
class Code:
    base_bytes: float
    kernel_bytes: float
    vertex_bytes: float
    exchange_bytes: float


@dataclass(frozen=True)
class Energy:
    """The first four are for a FLOP in each of the matrix unit's modes."""

    float32_picojoules: float
    float16_picojoules: float
    float16_half_partials_picojoules: float
    float8_picojoules: float
    cycle_picojoules: float
    memory_byte_picojoules: float
    exchange_byte_picojoules: float
    hop_byte_picojoules: float
    link_byte_picojoules: float
    offchip_byte_picojoules: float
    idle_tile_watts: float


@dataclass(frozen=True)
class FunctionCycles:
    """Cycles for each element, with all workers busy. A function of floats alone has no figure for integers."""

    float32: float
    float16: float
    int32: float | None = None


@dataclass(frozen=True, eq=False)
class Target:
    """One chip."""

    name: str
    description: str
    tiles: int
    clock_hz: float
    tile_memory_bytes: int
    tile: Tile
    exchange: Exchange
    link: Link
    host: Host
    reduce: Reduce
    matrix: Matrix
    window: Window
    code: Code
    functions: Mapping[str, FunctionCycles]
    offchip: Offchip
    lookup: Lookup
    energy: Energy
    #: Further tiles after `tiles`, which a planner must leave alone. No file has this value.
    spare_tiles: int = 0

    @property
    def mesh_width(self) -> int:
        """The tiles in a row of the mesh, or 0 for a crossbar."""
        return math.isqrt(self.tiles + self.spare_tiles - 1) + 1 if self.exchange.topology == "mesh" else 0

    @property
    def memory_bytes(self) -> int:
        return self.tiles * self.tile_memory_bytes

    def with_tiles(self, tiles: int) -> "Target":
        return replace(self, tiles=tiles)

    def sparing(self, tiles: int) -> "Target":
        """The same chip, of which all but the last so many tiles are used."""
        return replace(self, tiles=self.tiles - tiles, spare_tiles=tiles)
