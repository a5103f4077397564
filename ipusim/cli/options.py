"""The groups of options that commands share. A command takes a group as a parameter of its type."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

_model = partial(typer.Option, rich_help_panel="Model and inputs")
_machine = partial(typer.Option, rich_help_panel="Simulated machine")
_backend = partial(typer.Option, rich_help_panel="Running")
_compiler = partial(typer.Option, rich_help_panel="Compiler")
_chips = partial(typer.Option, rich_help_panel="Several chips")
result_option = partial(typer.Option, rich_help_panel="Results")

Gradients = Annotated[
    list[str] | None, _model(metavar="NAME", help="Add the output NAME.grad, for an input or a weight. Repeatable.")
]
Plugins = Annotated[
    list[str] | None, _model(metavar="F.py", help="Run this file first, so that it can add operators. Repeatable.")
]


@dataclass(frozen=True)
class ModelOptions:
    """What to compile, and for which machine."""

    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="An .onnx or .onnxtxt file, example:NAME, or file.py:function for a tile graph."
        ),
    ]
    inputs: Annotated[str | None, _model(metavar="F.npz", help="Inputs, by name.")] = None
    input: Annotated[
        list[str] | None, _model(metavar="NAME=F.npy", help="One input, from a .npy or .pb file. Repeatable.")
    ] = None
    dim: Annotated[list[str] | None, _model(metavar="NAME=N", help="Bind a symbolic dimension. Repeatable.")] = None
    plugin: Plugins = None
    seed: Annotated[int, _model(metavar="N", help="The seed of all randomness.")] = 0
    target: Annotated[str, _machine(metavar="NAME|F.toml", help="The chip; see `ipusim targets`.")] = "gc200"
    set: Annotated[
        list[str] | None, _machine(metavar="KEY=VALUE", help="Change one value of the target. Repeatable.")
    ] = None
    tiles: Annotated[int | None, _machine(metavar="N", help="Use only so many of the chip's tiles.")] = None
    precision: Annotated[
        str, _machine(metavar="float32|float16", help="How float32 tensors are stored on the tiles.")
    ] = "float32"
    partials: Annotated[
        str, _machine(metavar="float32|float16", help="The partial sums of float16 matmuls and convolutions.")
    ] = "float32"
    half_overflow: Annotated[
        str, _machine(metavar="inf|clip|nan", help="What a result beyond the range of float16 becomes.")
    ] = "inf"
    stochastic_rounding: Annotated[
        bool, _machine("--stochastic-rounding", help="Round to float16 up or down at random, without bias.")
    ] = False
    ipus: Annotated[str, _chips(metavar="N|auto", help="The chips of a replica; auto is the fewest that fit.")] = "1"
    pin: Annotated[
        list[str] | None, _chips(metavar="NODE=CHIP", help="Put nodes on a chip; * is a wildcard. Repeatable.")
    ] = None
    micro_batches: Annotated[int, _chips(metavar="N", help="Pass the batch through the chips in N parts.")] = 1
    replicas: Annotated[int, _chips(metavar="N", help="Share the batch among N copies of the model.")] = 1
    memory_proportion: Annotated[
        float, _compiler(metavar="X", help="The share of a tile's free memory for one matmul or convolution.")
    ] = 0.6
    spread: Annotated[bool, _machine("--spread", help="Map even the smallest tensors over many tiles.")] = False
    recompute: Annotated[
        bool, _compiler("--recompute", help="Compute activations again for the gradients, instead of keeping them.")
    ] = False
    no_fuse: Annotated[bool, _compiler("--no-fuse", help="Do not join chains of elementwise operators.")] = False
    no_in_place: Annotated[bool, _compiler("--no-in-place", help="Never write a result over an operand.")] = False
    no_fold_batch_norm: Annotated[
        bool, _compiler("--no-fold-batch-norm", help="Do not merge BatchNormalization into convolutions.")
    ] = False

    def files(self) -> dict[str, str | None]:
        """What may name a file that is read."""
        return {"the model": self.model, "--inputs": self.inputs, "--target": self.target}


@dataclass(frozen=True)
class BackendOptions:
    """For commands that compute. The fields are keywords of `Session`."""

    backend: Annotated[str, _backend(metavar="local|ray", help="Keep the tiles here or in Ray actors.")] = "local"
    actors: Annotated[
        int | None, _backend(metavar="N", help="How many Ray actors.", show_default="2, or one a node")
    ] = None
    address: Annotated[
        str | None, _backend(metavar="HOST:PORT", help="Join this Ray cluster instead of starting a private one.")
    ] = None
    threads: Annotated[
        int | None, _backend(metavar="N", help="Threads of the local backend.", show_default="cores, up to 16")
    ] = None
    allow_oom: Annotated[bool, _backend("--allow-oom", help="Run although a tile is over its memory.")] = False
