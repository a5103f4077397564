"""The training session."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Unpack

import numpy as np
import onnx
from numpy.typing import ArrayLike

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.frontend.inputs import checked_feeds
from ipusim.frontend.onnx.tensors import read_tensor
from ipusim.layout.views import Variable
from ipusim.ops.registry import onnx_type
from ipusim.options import Options, given_options
from ipusim.runtime.home import Home
from ipusim.sessions.compiler import Compiled
from ipusim.sessions.runner import Runner
from ipusim.sessions.session import BaseSession
from ipusim.sessions.sources import OnnxSource, open_source
from ipusim.sessions.turns import in_turn
from ipusim.support.arguments import check_types
from ipusim.support.files import check_apart, check_writable
from ipusim.support.progress import Progress, silent
from ipusim.support.torch_values import untensored
from ipusim.training.accumulation import FLUSH
from ipusim.training.checkpoint import model_digest, open_checkpoint, write_checkpoint
from ipusim.training.losses import LABELS
from ipusim.training.optimizers import Optimizer, check_number
from ipusim.training.program import RATE, Method, TrainingSource
from ipusim.training.saving import save_model
from ipusim.training.state import master_name


@dataclass(frozen=True)
class StepResult:
    """A step that neither updated nor was skipped has only accumulated its gradients."""

    #: The batch's mean loss before the update, unscaled.
    loss: float
    updated: bool
    #: An update was due, but the gradients were not finite.
    skipped: bool
    #: The scale that this step used.
    loss_scale: float


class TrainingSession(BaseSession):
    """Trains an ONNX model on simulated tiles, where the weights and the optimiser's state stay.

    `loss` is "cross_entropy", "binary_cross_entropy", "mse", "l1" or "output", and is taken of the model's first output
    unless `output` names another. `trainable` replaces the default choice of weights, and `frozen` takes some out of
    it; both take names or shell patterns. An update follows every `accumulate` batches. The rest is as for `Session`.

    `estimate` is of a step that updates the weights. `close` keeps the state, so a later step goes on.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | onnx.ModelProto,
        optimizer: Optimizer,
        *,
        loss: str = "cross_entropy",
        output: str | None = None,
        trainable: Iterable[str] | None = None,
        frozen: Iterable[str] = (),
        accumulate: int = 1,
        loss_scale: float | Literal["dynamic"] = 1.0,
        dims: Mapping[str, int] | None = None,
        backend: str = "local",
        actors: int | None = None,
        address: str | None = None,
        threads: int | None = None,
        allow_oom: bool = False,
        progress: Progress = silent,
        **options: Unpack[Options],
    ) -> None:
        check_types(loss=loss, output=output, trainable=trainable, frozen=frozen, loss_scale=loss_scale)
        check_types(dims=dims, allow_oom=allow_oom, progress=progress)
        home, source = Home(backend, actors, address, threads), open_source(model, given_options(options))
        if not isinstance(source, OnnxSource):
            raise Error("only an ONNX model can be trained; a tile graph makes its own updates, with ops.gradients")
        self._model = source.model.model
        self._method = Method.of(source.model, optimizer, loss, output, trainable, frozen, accumulate, loss_scale)
        training = TrainingSource(source, self._method)
        self._changing = training.changing
        super().__init__(training, Runner(training, home, dims, progress, allow_oom=allow_oom, keeps_state=True))

    @property
    def trainable(self) -> tuple[str, ...]:
        """The names of the weights that train."""
        return self._method.trainable

    @in_turn
    def step(
        self,
        inputs: Mapping[str, ArrayLike],
        labels: ArrayLike | None = None,
        *,
        learning_rate: float | None = None,
        flush: bool = False,
    ) -> StepResult:
        """Trains on one batch, wholly or not at all.

        `learning_rate` replaces the optimiser's for this step. `flush` ends an accumulation early.
        """
        rate = self._method.optimizer.learning_rate if learning_rate is None else learning_rate
        check_number("the learning rate", rate, below=float(np.finfo(np.float32).max))
        feeds = checked_feeds(self.inputs, inputs, complete=True)
        settings = {RATE: np.array(rate, np.float32), FLUSH: np.array(bool(flush))}
        return self._sizer.run(feeds, lambda compiled: self._step(compiled, feeds | settings, labels))

    def _step(self, compiled: Compiled, feeds: dict[str, Array], labels: ArrayLike | None) -> StepResult:
        if (wanted := compiled.graph.inputs.get(LABELS)) is not None:
            feeds[LABELS] = _checked_labels(
                labels, replace(wanted.variable, shape=compiled.graph.whole_shape(LABELS)), self._method.loss
            )
        elif labels is not None:
            raise Error("the model's output is the loss, so it takes no labels beside its inputs")
        results = self._carrier.run(compiled, feeds)
        updated = bool(results["updated"])
        skipped = bool(results["is_due"]) and not updated
        return StepResult(float(results["loss"]), updated, skipped, float(results["loss_scale"]))

    @in_turn
    def weights(self) -> dict[str, Array]:
        """Copies of the trainable weights and the running statistics as they are now, in the model's own types."""
        found = dict(self._weights())
        return {
            tensor.name: found[tensor.name] for tensor in self._model.proto.graph.initializer if tensor.name in found
        }

    @in_turn
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model with its present weights as ONNX, whole or not at all."""
        save_model(self._model, self._weights(), path)

    @in_turn
    def save_checkpoint(self, path: str | os.PathLike[str], position: Any = None) -> None:
        """Writes all that later steps depend on, whole or not at all.

        `position` is for the caller's place in its data: anything that JSON can hold.
        """
        check_writable(path)
        own = str(self._model.files.owner) if self._model.files else None
        check_apart({"the checkpoint": os.fspath(path)}, {"the model": own, **self._model.data_roles})
        write_checkpoint(path, self._settings, position, self._runner.state())

    @in_turn
    def load_checkpoint(self, path: str | os.PathLike[str]) -> Any:
        """Goes back, or on, to a checkpoint of the same model and method, and returns its position."""
        with open_checkpoint(path, self._settings) as (position, state):
            self._runner.restore(state)
        return position

    def _weights(self) -> Iterator[tuple[str, Array]]:
        """One after another, so that they need not all be in memory."""
        changing = set(self._changing)
        left = {tensor.name: tensor for tensor in self._model.proto.graph.initializer if tensor.name in changing}
        for key in (master_name, str):
            names = {key(name): name for name in left}
            for found, value in self._runner.state(names):
                yield names[found], value.astype(onnx_type(left.pop(names[found]).data_type), copy=False)
        for name, tensor in left.items():
            yield name, read_tensor(tensor, self._model.files).copy()

    @cached_property
    def _settings(self) -> dict[str, Any]:
        """What a checkpoint must share with the session. Where the tiles are, and how many, may differ."""
        method, options = self._method, self._source.options
        return {
            "model": model_digest(self._model),
            "optimiser": type(method.optimizer).__name__,
            **{
                name.replace("_", " "): np.asarray(value, float).tolist()
                for name, value in asdict(method.optimizer).items()
            },
            "loss": method.loss,
            "output": method.output,
            "choice of weights": method.trainable,
            "accumulation": int(method.accumulate),
            "loss scale": method.loss_scale if method.loss_scale == "dynamic" else float(method.loss_scale),
            "precision": options["precision"],
            "optimiser precision": options["optimizer_precision"],
            "clipping norm": options["clip_norm"] and float(options["clip_norm"]),
            "seed": int(options["seed"]),
            "count of replicas": int(options["replicas"]),
            "count of micro-batches": int(options["micro_batches"]),
        }


def _checked_labels(labels: ArrayLike | None, wanted: Variable, loss: str) -> Array:
    """Axes of size 1 may be added or left out, but nothing is broadcast."""
    takes = f"the loss {loss} takes {'numbers' if is_float(wanted.dtype) else 'integers'} of shape {list(wanted.shape)}"
    if labels is None:
        raise Error(f"no labels were given, but {takes}")
    try:
        array = np.asarray(untensored(labels))
    except ValueError as error:
        raise Error(f"the labels are not an array: {error}") from None
    is_usable = array.dtype.kind in "biu" or (is_float(wanted.dtype) and is_float(array.dtype))
    if not is_usable or array.squeeze().shape != tuple(size for size in wanted.shape if size != 1):
        raise Error(f"the labels are {array.dtype}{list(array.shape)}, but {takes}")
    if loss == "binary_cross_entropy" and (outside := ~((array >= 0) & (array <= 1))).any():
        raise Error(f"a label is {array[outside][0]}, but the loss {loss} takes labels from 0 to 1")
    return array.astype(wanted.dtype).reshape(wanted.shape)
