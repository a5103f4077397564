"""Recipes for the layers of networks: products, windows, normalisation, sampling, attention and recurrence."""

import math

import numpy as np
from fuzz.arithmetic import small
from fuzz.builder import finite
from fuzz.recipes import recipe, require

from ipusim.dtypes import is_float


def _moderate(*arrays):
    return finite(*arrays) and small(*arrays)


def _scaled(g, x):
    """A quantised operand with its scale and zero point."""
    return x, g.tensor(np.float32(g.choose(0.25, 0.5, 1))), g.data((), x.dtype)


@recipe("MatMul", 7)
@recipe("MatMulInteger QLinearMatMul", 2)
def _matmul(g, op, x):
    require(x.ndim)
    batch = [g.choose(1, n) if n != 1 else g.between(1, 3) for n in x.shape[:-2]][g.between(0, 2) :]
    first = x.ndim < 2 or g.chance(0.8)
    shape = [*batch, x.shape[-1], g.size()] if first else [*batch, g.size(), x.shape[-2]]
    w = g.partner([x.shape[-1 if first else -2]] if g.chance(0.1) else shape, x.dtype, stretch=False)
    a, b = (x, w) if first else (w, x)
    if op == "QLinearMatMul":
        g.add(op, *_scaled(g, a), *_scaled(g, b), *_scaled(g, x)[1:])
    else:
        zeros = [g.maybe(g.data((), x.dtype)) for _ in range(2 * (op == "MatMulInteger"))]
        g.add(op, a, b, *zeros, defined=_moderate)


@recipe("Gemm", 4)
def _gemm(g, op, x):
    x, flips, columns = g.ranked(x, 2), (g.between(0, 1), g.between(0, 1)), g.size()
    rows, inner = x.shape[:: 1 - 2 * flips[0]]
    w = g.partner((inner, columns)[:: 1 - 2 * flips[1]], x.dtype, stretch=False)
    alpha, beta = (g.maybe(g.choose(0.5, 2.0, -1.0), 0.4 * is_float(x.dtype)) for _ in range(2))
    bias = g.maybe(g.partner((rows, columns), x.dtype), 0.8)
    g.add(op, x, w, bias, transA=flips[0], transB=flips[1], alpha=alpha, beta=beta, defined=_moderate)


@recipe("Einsum", 3)
def _einsum(g, op, x):
    require(0 < x.ndim <= 5)
    sizes = dict(zip("abcde", x.shape, strict=False))
    terms, operands = ["".join(sizes)], [x]
    sizes |= {"y": g.between(1, 5), "z": g.between(1, 3)}
    for _ in range(g.choose(0, 1, 1, 2)):
        terms.append("".join(g.random.choices(list(sizes), k=g.between(1, 3))))
        operands.append(g.data([sizes[letter] for letter in terms[-1]], x.dtype))
    letters = sorted(set("".join(terms)))
    result = "->" + "".join(g.random.sample(letters, g.between(0, len(letters)))) if g.chance(0.8) else ""
    g.add(op, *operands, equation=",".join(terms) + result, defined=_moderate)


@recipe("GroupedMatMul")
def _grouped(g, op, x):
    x, groups, columns = g.ranked(x, 2), g.between(1, 4), g.between(1, 6)
    chosen = g.indices((x.shape[0], g.between(1, 2)), groups, negative=False, dtype="i8")
    g.add(op, x, g.data((groups, x.shape[1], columns), x.dtype), chosen, g.maybe(g.data((groups, columns), x.dtype)))


