"""Where the batch lies in a tensor, and how views move it. The same goes for the shares of several chips.

A tensor holds the batch with a *stride* if its element number `n` belongs to sample `n // stride % samples`. A reshape
does not change that, so it holds also where the batch is merged with other axes.
"""

import math
from collections.abc import Iterable
from dataclasses import replace

from ipusim.dtypes import Shape
from ipusim.layout.steps import Broadcast, Embed, Reverse, Slice, Step, Take, Transpose

#: What a stride becomes in the source of a broadcast that repeats it for each sample.
REPEATED = 0


def axis_of(shape: Shape, stride: int, samples: int) -> int | None:
    """The axis that holds the whole batch, if one does."""
    spans = ((axis, math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    return next((axis for axis, inner in spans if _is_within(stride, samples, shape[axis], inner)), None)


def moved(stride: int, old: Shape, old_axis: int, new: Shape, new_axis: int) -> int:
    """The stride in another shape, one of whose axes is the same as the one that holds the batch."""
    return stride // math.prod(old[old_axis + 1 :]) * math.prod(new[new_axis + 1 :])


def forwards(steps: Iterable[Step], stride: int, samples: int) -> int | None:
    """The stride after a view's steps. None if they choose among the samples, or tear them apart."""
    found: int | None = stride
    for step in steps:
        found = found and _through(step, found, samples, is_forwards=True)
    return found


def backwards(steps: tuple[Step, ...], stride: int, samples: int) -> int | None:
    """The stride that a view's source must have for the view to have this one."""
    found: int | None = stride
    for step in reversed(steps):
        found = found and _through(step, found, samples, is_forwards=False)
    return found


def part_shape(shape: Shape, stride: int, samples: int) -> Shape:
    """That of one sample's elements."""
    if (axis := axis_of(shape, stride, samples)) is None:
        return (math.prod(shape) // samples,)
    return (*shape[:axis], shape[axis] // samples, *shape[axis + 1 :])


def part_steps(steps: tuple[Step, ...], stride: int, samples: int) -> tuple[tuple[Step, ...], int]:
    """For a view that has a stride `backwards`: the steps on one sample's elements alone, and the source's stride."""
    found: list[Step | None] = []
    for step in reversed(steps):
        found.append(_for_one(step, stride, samples) if stride else step)
        stride = stride and (_through(step, stride, samples, is_forwards=False) or REPEATED)
    return tuple(step for step in reversed(found) if step), stride


def _for_one(step: Step, stride: int, samples: int) -> Step | None:
    """`stride` is that of the step's result."""
    match step:
        case Transpose():
            back = step.inverse()
            smaller = Transpose.of(part_shape(back.shape, stride, samples), back.order)
            return smaller and smaller.inverse()
        case Embed(where):
            return Embed(_slice_for_one(where, where.size, stride, samples))
        case Slice():
            return _slice_for_one(step, step.count, stride, samples)
        case Broadcast(count, inner) if _is_within(stride, samples, count, inner):
            return Broadcast(count // samples, inner) if count > samples else None
    return replace(step, inner=step.inner // samples) if step.inner % (stride * samples) == 0 else step


def _slice_for_one(step: Slice, length: int, stride: int, samples: int) -> Slice:
    if not _is_within(stride, samples, length, step.inner):
        return replace(step, inner=step.inner // samples) if step.inner % (stride * samples) == 0 else step
    start, count = step.start // samples if step.step == 1 else step.start, step.count // samples
    return Slice(step.size // samples, step.inner, start, count, step.step if count > 1 else 1)


def one_sample(steps: tuple[Step, ...], stride: int, samples: int) -> tuple[int, tuple[Step, ...]] | None:
    """If a view's steps pick out one sample, as a loop over the batch does: that sample, and the steps that follow."""
    for number, step in enumerate(steps):
        if after := _through(step, stride, samples, is_forwards=True):
            stride = after
        elif isinstance(step, Slice) and _is_within(stride, samples, step.size, step.inner):
            run = stride // step.inner
            is_one = step.step % (run * samples) == 0 or step.start % run + (step.count - 1) * step.step < run
            return (step.start // run % samples, steps[number + 1 :]) if is_one else None
        else:
            break
    return None


def rejoined(steps: tuple[Step, ...], sample: int, samples: int) -> set[int | None]:
    """The strides that a view may have, if these steps put a value of one sample in its place among the others."""
    return {
        forwards(steps[number + 1 :], step.where.count * step.where.inner, samples)
        for number, step in enumerate(steps)
        if isinstance(step, Embed)
        and step.where.size % (period := step.where.count * samples) == 0
        and step.where.start % period == sample * step.where.count
    }


def _is_within(stride: int, samples: int, size: int, inner: int) -> bool:
    return inner > 0 and stride % inner == 0 and size * inner % (stride * samples) == 0


def _beside(stride: int, samples: int, inner: int, old_size: int, new_size: int) -> int | None:
    """The stride after an axis has changed its size, if the batch lies before or behind that axis."""
    if inner % (stride * samples) == 0:
        return stride
    return stride // old_size * new_size if stride % (old_size * inner) == 0 else None


def _through(step: Step, stride: int, samples: int, *, is_forwards: bool) -> int | None:
    match step:
        case Transpose():
            move = step if is_forwards else step.inverse()
            axis, shape = axis_of(move.shape, stride, samples), tuple(move.shape[each] for each in move.order)
            return None if axis is None else moved(stride, move.shape, axis, shape, move.order.index(axis))
        case Reverse(size, inner):
            return _beside(stride, samples, inner, size, size)
        case Take(size, inner):
            return _beside(stride, samples, inner, *((size, step.count) if is_forwards else (step.count, size)))
        case Broadcast(count, inner) if is_forwards:
            return _beside(stride, samples, inner, 1, count)
        case Broadcast(count, inner):
            return REPEATED if _is_within(stride, samples, count, inner) else _beside(stride, samples, inner, count, 1)
        case Slice():
            return _sliced(step, stride, samples, shrinks=is_forwards)
        case Embed(where):
            return _sliced(where, stride, samples, shrinks=not is_forwards)


def _sliced(step: Slice, stride: int, samples: int, *, shrinks: bool) -> int | None:
    """From the whole axis to its slice, or the other way."""
    old_size, new_size = (step.size, step.count) if shrinks else (step.count, step.size)
    if not _is_within(stride, samples, old_size, step.inner):
        return _beside(stride, samples, step.inner, old_size, new_size)
    positions = stride // step.inner
    if step.step == 1:
        # Whole rounds of the batch, such as one time step of [time * batch, features].
        return None if any(each % (positions * samples) for each in (step.size, step.start, step.count)) else stride
    # The same positions of each sample, such as one time step of [batch * time, features].
    if step.count * step.step != step.size:
        return None
    return stride * step.step if not shrinks else None if positions % step.step else stride // step.step
