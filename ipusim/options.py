"""The options that say what a model is compiled for.

Each is declared here and nowhere else. Its keyword, its flag, its check and its sweep follow from that.
"""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Annotated, Any, Literal, TypedDict, cast, get_type_hints

from ipusim.errors import Error
from ipusim.support.kinds import (
    FUNCTION,
    NODES,
    PARTS,
    POSITIVE,
    RENAMING,
    SHARE,
    SWITCH,
    Kind,
    by_node,
    choice,
    several,
    whole,
)
from ipusim.targets import Target, load_target
from ipusim.targets.files import MAX_TILES

MAX_CHIPS = 1024
MAX_MICRO_BATCHES = 16_384


@dataclass(frozen=True)
class Option:
    """An option without `help` has no flag. The flag of a switch that is not off by default is `--no-NAME`."""

    kind: Kind
    default: Any
    help: str = ""
    #: The heading that `--help` shows it under.
    panel: str = ""
    #: What its flag and its key in a sweep are called, if not as its keyword is.
    singular: str = ""
    is_for_training: bool = False


_machine = partial(Option, panel="Simulated machine")
_compiler = partial(Option, panel="Compiler")
_chips = partial(Option, panel="Several chips")
_training = partial(Option, panel="Training", is_for_training=True)

_FLOATS = choice("float32", "float16")
# These two are checked when the target is loaded.
_TARGET, _TILES = Kind("", lambda _: True, "NAME|F.toml"), Kind("", lambda _: True, flag_type=int)


class GraphOptions(TypedDict, total=False):
    """The keywords of `Graph`, which takes the target by position too."""

    tiles: Annotated[int | None, _machine(_TILES, None, "Use only so many of the chip's tiles.")]
    precision: Annotated[str | None, _machine(_FLOATS, "float32", "How float32 tensors are stored on the tiles.")]
    partials: Annotated[str, _machine(_FLOATS, "float32", "The partial sums of float16 matmuls and convolutions.")]
    half_overflow: Annotated[
        str, _machine(choice("inf", "clip", "nan"), "inf", "What a result beyond the range of float16 becomes.")
    ]
    stochastic_rounding: Annotated[
        bool, _machine(SWITCH, False, "Round to float16 up or down at random, without bias.")
    ]
    io_tiles: Annotated[
        int, _machine(whole(0, MAX_TILES), 0, "Set tiles aside for transfers, which then overlap compute.")
    ]
    offload: Annotated[
        Collection[str],
        _compiler(several("weights", "optimizer", "cache"), (), "Keep these in off-chip memory. Repeatable."),
    ]
    spread: Annotated[bool, _machine(SWITCH, False, "Map even the smallest tensors over many tiles.")]
    memory_proportion: Annotated[
        float, _compiler(SHARE, 0.6, "The share of a tile that one matmul or convolution may use.")
    ]
    seed: Annotated[int, Option(whole(0, 2**63 - 1), 0, "The seed of all randomness.", "Model and inputs")]
    # A default of None is on for a model, and off for a tile graph, which runs as it is written.
    fuse: Annotated[bool, _compiler(SWITCH, None, "Do not join chains of elementwise operators.")]
    in_place: Annotated[bool, _compiler(SWITCH, None, "Never write a result over an operand.")]
    fold_batch_norm: Annotated[bool, _compiler(SWITCH, True, "Do not merge BatchNormalization into convolutions.")]
    idioms: Annotated[
        bool, _compiler(SWITCH, True, "Leave written-out GELU, norms, softmax and attention as they are written.")
    ]
    splits: Annotated[
        Mapping[str, Mapping[str, int]],
        _compiler(
            by_node(PARTS, "AXIS:N,..."),
            {},
            "Force the parts along some axes of a product; see `ipusim plans`. * is a wildcard. Repeatable.",
            singular="split",
        ),
    ]
    #: Takes a node's name and its plans, best first, and returns one of them.
    planner: Annotated[Callable[[str, list[Any]], Any] | None, Option(FUNCTION, None)]
    ipus: Annotated[
        int | Literal["auto"],
        _chips(whole(1, MAX_CHIPS, word="auto"), 1, "The chips of a replica; auto is the fewest that fit."),
    ]
    pins: Annotated[
        Mapping[str, int],
        _chips(
            by_node(whole(0, MAX_CHIPS - 1), "CHIP"),
            {},
            "Put nodes on a chip; * is a wildcard. Repeatable.",
            singular="pin",
        ),
    ]
    micro_batches: Annotated[
        int, _chips(whole(1, MAX_MICRO_BATCHES), 1, "Pass the batch through the chips in N parts.")
    ]
    replicas: Annotated[int, _chips(whole(1, MAX_CHIPS), 1, "Share the batch among N copies of the model.")]
    tensor_parallel: Annotated[
        int, _chips(whole(1, MAX_CHIPS), 1, "Spread the tensors of each of --ipus over N chips.")
    ]
    recompute: Annotated[
        bool, _compiler(SWITCH, False, "Compute activations again for the gradients, instead of keeping them.")
    ]


