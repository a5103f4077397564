"""Lowers a model for one part of its batch, once the graph of the whole batch has shown that this is right."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from ipusim.batching.following import PER_PART, Fault, FaultError, Following, Setting
from ipusim.batching.inputs import RECURRENT, Batch
from ipusim.batching.numbers import PartNumbers
from ipusim.batching.own_rows import check_own_rows
from ipusim.deployment import Deployment
from ipusim.dtypes import Array, Shape
from ipusim.errors import Error, WindowError
from ipusim.frontend.onnx.model import Lowered, OnnxModel
from ipusim.ir.operators import OperatorGraph, Origin, all_ops
from ipusim.layout.cuts import Cut
from ipusim.layout.strides import axis_of
from ipusim.layout.views import Variable
from ipusim.ops.onnx.slicing import window_checks
from ipusim.options import Options
from ipusim.passes.composites import expand_composites
from ipusim.passes.dead_code import drop_dead_code
from ipusim.support.listing import listed
from ipusim.support.progress import Progress
from ipusim.tracing.tracer import Tracer

_SHOWN = 8


@dataclass(frozen=True)
class Job:
    """What a model is lowered for."""

    model: OnnxModel
    options: Options
    #: Those of the inputs as the host gives them.
    shapes: Mapping[str, Shape]
    feeds: Mapping[str, Array]
    progress: Progress
    outputs: Collection[str]
    differentiated: Collection[str] = ()
    has_own_loss: bool = False

    @property
    def parts(self) -> int:
        return Deployment.of(self.options).parts

    def lower(self, shapes: Mapping[str, Shape], part_shapes: Mapping[str, Shape] | None = None) -> Lowered:
        graph, builder = self.model.lower(
            self.options, shapes, self.feeds, self.progress, self.differentiated, part_shapes or {}
        )
        if graph.is_probe:
            return Lowered(graph, builder)
        outputs = {name: graph.names[name] for name in self.outputs}
        notes = self.model.stale_shapes({**shapes, **{name: view.shape for name, view in outputs.items()}})
        graph = replace(graph, outputs=outputs, notes=(*graph.notes, *notes))
        _check_windows_are_read(graph, self.options)
        return Lowered(graph, builder)


def _check_windows_are_read(graph: OperatorGraph, options: Options) -> None:
    """The check of a window's start is dropped with the window, but its shape may have been used all the same."""
    checks = [op for op in window_checks(graph.ops) if op.writes[0] not in graph.conditions]
    live = set(window_checks(drop_dead_code(graph, options).ops)) if checks else set()
    for op in (op for op in checks if op not in live):
        raise WindowError(
            f"{op.origin.type} node {op.origin.name}: its start is known only at run time and no output reads its "
            "elements, so nothing would check that ONNX gives it this shape"
        )


def lower_for_a_part(job: Job, batch: Batch) -> Lowered:
    """Where the model does not name its batch and the likeliest axis is none, the others are tried."""
    if job.parts == 1:
        return _with_cuts(job.lower(job.shapes), {}, {}, batch.samples(job.shapes))
    try:
        return _for_a_part(job, batch)
    except FaultError as error:
        mixer = error.args[0].origin.type
        for other in batch.others(mixer):
            # A recurrent node leaves little doubt about the batch, so then any other error is the telling one.
            with contextlib.suppress(FaultError if mixer in RECURRENT else Error):
                return _for_a_part(job, other)
        raise Error(f"{error}. {batch.explanation()}") from None


def fixed_batch(job: Job, batch: Batch) -> Batch:
    """Checks that a fixed first axis is the batch, and otherwise finds another. The inputs' shapes depend on it."""
    try:
        _for_a_part(job, batch)
    except FaultError as error:
        return next(batch.others(error.args[0].origin.type), batch)
    except Error:  # Compiling reports it, if the real inputs have it too.
        pass
    return batch


def _for_a_part(job: Job, batch: Batch) -> Lowered:
    if batch.is_fixed and job.shapes[batch.leader][0] == job.parts:
        return _of_one_sample(job, batch)
    return _followed(job, batch)[0]


