"""`ipusim train`."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import typer

from ipusim.cli.options import BackendOptions, ModelOptions, result_option
from ipusim.cli.show_options import Advice, ShowOps, ShowOptions

_data = partial(typer.Option, rich_help_panel="Data set")
_method = partial(typer.Option, rich_help_panel="Training")

_LOSS_HELP = "cross_entropy, binary_cross_entropy, mse, l1, or output if the model computes its own."
_TRAINABLE_HELP = "Train only these weights; * is a wildcard. Repeatable."


@dataclass(frozen=True)
class DataOptions:
    data: Annotated[
        str | None, _data(metavar="F.npz", help="The inputs, by name, and the labels. The first axis counts samples.")
    ] = None
    labels: Annotated[str, _data(metavar="NAME", help="The array that holds the labels.")] = "labels"
    batch_size: Annotated[int | None, _data(metavar="N", min=1, help="Samples in a step.", show_default="32")] = None
    epochs: Annotated[int | None, _data(metavar="N", min=1, help="Passes over the data.", show_default="1")] = None
    steps: Annotated[int | None, _data(metavar="N", min=1, help="Batches to train on, instead of epochs.")] = None
    no_shuffle: Annotated[bool, _data("--no-shuffle", help="Take the samples in their stored order.")] = False


@dataclass(frozen=True)
class MethodOptions:
    loss: Annotated[str, _method(metavar="NAME", help=_LOSS_HELP)] = "cross_entropy"
    loss_of: Annotated[
        str | None, _method(metavar="NAME", help="The output that the loss is taken of.", show_default="the first")
    ] = None
    optimizer: Annotated[str, _method(metavar="sgd|adam|adamw|lamb|lars", help="How the weights are updated.")] = "adam"
    learning_rate: Annotated[
        float | None,
        _method("--learning-rate", "--lr", metavar="X", help="The step size.", show_default="0.001; 1 for lars"),
    ] = None
    momentum: Annotated[
        float | None, _method(metavar="X", help="For sgd and lars.", show_default="0; 0.9 for lars")
    ] = None
    nesterov: Annotated[bool, _method("--nesterov", help="For sgd: Nesterov's momentum.")] = False
    weight_decay: Annotated[
        float | None, _method(metavar="X", help="Pull the weights towards 0.", show_default="the optimiser's own")
    ] = None
    accumulate: Annotated[int, _method(metavar="N", help="Update after every N batches.")] = 1
    loss_scale: Annotated[str, _method(metavar="X|dynamic", help="Keep float16 gradients from vanishing.")] = "1"
    trainable: Annotated[list[str] | None, _method(metavar="NAME", help=_TRAINABLE_HELP)] = None
    frozen: Annotated[list[str] | None, _method(metavar="NAME", help="Do not train these weights. Repeatable.")] = None


@dataclass(frozen=True)
class SavingOptions:
    save: Annotated[str | None, result_option(metavar="F.onnx", help="Save the trained model.")] = None
    checkpoint: Annotated[
        str | None, result_option(metavar="F", help="Keep the training's state in this file. If it exists, resume.")
    ] = None
    checkpoint_every: Annotated[
        int | None, result_option(metavar="N", min=1, help="Steps between checkpoints.", show_default="100")
    ] = None


def train(
    model: ModelOptions,
    data: DataOptions,
    method: MethodOptions,
    backend: BackendOptions,
    showing: ShowOptions,
    saving: SavingOptions,
    estimate: Annotated[
        bool, result_option("--estimate", help="Only print a step's cycles and memory. Needs no data.")
    ] = False,
    show_ops: ShowOps = False,
    advice: Advice = None,
) -> None:
    """Train an ONNX model on simulated tiles, and print the loss and a step's cycles and memory.

    Inputs that are given beside --data are the same in every step.
    """
    from ipusim.cli.training_loop import run_training

    run_training(
        model, data, method, backend, showing, saving, only_estimate=estimate, show_ops=show_ops, advice=advice
    )