class Options(GraphOptions, total=False):
    state: Annotated[
        Mapping[str, str],
        Option(
            RENAMING,
            {},
            "Keep an output on the tiles, as this input of the next run. Repeatable.",
            "Model and inputs",
        ),
    ]
    bounds: Annotated[
        Mapping[str, int],
        Option(
            by_node(whole(0, 2**31 - 1), "N"),
            {},
            "For an estimate without inputs: a size that depends on data; * is a wildcard. Repeatable.",
            "Model and inputs",
            singular="bound",
        ),
    ]
    quantize: Annotated[
        str,
        _compiler(choice("none", "int8", "int4"), "none", "Store the weights of products so, in groups with a scale."),
    ]
    keep_float32: Annotated[
        Collection[str],
        _compiler(NODES, (), "Spare nodes from float16 and from --quantize; * is a wildcard. Repeatable."),
    ]
    optimizer_precision: Annotated[
        str, _training(_FLOATS, "float32", "With float16: no master weights, and gradient sums and momentum in half.")
    ]
    clip_norm: Annotated[float | None, _training(POSITIVE, None, "Scale all gradients together down to this norm.")]
    shard_optimizer: Annotated[
        bool, _training(SWITCH, False, "Let each replica hold and update only a share of the optimiser's state.")
    ]
    target: Annotated[str | os.PathLike[str] | Target, _machine(_TARGET, "gc200", "The chip; see `ipusim targets`.")]


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in get_type_hints(Options, include_extras=True).items()
}


def flag_of(name: str) -> str:
    option = OPTIONS[name]
    is_negative = option.kind is SWITCH and option.default is not False
    return f"--{'no-' * is_negative}{option.singular or name}".replace("_", "-")


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Checks each keyword. None stands for the default, and is left out."""
    if unknown := options.keys() - OPTIONS.keys():
        raise Error(f"there is no option called {min(unknown)}")
    given = {name: value for name, value in options.items() if value is not None}
    for name, value in given.items():
        OPTIONS[name].kind.check(name, value)
    for name in ("offload", "keep_float32"):
        if items := given.pop(name, None):
            given[name] = tuple(sorted({items} if isinstance(items, str) else set(items)))
    return given


def check_not_for_training(given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if OPTIONS[name].is_for_training and value != OPTIONS[name].default:
            raise Error(f"{name} is for training: `ipusim train`, or a TrainingSession")
    if "optimizer" in given.get("offload", ()):
        raise Error("offloading the optimizer is for training: `ipusim train`, or a TrainingSession")


def all_options(given: Mapping[str, Any], *, is_tile_graph: bool = False) -> Options:
    """Every option, given or by default. The target is loaded, and has the tiles that were asked for."""
    options = {name: option.default for name, option in OPTIONS.items()} | given_options(given)
    for name, option in OPTIONS.items():
        if option.kind is SWITCH:
            options[name] = not is_tile_graph if options[name] is None else bool(options[name])
    if options["tiles"] is not None or not isinstance(options["target"], Target):
        options |= {"target": load_target(options["target"], tiles=options["tiles"]), "tiles": None}
    if (io_tiles := options["io_tiles"]) >= (tiles := options["target"].tiles):
        raise Error(f"io_tiles must leave a tile to compute, so it must be under {tiles:,}, not {io_tiles:,}")
    if options["offload"]:
        check_offchip(options["target"], f"to offload the {' and '.join(options['offload'])} to")
    return cast("Options", options)


def check_offchip(target: Target, purpose: str) -> None:
    if not target.offchip.bytes:
        raise Error(f"the target {target.name} has no off-chip memory {purpose}; its offchip.bytes is 0")


def changed_options(options: Options, *, is_tile_graph: bool) -> dict[str, Any]:
    """The options that differ from their defaults, apart from the target."""
    defaults: Mapping[str, Any] = all_options({"target": options["target"]}, is_tile_graph=is_tile_graph)
    return {name: value for name, value in options.items() if value != defaults[name]}


def chip_of(options: Options) -> Target:
    """The whole chip, with its I/O tiles. The options must have passed `all_options`, which loads it."""
    target = options["target"]
    assert isinstance(target, Target)
    return target


def target_of(options: Options) -> Target:
    """The tiles that compute. The chip's I/O tiles come after them."""
    chip = chip_of(options)
    return _sparing(chip, int(options["io_tiles"])) if options["io_tiles"] else chip


# Caches tell targets apart by identity.
_sparing = lru_cache(Target.sparing)
