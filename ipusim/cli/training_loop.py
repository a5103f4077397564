"""The work of `ipusim train`."""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ipusim.cli.advising import if_wanted, report_misfit
from ipusim.cli.batches import Batches
from ipusim.cli.opening import given_inputs, opening
from ipusim.cli.options import BackendOptions, ModelOptions
from ipusim.cli.resuming import Checkpoints
from ipusim.cli.show_options import ShowOptions
from ipusim.cli.showing import show
from ipusim.cli.sparing import files_read
from ipusim.cli.stopping import Stop
from ipusim.cli.streams import say
from ipusim.cli.train import DataOptions, MethodOptions, SavingOptions
from ipusim.dtypes import Array
from ipusim.errors import DoesNotFitError, Error
from ipusim.frontend.tensor_files import read_arrays
from ipusim.profiling.profile import Profile, Suggestion
from ipusim.search.flags import flags_of
from ipusim.support.files import check_apart, check_writable
from ipusim.support.progress import Progress
from ipusim.training.optimizers import Optimizer, optimizer_named
from ipusim.training.saving import check_destination, is_data_file
from ipusim.training.session import StepResult, TrainingSession

_LINES = 20
_MAX_STEPS_PER_LINE = 100


def run_training(
    model: ModelOptions,
    data: DataOptions,
    method: MethodOptions,
    backend: BackendOptions,
    showing: ShowOptions,
    saving: SavingOptions,
    *,
    only_estimate: bool,
    show_ops: bool,
    advice: bool | None,
) -> None:
    _check_options(model, data, showing, saving, only_estimate=only_estimate)
    save, checkpoint = saving.save, saving.checkpoint
    keywords, fixed = _keywords(method), given_inputs(model) or {}
    arrays = None if data.data is None else read_arrays(data.data)
    labels = None if method.loss == "output" else data.labels
    results: list[StepResult] = []
    ops, stop = [], Stop()
    try:
        with opening(model, backend) as (shared, progress):
            shared["progress"] = partial(_within_step, stop, results, progress)
            with TrainingSession(model.model, **keywords, **shared) as session:
                first, sample_dims, samples = fixed, set[str](), None
                if arrays is not None:
                    arrays = _used(arrays, session, fixed, labels)
                    parts = model.options["micro_batches"] * model.options["replicas"]
                    batches = Batches.of(arrays, session.inputs, shared["dims"], data.batch_size, parts)
                    first, _ = _split(fixed | next(batches.endless(None)), session, labels)
                    samples = batches.samples
                    leading = (spec.shape[0] for name, spec in session.inputs.items() if name in arrays and spec.shape)
                    sample_dims = {size for size in leading if isinstance(size, str) and size not in shared["dims"]}
                profile = session.estimate(first)
                ops = session.operator_graph(first) if show_ops else []
                is_refused = not profile.memory.fits and (only_estimate or not backend.allow_oom)
                if not only_estimate and not is_refused:
                    steps, checkpoints = data.steps or (data.epochs or 1) * batches.per_epoch, None
                    if checkpoint is not None:
                        checkpoints = Checkpoints(
                            checkpoint,
                            saving.checkpoint_every,
                            session,
                            batches,
                            fixed,
                            labels=labels,
                            is_shuffled=not data.no_shuffle,
                        )
                        results += checkpoints.resume(steps)
                    stream = batches.endless(None if data.no_shuffle else model.options["seed"], len(results))
                    feeds = (_split(fixed | batch, session, labels) for batch in stream)
                    with stop.on_signals(), _keeping(session, results, save, checkpoints, stop):
                        profile = _train(session, batches, feeds, steps, results, progress, checkpoints) or profile
    except DoesNotFitError:
        show(session.profile, showing, ops=ops)
        raise
    advise = if_wanted(
        lambda: _for_data(session.advice(first), sample_dims, samples), advice, model.options, fits=not is_refused
    )
    extras = {} if only_estimate or is_refused else {"training": _record(results)}
    profile = show(profile, showing, extras=extras, ops=ops, advise=advise)
    if is_refused:
        report_misfit(profile, profile.suggestions, is_estimate=only_estimate)


