"""Resize and Upsample, one axis at a time. What each output reads follows from shapes, so it is a small table."""

from dataclasses import dataclass

import numpy as np

from ipusim.dtypes import INT64, Array, DType, Ints
from ipusim.errors import Error
from ipusim.ir.tensor import Tensor, normal_axes
from ipusim.ops.onnx.sampling import blend_type, weighted_sum
from ipusim.ops.primitives.lookup import gather
from ipusim.ops.primitives.tables import table
from ipusim.ops.registry import Node, operator
from ipusim.support.host_memory import require_host_memory

_TRANSFORMS = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)

# For each entry of a table, while it is worked out: a few float64 arrays.
_TABLE_BYTES = 32


@dataclass(frozen=True)
class _Axis:
    number: int
    inputs: int
    outputs: int
    #: The scale is `grown / given`. A ratio of sizes stays a fraction, so that coordinates on a tie are exactly there.
    grown: float
    given: float = 1

    @property
    def scale(self) -> float:
        return self.grown / self.given


def _axes(node: Node, x: Tensor, scales: list[float], sizes: list[float]) -> list[_Axis]:
    numbers = normal_axes(node.get("axes") or range(x.ndim), x.ndim)
    inputs = [x.shape[number] for number in numbers]
    if scales and len(scales) == len(inputs) and [a * b for a, b in zip(scales, inputs, strict=True)] == sizes:
        node.note("both scales and sizes, which agree")
        scales = []
    if bool(scales and sizes) or len(scales or sizes) != len(numbers):
        raise Error(f"either scales or sizes must have {len(numbers)} numbers, but they are {scales} and {sizes}")
    if not sizes:
        if not all(0 < scale * max(size, 1) < 2**63 for scale, size in zip(scales, inputs, strict=True)):
            raise Error(f"scales must be finite and above 0, not {scales}")
        # In float32, as exporters reckon: 10 * 0.7 is then 7.
        return [
            _Axis(n, size, int(np.float32(size) * np.float32(s)), s)
            for n, size, s in zip(numbers, inputs, scales, strict=True)
        ]
    if any(wanted < 0 or (wanted and not size) for wanted, size in zip(sizes, inputs, strict=True)):
        raise Error(f"cannot resize axes of {inputs} to the sizes {sizes}")
    axes = [
        _Axis(n, size, int(wanted), wanted, size or 1) for n, size, wanted in zip(numbers, inputs, sizes, strict=True)
    ]
    policy = node.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    if policy == "stretch":
        return axes
    lead = (min if policy == "not_larger" else max)(axes, key=lambda axis: axis.scale)
    return [
        _Axis(a.number, a.inputs, int(a.inputs * lead.grown / lead.given + 0.5), lead.grown, lead.given) for a in axes
    ]


def _coordinates(axis: _Axis, transform: str, start: float, end: float) -> Array:
    """Where in the input each output lies."""
    require_host_memory(axis.outputs * _TABLE_BYTES, f"a table of {axis.outputs:,} coordinates")
    outputs, last = np.arange(axis.outputs, dtype=np.float64), axis.inputs - 1
    if transform == "tf_crop_and_resize" and axis.outputs == 1:
        return np.array([(start + end) * last / 2])
    if transform in ("align_corners", "tf_crop_and_resize"):
        return start * last + outputs * (end - start) * last / max(axis.outputs - 1, 1)
    if transform == "pytorch_half_pixel" and axis.outputs == 1:
        return outputs
    if transform == "asymmetric":
        return outputs * axis.given / axis.grown
    centres = (outputs + 0.5) * axis.given / axis.grown
    if transform == "half_pixel_symmetric":
        centres += (axis.inputs - axis.outputs * axis.given / axis.grown) / 2
    return centres if transform == "tf_half_pixel_for_nn" else centres - 0.5


def _nearest(node: Node, axis: _Axis, coordinates: Array) -> Array:
    if node.type == "Upsample" or node.opset < 11:
        rounding = "ceil" if axis.scale < 1 else "floor"
    else:
        rounding = node.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    # A float32 scale such as 1/3 is inexact. Rounding to its precision puts coordinates back on their ties.
    halves = np.rint(2 * coordinates) / 2
    coordinates = np.where(abs(coordinates - halves) <= (abs(halves) + 0.5) * 2**-24, halves, coordinates)
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(rounding, 0)
    pixels: Array = (np.floor if rounding in ("floor", "round_prefer_ceil") else np.ceil)(coordinates + shift)
    return pixels[None]


