"""The groups of options that commands share. A command takes a group as a parameter of its type."""

from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, ClassVar

import typer

from ipusim.options import OPTIONS, Options

_model = partial(typer.Option, rich_help_panel="Model and inputs")
_machine = partial(typer.Option, rich_help_panel="Simulated machine")
_decoder = partial(typer.Option, metavar="N", rich_help_panel="Sizes of a decoder")
_backend = partial(typer.Option, rich_help_panel="Running")
result_option = partial(typer.Option, rich_help_panel="Results")

Gradients = Annotated[
    list[str] | None, _model(metavar="NAME", help="Add the output NAME.grad, for an input or a weight. Repeatable.")
]
Plugins = Annotated[
    list[str] | None, _model(metavar="F.py", help="Run this file first, so that it can add operators. Repeatable.")
]
Address = Annotated[
    str | None, _backend(metavar="HOST:PORT", help="Join this Ray cluster instead of starting a private one.")
]
Settings = Annotated[
    list[str] | None, _machine(metavar="KEY=VALUE", help="Change one value of the target. Repeatable.")
]
_FOR_TRAINING = tuple(name for name, option in OPTIONS.items() if option.is_for_training)


@dataclass(frozen=True)
class DecoderOptions:
    """For which machine a decoder is compiled."""

    DEFAULTS: ClassVar = {"precision": "float16"}
    HIDDEN: ClassVar = (*_FOR_TRAINING, "recompute", "state", "bounds", "fold_batch_norm")

    set: Settings = None
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class DecoderSizes:
    """The fields are the keys of a sweep's `generate`."""

    context: Annotated[
        int | None,
        _decoder(help="The tokens that the cache holds for each prompt.", show_default="the prompt and the new tokens"),
    ] = None
    prompt_tokens: Annotated[
        int | None, _decoder(help="For an estimate: the prompt's length.", show_default="128, or the context if less")
    ] = None
    batch_size: Annotated[
        int | None, _decoder(help="The prompts that run at once.", show_default="all, or 1 for each part of a batch")
    ] = None
    chunk_tokens: Annotated[
        int | None, _decoder(help="The tokens of a prompt in one step of prefill.", show_default="128, or 32 if large")
    ] = None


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
    set: Settings = None
    #: Each of these is a flag of its own.
    options: Options = field(default_factory=Options)


@dataclass(frozen=True)
class InferenceOptions(ModelOptions):
    """For commands that never train."""

    HIDDEN: ClassVar = _FOR_TRAINING


@dataclass(frozen=True)
class BackendOptions:
    """For commands that compute. The fields are keywords of `Session`."""

    backend: Annotated[str, _backend(metavar="local|ray", help="Keep the tiles here or in Ray actors.")] = "local"
    actors: Annotated[
        int | None, _backend(metavar="N", help="How many Ray actors.", show_default="2, or one a node")
    ] = None
    address: Address = None
    threads: Annotated[
        int | None, _backend(metavar="N", help="Threads of the local backend.", show_default="cores, up to 16")
    ] = None
    allow_oom: Annotated[bool, _backend("--allow-oom", help="Run although a tile is over its memory.")] = False


@dataclass(frozen=True)
class PoolOptions:
    """For commands that make many estimates."""

    backend: Annotated[str, _backend(metavar="local|ray", help="Estimate here, or in parallel.")] = "local"
    actors: Annotated[
        int | None, _backend(metavar="N", help="How many Ray actors.", show_default="one a core, at most 8")
    ] = None
    address: Address = None