def _for_data(
    suggestions: Iterable[Suggestion], sample_dims: Collection[str], samples: int | None
) -> tuple[Suggestion, ...]:
    """For a data set: says `--batch-size` in place of `--dim`, and drops batches that are larger than the data set."""

    def reworded(each: Suggestion) -> Suggestion:
        dims = each.options.get("dims", {})
        if not dims or not dims.keys() <= {*sample_dims}:
            return each
        flags = each.flags.replace(flags_of({"dims": dims}), flags_of({"batch_size": max(dims.values())}))
        return dataclasses.replace(each, flags=flags)

    return tuple(reworded(each) for each in suggestions if samples is None or each.samples <= samples)


def _check_options(
    model: ModelOptions, data: DataOptions, showing: ShowOptions, saving: SavingOptions, *, only_estimate: bool
) -> None:
    """Refuses before any work what would only fail after it."""
    if data.epochs and data.steps:
        raise Error("give --epochs or --steps, not both")
    if data.data is None and not only_estimate:
        raise Error("give a data set with --data F.npz; for a step's cycles and memory alone, pass --estimate")
    if data.data is None and data.batch_size:
        raise Error("--batch-size cuts up a data set; without one, give the batch's dimension, as in --dim batch=32")
    save, checkpoint = saving.save, saving.checkpoint
    if saving.checkpoint_every and checkpoint is None:
        raise Error("--checkpoint-every needs a file; name one with --checkpoint")
    for flag, path, check in (("--save", save, check_destination), ("--checkpoint", checkpoint, check_writable)):
        if path is not None:
            if only_estimate:
                raise Error(f"--estimate trains nothing, so there is nothing for {flag}")
            check(path)
    written = {"--checkpoint": checkpoint, **showing.files()}
    unfinished = {"the partial model of --save": save and str(_partial_path(Path(save)))}
    read = files_read(model, {"--save": save, **unfinished, **written}) | {"--data": data.data}
    check_apart(written, read)
    check_apart({"--save": save, **written}, read | {"the model": None})  # --save may replace the model.
    # A checkpoint resumes only with its original model, so the partial model must not replace that.
    check_apart(unfinished | written, read if checkpoint else read | {"the model": None})
    for flag, path in written.items():
        if save and path and is_data_file(Path(path), Path(save)):
            raise Error(f"{path} is named like a data file of --save {save}; name another for {flag}")


def _keywords(options: MethodOptions) -> dict[str, Any]:
    try:
        loss_scale: float | str = float(options.loss_scale)
    except ValueError:
        loss_scale = options.loss_scale
    return {
        "optimizer": _optimizer(options),
        "loss": options.loss,
        "output": options.loss_of,
        "trainable": options.trainable or None,
        "frozen": options.frozen or (),
        "accumulate": options.accumulate,
        "loss_scale": loss_scale,
    }


def _optimizer(options: MethodOptions) -> Optimizer:
    kind, names = optimizer_named(options.optimizer), ("learning_rate", "momentum", "nesterov", "weight_decay")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    known = {field.name for field in dataclasses.fields(kind)}
    if others := [name for name in given if given[name] and name not in known]:
        raise Error(f"--{others[0]} is for --optimizer sgd{' or lars' * (others[0] == 'momentum')}")
    return kind(**{name: value for name, value in given.items() if name in known})


def _used(
    arrays: dict[str, Array], session: TrainingSession, fixed: dict[str, Array], labels: str | None
) -> dict[str, Array]:
    """A data set may hold more than training needs, such as its test samples."""
    required = [name for name, spec in session.inputs.items() if not spec.optional and name not in fixed]
    held = ", ".join(arrays) or "nothing"
    if missing := [name for name in required if name not in arrays]:
        raise Error(f"the data set has no array for the input {missing[0]}; it holds {held}")
    if labels is not None and labels not in arrays:
        raise Error(f"the data set has no array called {labels}; it holds {held}. Name the labels with --labels")
    if twice := [name for name in fixed if name in arrays]:
        raise Error(f"{twice[0]} is both in the data set and among the inputs that are the same in every step")
    return {name: array for name, array in arrays.items() if name in session.inputs or name == labels}