def _filter(node: Node, axis: _Axis, coordinates: Array, mode: str) -> tuple[Array, Array]:
    """The pixels that each output reads and their weights, both (tap, output)."""
    squeeze = min(axis.scale, 1) if node.get("antialias") else 1
    radius = int(np.ceil((1 if mode == "linear" else 2) / squeeze))
    require_host_memory(2 * radius * axis.outputs * _TABLE_BYTES, f"a filter of {2 * radius:,} taps")
    pixels = np.floor(coordinates) + np.arange(1 - radius, radius + 1)[:, None]
    d = abs(pixels - coordinates) * squeeze
    weights = np.maximum(1 - d, 0)
    if mode == "cubic":  # Keys, "Cubic convolution interpolation for digital image processing", equation 4
        a = node["cubic_coeff_a"]
        weights = np.where(d < 1, (d - 1) * (((a + 2) * d - 1) * d - 1), (d < 2) * a * (d - 1) * (d - 2) ** 2)
    if node.get("exclude_outside"):
        weights *= (pixels >= 0) & (pixels < axis.inputs)
    is_used = weights.any(axis=1)
    return pixels[is_used], weights[is_used] / weights.sum(axis=0)


def _take(x: Tensor, axis: int, pixels: Ints) -> Tensor:
    """A view, if the pixels are equal steps apart and each is repeated equally often."""
    repeats = int((pixels != pixels[0]).argmax()) or len(pixels)
    distinct = pixels[::repeats]
    step = int(distinct[1] - distinct[0]) if len(distinct) > 1 else 1
    if not np.array_equal(pixels, pixels[0] + np.arange(len(pixels)) // repeats * step):
        return gather(x, table(x.graph, pixels.shape, INT64, lambda: pixels), axis)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    rows = x.slice(axis, int(pixels[0]), step=step).slice(axis, stop=len(distinct)).unsqueeze(axis + 1)
    rows = rows.broadcast_to((*before, len(distinct), repeats, *after))
    return rows.reshape(*before, len(distinct) * repeats, *after).slice(axis, stop=len(pixels))


def _blend(x: Tensor, axis: int, pixels: Ints, weights: Array, dtype: DType) -> Tensor:
    values = gather(x, table(x.graph, pixels.shape, INT64, lambda: pixels), axis).move_axis(axis, 0)
    factors = table(x.graph, weights.shape, blend_type(x.dtype), lambda: weights)
    return weighted_sum(values, factors.unsqueeze([n for n in range(1, values.ndim) if n != axis + 1]), dtype)


def _resize(node: Node, x: Tensor, axes: list[_Axis], transform: str, roi: list[float]) -> Tensor:
    has_cubic = node.type == "Resize" and node.opset >= 11
    mode = node.choice("mode", "nearest", "linear", *["cubic"] * has_cubic, synonyms={"bilinear": "linear"})
    sizes, dtype = dict(enumerate(x.shape)) | {axis.number: axis.outputs for axis in axes}, x.dtype
    outside = node.get("extrapolation_value", 0)
    extrapolated = x.graph.full(sizes.values(), outside, dtype)
    if not extrapolated.size:
        return extrapolated
    padding, passes = [(0, 0)] * x.ndim, []
    for axis, start, end in zip(axes, roi[: len(axes)], roi[len(axes) :], strict=True):
        coordinates = _coordinates(axis, transform, start, end)
        if transform == "tf_crop_and_resize":
            inside = np.flatnonzero((coordinates >= 0) & (coordinates <= axis.inputs - 1))
            if not len(inside):
                return extrapolated
            coordinates, padding[axis.number] = (
                coordinates[inside],
                (int(inside[0]), axis.outputs - 1 - int(inside[-1])),
            )
        pixels, weights = (
            (_nearest(node, axis, coordinates), None) if mode == "nearest" else _filter(node, axis, coordinates, mode)
        )
        passes.append((axis, np.clip(pixels, 0, axis.inputs - 1).astype(INT64), weights if len(pixels) > 1 else None))
    blends = sum(weights is not None for _, _, weights in passes)
    # Shrinking first leaves less to do, and so does taking the last axes, with their short rows, before growing.
    for axis, pixels, weights in sorted(passes, key=lambda each: (each[0].outputs > each[0].inputs, -each[0].number)):
        if weights is None:
            x = _take(x, axis.number, pixels[0])
        else:
            blends -= 1
            x = _blend(x, axis.number, pixels, weights, blend_type(dtype) if blends else dtype)
    return x.pad(padding, outside)


def _numbers(node: Node, tensor: Tensor | None) -> list[float]:
    return node.value(tensor).reshape(-1).tolist() if tensor and tensor.size else []


@operator("Resize", "Upsample")
def _resize_node(
    node: Node, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    if node.type == "Upsample" or node.opset < 11:
        # The second input is then the scales.
        axes, transform = _axes(node, x, node.get("scales") or _numbers(node, roi), []), "asymmetric"
    else:
        axes = _axes(node, x, _numbers(node, scales), _numbers(node, sizes))
        transform = node.choice("coordinate_transformation_mode", *_TRANSFORMS)
    region = _numbers(node, roi) if transform == "tf_crop_and_resize" else []
    if region and (len(region) != 2 * len(axes) or not np.isfinite(region).all()):
        raise Error(f"roi must be {2 * len(axes)} finite numbers, not {region}")
    return _resize(node, x, axes, transform, region or [0.0] * len(axes) + [1.0] * len(axes))