def _followed(job: Job, batch: Batch) -> tuple[Lowered, list[str]]:
    """The model for a part, and the notes on what stays with each part."""
    axes, parts = batch.axes(job.shapes), job.parts
    samples = job.shapes[batch.leader][batch.axis]
    if samples < 2:
        batch.check_divides(samples, parts)
    # A model with a fixed batch is the model of one part, so that is what is followed.
    scale = parts if batch.is_fixed else 1
    shapes = {**job.shapes, **{name: _divided(job.shapes[name], axis, scale) for name, axis in axes.items()}}
    part = whole = job.lower(shapes)
    setting = Setting(job.options, samples // scale, job.model.origins, job.has_own_loss, batch.is_fixed)
    live = replace(drop_dead_code(expand_composites(whole.graph, job.options), job.options), names=whole.graph.names)
    strides = {name: math.prod(shapes[name][axis + 1 :]) for name, axis in axes.items()}
    following = _follow(live, setting, strides)
    batch.check_divides(samples, parts)
    if not batch.is_fixed:
        part_shapes = dict(_part_shapes(live, following, samples, parts))
        part = _lower_part(
            job, part_shapes | {name: _divided(shapes[name], axis, parts) for name, axis in axes.items()}
        )
        expanded = expand_composites(part.graph, job.options)
        _check_same_nodes(whole.graph, drop_dead_code(expanded, job.options))
        # A loop over the samples rightly takes more trips for more of them.
        counted = () if following.holdings.owners else live.ops
        numbers = PartNumbers(expanded, Tracer(job.options, expanded), counted, parts)
        following = Following(live, setting, _by_variable(live, strides), numbers)

    def cut(name: str, stride: int | None) -> Cut | None:
        return _cut(name, live.names[name].shape, part.graph.names[name].shape, stride, setting, parts)

    inputs = {name: cut(name, stride) or Cut(job.shapes[name]) for name, stride in strides.items()}
    outputs = {name: cut(name, following.holdings.stride(view)) for name, view in live.outputs.items()}
    for name, found in outputs.items():
        following.check_output(name, found and live.outputs[name].size // (found.rounds * setting.samples))
    notes = list(_notes(following))
    graph = check_own_rows(part.graph, job.options, following.flat_indices, samples // parts)
    part = part._replace(graph=replace(graph, notes=(*whole.graph.notes, *notes)))
    return _with_cuts(part, inputs, {name: found for name, found in outputs.items() if found}, samples), notes


def _check_same_nodes(whole: OperatorGraph, part: OperatorGraph) -> None:
    """A branch on the batch's size may give a part work that the whole batch does not have."""
    names = {op.origin.name for op in all_ops(whole.ops)}
    for op in (op for op in all_ops(part.ops) if op.origin.name not in names):
        raise FaultError(Fault(op.origin, "runs or not by the size of the batch"))


def _lower_part(job: Job, part_shapes: Mapping[str, Shape]) -> Lowered:
    try:
        return job.lower({name: part_shapes.get(name, shape) for name, shape in job.shapes.items()}, part_shapes)
    except Error as error:
        raise Error(f"the model works for the whole batch, but not for one of {job.parts:,} parts: {error}") from None


def _follow(graph: OperatorGraph, setting: Setting, strides: dict[str, int]) -> Following:
    """Adds to `strides` the further inputs that prove to have a value for each sample."""
    while True:
        following = Following(graph, setting, _by_variable(graph, strides))
        varying = {} if setting.is_part else following.sameness.varying_inputs
        if not varying:
            break
        strides |= {variable.name: stride for variable, stride in varying.items()}
    following.check()
    if deciding := strides.keys() & graph.deciding.keys():
        raise Error(f"a shape or a branch depends on the values in {min(deciding)}, so the batch must run whole")
    return following


def _by_variable(graph: OperatorGraph, strides: Mapping[str, int]) -> dict[Variable, int]:
    return {graph.inputs[name].variable: stride for name, stride in strides.items() if stride}


def _divided(shape: Shape, axis: int, parts: int) -> Shape:
    return (*shape[:axis], shape[axis] // parts, *shape[axis + 1 :])


def _part_shapes(graph: OperatorGraph, following: Following, samples: int, parts: int) -> Iterator[tuple[str, Shape]]:
    """Of the model's values that hold the batch along one axis."""
    for name, view in graph.names.items():
        if (stride := following.holdings.stride(view)) and (axis := axis_of(view.shape, stride, samples)) is not None:
            yield name, _divided(view.shape, axis, parts)


def _cut(name: str, shape: Shape, part_shape: Shape, stride: int | None, setting: Setting, parts: int) -> Cut | None:
    """For an input or an output. None if each part has all of it."""
    size, axis = math.prod(shape), axis_of(shape, stride, setting.samples) if stride else None
    rounds = size // (stride * setting.samples) if stride and size else 1
    if setting.is_part and axis is not None:
        return Cut((*shape[:axis], shape[axis] * parts, *shape[axis + 1 :]), rounds)
    if not stride and shape == part_shape:
        return None
    if size != parts * math.prod(part_shape):
        origin = setting.nodes.get(name) or Origin(name, "Input", 0)
        raise FaultError(Fault(origin, "gives a shape that is not in proportion to the batch"))
    # A value such as zeros for each sample follows only the batch's size.
    before = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(shape, part_shape, strict=False))
    return Cut(shape, rounds if stride or not size else math.prod(length for length, _ in before))


def _of_one_sample(job: Job, batch: Batch) -> Lowered:
    """A model for one sample does not show which axis of size 1 is its batch, unless it also works for more."""
    axes = batch.axes(job.shapes)
    graph, builder = job.lower({**job.shapes, **{name: (1, *job.shapes[name][1:]) for name in axes}})
    inputs, shapes = (
        {name: Cut(job.shapes[name]) for name in axes},
        {name: graph.names[name].shape for name in job.outputs},
    )
    outputs = {name: Cut((shape[0] * job.parts, *shape[1:])) for name, shape in shapes.items() if shape}
    notes = ["The model works for one sample only, so each part is a run of its own, joined along the first axis."]
    with contextlib.suppress(Error):
        (followed, _), remarks = _followed(job, batch.unfixed())
        has_same_inputs = inputs == {name: each.cut for name, each in followed.inputs.items() if each.cut}
        if has_same_inputs and all(_has_grown(shapes[name], cut.shape) for name, cut in followed.cuts.items()):
            outputs, notes = outputs | dict(followed.cuts), remarks
    if not job.has_own_loss and (scalars := [name for name, shape in shapes.items() if not shape]):
        raise Error(f"the output {scalars[0]} has no axis along which to join those of micro-batches or replicas")
    return _with_cuts(Lowered(replace(graph, notes=(*graph.notes, *notes)), builder), inputs, outputs, job.parts)


def _has_grown(one: Shape, whole: Shape) -> bool:
    """Along the first axis, or along one of size 1. A reshape to [1, -1] would put the other samples elsewhere."""
    pairs = enumerate(zip(one, whole, strict=False))
    return len(one) == len(whole) and all(own in (1, size) or axis == 0 for axis, (own, size) in pairs)


def _with_cuts(part: Lowered, inputs: Mapping[str, Cut], outputs: Mapping[str, Cut], samples: int) -> Lowered:
    marked = {name: each._replace(cut=inputs.get(name)) for name, each in part.graph.inputs.items()}
    return part._replace(graph=replace(part.graph, inputs=marked, cuts=outputs, samples=samples))


def _notes(following: Following) -> Iterator[str]:
    for kind in PER_PART:
        if names := [origin.name for origin in following.per_part if origin.type == kind]:
            shown = listed(names, _SHOWN)
            yield f"{kind} takes its statistics from each part of the batch alone, as on the chip: {shown}."
    if names := [origin.name for origin in following.per_part if origin.type not in PER_PART]:
        yield f"The model's loss is taken for each part of the batch, and their mean counts: {listed(names, _SHOWN)}."
    if names := [origin.name for origin in following.opaque]:
        shown = listed(names, _SHOWN)
        yield f"Operators with vertices or mappings of their own are trusted to keep samples apart: {shown}."