def _split(
    batch: dict[str, Array], session: TrainingSession, labels: str | None
) -> tuple[dict[str, Array], Array | None]:
    inputs = {name: array for name, array in batch.items() if name != labels or name in session.inputs}
    return inputs, None if labels is None else batch[labels]


def _train(
    session: TrainingSession,
    batches: Batches,
    feeds: Iterator[tuple[dict[str, Array], Array | None]],
    steps: int,
    results: list[StepResult],
    progress: Progress,
    checkpoints: Checkpoints | None,
) -> Profile | None:
    """Takes the steps that `results` lack. Returns the profile of a whole batch with its update, if there was one."""
    say(
        f"Training {len(session.trainable):,} weight tensor(s) on {batches.samples:,} samples, {batches.size:,} a step."
    )
    if left_out := batches.samples - batches.used:
        say(f"The model cannot take a last batch of that size, so each epoch leaves out {left_out:,} sample(s).")
    every, shown, profile = min(math.ceil(steps / _LINES), _MAX_STEPS_PER_LINE), len(results), None
    for done, (inputs, labels) in zip(range(len(results) + 1, steps + 1), feeds, strict=False):
        results.append(session.step(inputs, labels, flush=done == steps))
        is_whole = (done - 1) % batches.per_epoch < batches.used // batches.size
        if is_whole and results[-1].updated:
            profile = session.profile
        if checkpoints:
            checkpoints.after_step(results, steps)
        progress("Training", done, steps)
        if done in (1, steps) or done % every == 0:
            say(_line(results[shown:], done, steps, math.ceil(done / batches.per_epoch)))
            shown = done
    if not any(result.updated for result in results):
        say("No step updated the weights. Look for NaN in the data, or lower --loss-scale.")
    return profile


def _within_step(stop: Stop, results: list[StepResult], progress: Progress, task: str, done: int, total: int) -> None:
    """The session's progress function. A step that is stopped from here is always undone."""
    stop.check()
    if not results:  # From then on the bar counts the steps, not the supersteps of each.
        progress(task, done, total)


@contextlib.contextmanager
def _keeping(
    session: TrainingSession, results: list[StepResult], save: str | None, checkpoints: Checkpoints | None, stop: Stop
) -> Iterator[None]:
    """Saves what the block has trained, however it ends."""
    try:
        yield
    except (KeyboardInterrupt, Error) as error:
        if stop.is_forced:
            raise
        stop.has_stopped = True
        if checkpoints and results and isinstance(error, KeyboardInterrupt):
            checkpoints.on_stop(results)
        if save is not None and any(result.updated for result in results):
            _save_partial(session, _partial_path(Path(save)), len(results))
        raise
    stop.has_stopped = True
    if save is not None:
        session.save(save)
        say(f"Saved {save}.")


def _partial_path(path: Path) -> Path:
    """Another name, so that half-trained weights never replace a finished model."""
    return path.with_stem(f"{path.stem}.partial")


def _save_partial(session: TrainingSession, path: Path, steps: int) -> None:
    with contextlib.suppress(Error):  # What stopped the training is the error to show.
        session.save(path)
        say(f"Stopped after {steps:,} step(s). Saved {path}.")


def _line(results: list[StepResult], done: int, steps: int, epoch: int) -> str:
    loss = sum(result.loss for result in results) / len(results)
    line = f"Step {done:>{len(f'{steps:,}')},} of {steps:,}, epoch {epoch}: loss {loss:.4g}"
    if skipped := sum(result.skipped for result in results):
        line += f" ({skipped} skipped: gradients not finite at loss scale {results[-1].loss_scale:g})"
    return line


def _record(results: list[StepResult]) -> dict[str, Any]:
    return {
        "steps": len(results),
        "updates": sum(result.updated for result in results),
        "skipped": sum(result.skipped for result in results),
        "losses": [result.loss if math.isfinite(result.loss) else None for result in results],
    }