@recipe("Det")
def _det(g, op, x):
    side = g.choose(1, 2, 3, 4)
    require(x.size and x.size % side**2 == 0)
    g.add(op, g.add("Reshape", x, shape=[*g.factors(x.size // side**2, g.between(1, 2)), side, side]))


def _window(g, x, *, dilates=True):
    """Attributes of a window that fits the field, and that never lies in the padding alone."""
    require(x.size)
    field = x.shape[2:]
    dilations = [g.choose(1, 1, 1, 2) if dilates else 1 for _ in field]
    kernel = [g.between(1, min(4, (n - 1) // d + 1)) for n, d in zip(field, dilations, strict=True)]
    window = {"kernel_shape": kernel, "strides": [g.choose(1, 1, 2, 3) for _ in field], "dilations": dilations}
    if g.chance(0.2) and max(dilations) == 1 and all(map(int.__le__, window["strides"], kernel)):
        return window | {"auto_pad": g.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    return window | {"pads": [g.between(0, k - 1) for k in kernel * 2]}


def _divisor(g, size):
    return g.choose(1, g.choose(*(n for n in range(1, size + 1) if size % n == 0)))


@recipe("Conv", 8)
@recipe("ConvTranspose ConvInteger QLinearConv", 3)
def _conv(g, op, x):
    x = g.ranked(x, 3, 4, 4, 5)
    window, groups, outputs = _window(g, x), _divisor(g, x.shape[1]), g.choose(1, 2, 3, 5, 8)
    channels = (x.shape[1], outputs) if op == "ConvTranspose" else (outputs * groups, x.shape[1] // groups)
    w = g.data((*channels, *window["kernel_shape"]), x.dtype, 0.25)
    if op == "QLinearConv":
        inputs = (*_scaled(g, x), *_scaled(g, w), *_scaled(g, x)[1:], g.maybe(g.data(channels[:1], "i4")))
    elif op == "ConvInteger":
        inputs = x, w, g.maybe(g.data((), x.dtype)), g.maybe(g.data((), x.dtype))
    else:
        inputs = x, w, g.maybe(g.data((outputs * groups,), x.dtype, 0.25))
    if "pads" in window and g.chance(0.2):  # A convolution's window may lie in the padding alone.
        window["pads"] = [g.between(0, 4) for _ in window["pads"]]
    extra = g.maybe([g.between(0, stride - 1) for stride in window["strides"]], 0.4 * ("pads" in window))
    y = g.add(op, *inputs, group=groups, output_padding=extra, **window)
    require(y.size)
    if op == "Conv" and g.chance(0.4):
        _batch_norm(g, "BatchNormalization", y)


@recipe("DeformConv")
def _deform(g, op, x):
    x = g.ranked(x, 4)
    require(0 < x.size < 60)
    kernel = [g.between(1, min(2, n)) for n in x.shape[2:]]
    field = [n - k + 1 for n, k in zip(x.shape[2:], kernel, strict=True)]
    offset, mask = (g.data((x.shape[0], each * math.prod(kernel), *field), x.dtype) for each in (2, 1))
    g.add(op, x, g.data((2, x.shape[1], *kernel), x.dtype), offset, g.maybe(g.data((2,), x.dtype)), g.maybe(mask))


@recipe("CausalConvWithState")
def _causal_conv(g, op, x):
    x, taps = g.ranked(x, 3), g.between(1, 4)
    require(x.size)
    bias, past = g.data(x.shape[1:2], x.dtype), g.data((*x.shape[:2], taps - 1), x.dtype)
    w = g.data((x.shape[1], 1, taps), x.dtype)
    g.add(op, x, w, g.maybe(bias), g.maybe(past), outputs=2, activation=g.maybe("silu"))


@recipe("MaxPool MaxPool AveragePool AveragePool LpPool", 2)
def _pool(g, op, x):
    x = g.ranked(x, 3, 4, 4, 5)
    require(x.size < 600)  # onnx.reference loops in Python
    window = _window(g, x, dilates=g.opset >= {"MaxPool": 10, "AveragePool": 19, "LpPool": 18}[op])
    ceil_mode = g.flag() if "pads" in window and g.opset >= 22 else None
    outputs = g.between(1, 2) if op == "MaxPool" else 1
    named = {"ceil_mode": ceil_mode, "count_include_pad": g.flag(), "p": g.between(1, 3)}
    g.add(op, x, outputs=outputs, storage_order=g.maybe(1, 0.2), **named, **window)


@recipe("MaxUnpool")
def _unpool(g, op, x):
    x = g.ranked(x, 3, 4)
    require(0 < x.size < 300)
    kernel = [g.between(1, 2) for _ in x.shape[2:]]
    places = g.numpy().choice(x.size * math.prod(kernel), x.shape, replace=False)
    g.add(op, x, g.tensor(places, 0.6), kernel_shape=kernel, strides=kernel)


@recipe("Col2Im")
def _col2im(g, op, x):
    x = g.ranked(x, 3)
    require(0 < x.size < 400)
    block, counts = g.factors(_divisor(g, x.shape[1]), 2), g.factors(x.shape[2], 2)
    strides, dilations, pads = ([g.between(low, low + 1) for _ in range(2)] for low in (1, 1, 0))
    image = (np.subtract(counts, 1) * strides + np.subtract(block, 1) * dilations + 1 - pads).tolist()
    require(min(image) > 0)
    g.add(op, x, image_shape=image, block_shape=block, strides=strides, dilations=dilations, pads=[*pads, 0, 0])


@recipe("GlobalAveragePool GlobalMaxPool GlobalLpPool LRN MeanVarianceNormalization")
def _over_the_field(g, op, x):
    x = g.ranked(x, 4) if op == "LRN" else g.ranked(x, 3, 4, 5)
    require(x.size)
    g.add(
        op,
        x,
        p=g.between(1, 3),
        size=g.choose(1, 3, 5),
        alpha=g.maybe(0.5),
        axes=sorted(a % x.ndim for a in g.axes(x.ndim)),
    )


@recipe("BatchNormalization", 2)
def _batch_norm(g, op, x):
    x = g.ranked(x, 2, 3, 4, 5)
    require(x.size)
    fed, trains = g.choose(0, 0, 0.5), g.opset >= 14 and g.chance(0.2)
    parameters = [g.data(x.shape[1:2], x.dtype, fed, positive=place == 3) for place in range(4)]
    g.add(op, x, *parameters, outputs=3 if trains else 1, training_mode=int(trains), epsilon=g.maybe(0.125))


@recipe("InstanceNormalization GroupNormalization")
def _channel_norm(g, op, x):
    x = g.ranked(x, 3, 4, 5)
    require(x.size)
    parameters = [g.data(x.shape[1:2], x.dtype) for _ in range(2)]
    g.add(op, x, *parameters, num_groups=_divisor(g, x.shape[1]), epsilon=g.maybe(0.125))


@recipe("LayerNormalization LayerNormalization RMSNormalization")
def _layer_norm(g, op, x):
    axis, is_layer = g.axis(x.ndim), op == "LayerNormalization"
    require(x.size)
    parameters = [g.data(x.shape[axis:], x.dtype) for _ in range(g.between(1, 1 + is_layer))]
    g.add(op, x, *parameters, outputs=g.choose(1, 3) if is_layer else 1, axis=axis, epsilon=g.maybe(0.125))


@recipe("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(g, op, x):
    x = g.ranked(x, 2, 3, 4)
    require(x.size)
    labels = g.indices((x.shape[0], *x.shape[2:]), x.shape[1], negative=False)
    weights, ignored = g.maybe(g.data(x.shape[1:2], x.dtype, positive=True)), g.maybe(1)
    require((labels.array != ignored).any())
    g.add(op, x, labels, weights, ignore_index=ignored, reduction=g.choose("none", "sum", "mean"))


@recipe("Resize Resize Resize Resize Upsample")
def _resize(g, op, x):
    x = g.ranked(x, 2, 4)
    require(0 < x.size < 100 and is_float(x.dtype))
    kept, named = x.shape[:-2], {"mode": g.choose("nearest", "linear", "cubic" if g.opset >= 11 else "linear")}
    if g.opset < 13 or g.chance():
        factors = (1, 2, 3) if g.opset < 11 else (0.5, 1, 1.5, 2)
        named["scales"] = np.float32([1] * len(kept) + [g.choose(*factors[n < 2 :]) for n in x.shape[-2:]])
        named["roi"] = np.float32([]) if g.opset < 13 else None
    else:
        named["sizes"] = [*kept, *(g.between(1, 2 * n) for n in x.shape[-2:])]
    transform = g.choose("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize")
    if transform == "tf_crop_and_resize":
        ends = [*[0] * len(kept), g.choose(0, 0.3), g.choose(-0.3, 0.1), *[1] * len(kept), g.choose(0.7, 1.3), 0.9]
        require("sizes" in named)
        named |= {"roi": np.float32(ends), "extrapolation_value": g.maybe(7.0)}
    elif g.opset >= 19 and g.chance(0.2):
        transform = "half_pixel_symmetric"
    elif g.opset >= 18 and "sizes" in named and g.chance():
        policy = g.choose("stretch", "not_larger", "not_smaller")
        named |= {"axes": [x.ndim - 2, x.ndim - 1], "sizes": named["sizes"][-2:], "keep_aspect_ratio_policy": policy}
    rounding = g.choose(None, "round_prefer_ceil", "floor", "ceil")
    smooths = g.flag() if named["mode"] != "nearest" else None
    named |= {"coordinate_transformation_mode": transform, "nearest_mode": rounding, "antialias": smooths}
    g.add(op, x, exclude_outside=g.flag() if named["mode"] == "cubic" else None, **named)


@recipe("GridSample", 2)
def _grid_sample(g, op, x):
    x = g.ranked(x, 4)
    require(0 < x.size < 150)
    if g.opset >= 20 and g.chance(0.3):
        theta = g.data((x.shape[0], 2, 3), x.dtype)
        grid = g.add("AffineGrid", theta, size=[*x.shape[:2], g.between(2, 3), g.between(2, 3)], align_corners=g.flag())
    else:
        grid = g.data((x.shape[0], g.between(1, 3), g.between(1, 3), 2), x.dtype)
    mode = g.choose("nearest", *(("linear", "cubic") if g.opset >= 20 else ("bilinear", "bicubic")))
    g.add(op, x, grid, mode=mode, padding_mode=g.choose("zeros", "border", "reflection"), align_corners=g.flag())


@recipe("RoiAlign MaxRoiPool")
def _regions(g, op, x):
    x, count = g.ranked(x, 4), g.between(1, 3)
    require(0 < x.size < 300 and is_float(x.dtype))
    corners = np.sort(g.numpy().random((count, 2, 2)), 1).reshape(count, 4) * (x.shape[:1:-1] * 2)
    images, pooled = g.numpy().integers(x.shape[0], size=count), [g.between(1, 3), g.between(1, 3)]
    if op == "MaxRoiPool":
        g.add(op, x, g.tensor(np.c_[images, corners].astype(x.dtype)), pooled_shape=pooled)
    else:
        named = {"output_height": pooled[0], "output_width": pooled[1], "sampling_ratio": g.between(0, 2)}
        g.add(op, x, g.tensor(corners.astype(x.dtype)), g.tensor(images), **named)


@recipe("DFT STFT")
def _fourier(g, op, x):
    x = g.ranked(x, 2)
    require(x.size and x.shape[1] < 70)
    signal = g.add("Unsqueeze", x, axes=[2])
    if op == "STFT":
        length = g.between(1, x.shape[1])
        window = g.data((length,), x.dtype)
        g.add(op, signal, frame_step=g.between(1, 4), window=window, frame_length=length, onesided=g.flag())
    else:
        y = g.add(op, signal, axis=1, dft_length=g.maybe(g.between(1, x.shape[1] + 3)), onesided=g.flag())
        if g.chance(0.3):
            g.add(op, y, axis=1, inverse=1)


@recipe("Attention", 4)
def _attention(g, op, x):
    x = g.ranked(x, 4)
    require(x.size)
    (batch, heads, queries, width), keys, past = x.shape, g.between(1, 6), g.choose(0, 0, 2)
    shared, depth = _divisor(g, heads), g.between(1, 5)
    k, v, old_k, old_v = (g.data((batch, shared, n, w), x.dtype) for n in (keys, past) for w in (width, depth))
    masked = (g.choose(1, batch), g.choose(1, heads), queries, keys + past)[g.choose(0, 2) :]
    mask = g.maybe(g.data(masked, g.choose(x.dtype, np.dtype(bool))))
    named = {"is_causal": g.flag(), "scale": g.maybe(0.5), "softcap": g.maybe(2.0, 0.2)}
    if g.opset >= 25 and g.chance(0.3):
        named |= {"left_window_size": g.between(0, 2), "right_window_size": g.between(-1, 2)}
    if g.chance(0.3):
        x = g.add("Reshape", x, shape=[batch, queries, heads * width])
        k, v = (g.data((batch, keys, shared * w), x.dtype) for w in (width, depth))
        named |= {"q_num_heads": heads, "kv_num_heads": shared}
    g.add(op, x, k, v, mask, *[old_k, old_v] * bool(past), outputs=3 if past else 1, **named)


@recipe("RotaryEmbedding")
def _rotary(g, op, x):
    x = g.ranked(x, 4)
    require(x.size and x.shape[3] % 2 == 0)
    cos, sin = (g.data((7, x.shape[3] // 2), x.dtype) for _ in range(2))
    g.add(op, x, cos, sin, g.indices(x.shape[::2], 7, negative=False, dtype="i8"), interleaved=g.flag())


@recipe("RNN GRU LSTM")
def _recurrent(g, op, x):
    x, hidden, direction = g.ranked(x, 3), g.between(1, 4), g.choose("forward", "forward", "reverse", "bidirectional")
    require(x.size and x.shape[0] <= 3 and x.dtype != np.float64)
    ways, rows = 1 + (direction == "bidirectional"), hidden * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    w, r, bias = (
        g.data(shape, x.dtype) for shape in ((ways, rows, x.shape[2]), (ways, rows, hidden), (ways, 2 * rows))
    )
    lengths = g.maybe(g.numpy().integers(1, x.shape[0] + 1, x.shape[1], np.int32), 0.3)
    first, cell = (g.maybe(g.data((ways, x.shape[1], hidden), x.dtype)) for _ in range(2))
    named = {"sequence_lens": lengths, "initial_h": first, "initial_c": cell, "linear_before_reset": g.flag()}
    named["P"] = g.maybe(g.data((ways, 3 * hidden), x.dtype), 0.3)
    g.add(op, x, w, r, g.maybe(bias), outputs=2 + (op == "LSTM"), hidden_size=hidden, direction=direction, **named)
