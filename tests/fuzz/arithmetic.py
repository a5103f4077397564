"""Recipes for elementwise operators, reductions, sorting and quantisation."""

import numpy as np
from fuzz.builder import INTEGERS, always, finite
from fuzz.oracles import F64
from fuzz.recipes import recipe, require
from onnx import helper, numpy_helper

from ipusim.dtypes import is_float


def no_nan(*arrays):
    return not any(np.isnan(x.astype(F64)).any() for x in arrays)


def small(*arrays):
    """Oracles take integers through floats in places, and what an overflow gives is then not defined."""
    return all(is_float(x.dtype) or (np.abs(x.astype(F64)) < 100).all() for x in arrays)


def _number(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@recipe("Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Cos Cosh Exp Expm1 Floor Identity IsNaN Log Log1p Neg")
@recipe("Not Reciprocal Round Sigmoid Sin Sinh Sqrt Tan Tanh Atan Exp Neg Tanh")
def _unary(g, op, x):
    g.add(op, x, defined=always)


@recipe("Relu Relu Relu Sign Erf Softplus Softsign Mish HardSwish Celu Elu Selu LeakyRelu HardSigmoid ThresholdedRelu")
@recipe("Swish Gelu Shrink Dropout")
def _activation(g, op, x):
    require(op in ("Relu", "Sign") or is_float(x.dtype))
    alpha, beta = (g.maybe(g.choose(0.25, 0.5, 1.5)) for _ in range(2))
    g.add(op, x, alpha=alpha, beta=beta, gamma=beta, lambd=alpha, bias=beta, approximate=g.maybe("tanh"))


@recipe("IsInf")
def _is_inf(g, op, x):
    g.add(op, x, detect_negative=g.flag(), detect_positive=g.flag(), defined=always)


@recipe("Add Mul Sub", 5)
@recipe("And Or Xor BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual")
def _binary(g, op, x):
    shape = g.shape(g.between(0, 1), 4) + tuple(g.between(1, 5) if size == 1 else size for size in x.shape)
    y = g.partner(shape if g.chance(0.3) else x.shape, x.dtype)
    g.add(op, *g.random.sample([x, y], 2), defined=always)


@recipe("Div Div Mod")
def _division(g, op, x):
    def defined(a, b):
        if is_float(a.dtype):
            return op == "Div" or (finite(a, b) and b.all())
        may_overflow = a.dtype.kind == "i" and (a == np.iinfo(a.dtype).min).any()
        return b.all() and not may_overflow and (op == "Div" or small(a))

    y = g.partner(x.shape, x.dtype, positive=g.chance())
    g.add(op, x, y, fmod=1 if is_float(x.dtype) and g.opset < 28 else g.flag(), defined=defined)


@recipe("Pow", 2)
def _power(g, op, x):
    if is_float(x.dtype) and g.chance():
        y = g.tensor(np.array(g.choose(0, 1, 2, 3, 0.5, -1, -0.5, -2), x.dtype))
    else:
        y = g.partner(x.shape, g.choose(x.dtype, x.dtype, np.dtype("i4"), np.dtype("i8")), positive=True)
    g.add(op, x, y, defined=lambda a, b: is_float(a.dtype) or (np.abs(a.astype(F64) ** b) < 2**30).all())


@recipe("BitShift")
def _shift(g, op, x):
    require(x.dtype.kind in "iu")
    counts = g.indices(x.shape, 8 * x.dtype.itemsize, negative=False, dtype=x.dtype)
    g.add(op, x, counts, direction=g.choose("LEFT", "RIGHT"))


@recipe("Max Min Sum Mean")
def _variadic(g, op, x):
    others = [g.partner(x.shape, x.dtype, stretch=g.opset >= 8) for _ in range(g.between(0, 3))]
    g.add(op, x, *others, defined=no_nan)


@recipe("PRelu SwiGLU GeGLU")
def _gate(g, op, x):
    g.add(op, x, g.partner(x.shape, x.dtype, stretch=op == "PRelu"), alpha=g.maybe(0.5), approximate=g.maybe("tanh"))


@recipe("Where", 3)
def _where(g, op, x):
    if x.dtype == bool:
        dtype = g.choose(*g.floats)
        g.add(op, x, g.partner(x.shape, dtype), g.partner(x.shape, dtype), defined=always)
    else:
        choices = g.random.sample([x, g.partner(x.shape, x.dtype)], 2)
        g.add(op, g.partner(x.shape, np.dtype(bool)), *choices, defined=always)


@recipe("Clip", 2)
def _clip(g, op, x):
    low, high = (g.maybe(np.array(g.between(*ends), x.dtype), 0.7) for ends in ((0, 1), (0, 3)))
    g.add(op, x, min=low, max=high)


@recipe("Cast Cast Cast Cast CastLike")
def _cast(g, op, x):
    to = g.choose(*g.floats, *g.floats, g.choose(*INTEGERS), np.dtype(bool))

    def defined(x, *_):
        if not is_float(x.dtype) or to.kind not in "iu":
            return True
        return ((x.astype(F64) >= np.iinfo(to).min) & (x.astype(F64) < np.iinfo(to).max)).all()

    g.add(op, x, *[g.data((), to)] * (op == "CastLike"), to=_number(to), defined=defined)


@recipe("BitCast")
def _bit_cast(g, op, x):
    require(x.dtype.kind in "iu")
    g.add(op, x, to=_number(g.choose(*(each for each in INTEGERS if each.itemsize == x.dtype.itemsize))))


@recipe("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare ReduceLogSum", 2)
@recipe("ReduceSum ReduceLogSumExp", 4)
def _reduction(g, op, x):
    def defined(x, *_):
        if op == "ReduceMean" and not x.size:
            return False
        if op == "ReduceProd":  # Whether a long product overflows on its way depends on the order of its factors.
            logs = np.log(np.abs(x[x != 0].astype(F64)))
            return max(logs.clip(min=0).sum(), -logs.clip(max=0).sum()) < (70 if is_float(x.dtype) else 20)
        if is_float(x.dtype):
            return finite(x[np.isfinite(x)])
        return op in ("ReduceMax", "ReduceMin") or (small(x) and "Log" not in op)

    axes = g.axes(x.ndim) if x.ndim and g.chance(0.85) else None
    g.add(op, x, axes=axes, keepdims=g.flag(), noop_with_empty_axes=g.maybe(1, 0.2), defined=defined)


@recipe("ArgMax ArgMin Softmax Softmax Softmax LogSoftmax Hardmax LogCumSumExp LpNormalization")
def _along_an_axis(g, op, x):
    require(x.size and (op != "Hardmax" or g.opset >= 13))
    g.add(op, x, axis=g.axis(x.ndim), keepdims=g.flag(), select_last_index=g.flag(), p=g.choose(1, 2))


@recipe("CumSum CumSum CumProd")
def _cumulative(g, op, x):
    axis = g.axis(x.ndim)
    require(op == "CumSum" or x.shape[axis] < 9)
    g.add(op, x, axis=np.array(axis, g.choose("i4", "i8")), exclusive=g.flag(), reverse=g.flag())


@recipe("TopK", 2)
def _top_k(g, op, x):
    axis = g.axis(x.ndim)
    require(x.size)
    k = g.between(1, x.shape[axis])
    g.add(op, x, outputs=2, axis=axis, k=k, K=[k], largest=g.flag())


@recipe("QuantizeLinear DequantizeLinear", 2)
def _quantize(g, op, x):
    def defined(x, *_):  # The oracles take the quotient through int32, and wrap where they should saturate.
        return op == "DequantizeLinear" or (np.abs(x.astype(F64)) < 1e7).all()

    axis = g.axis(x.ndim) if g.opset >= 13 and g.chance() else None
    shape, block = (() if axis is None else (x.shape[axis],)), None
    require(x.size)
    if axis is not None and g.opset >= 21 and g.chance():
        block, shape = g.between(1, x.shape[axis]), list(x.shape)
        shape[axis] = -(-shape[axis] // block)
        require(np.prod(shape) > 1)
    codes = g.choose("i1", "u1", "i2", "u2") if op == "QuantizeLinear" else x.dtype
    require(np.dtype(codes).kind in "iu" and codes != np.int32)
    # With powers of two the quotient is exact, so ties are really ties.
    scales = (2.0 ** g.numpy().integers(-4, 2, shape)) * np.ones(())
    scale = g.tensor(np.asarray(scales).astype(x.dtype if is_float(x.dtype) else g.choose(*g.floats)))
    g.add(op, x, scale, g.maybe(g.data(shape, codes), 0.8), axis=axis, block_size=block, defined=defined)


@recipe("DynamicQuantizeLinear")
def _dynamic_quantize(g, op, x):
    g.add(op, x, outputs=3, defined=lambda x: finite(x) and x.any())


@recipe("Pack")
def _pack(g, op, x):
    bits, axis = g.between(3, 8), g.axis(x.ndim)
    packed = g.add(op, x, bits=bits, axis=axis, defined=lambda x: (x.astype(F64) < 2**bits).all())
    g.add("Unpack", packed, count=x.shape[axis], bits=bits, axis=axis)


@recipe("ConstantOfShape Range EyeLike")
def _generated(g, op, x):
    require(x.dtype.kind != "b")
    if op == "Range":
        require(x.ndim)
        start, delta = g.between(-3, 3), g.choose(1, 2, -1, -3)
        made = g.add(
            op, *(g.tensor(np.array(n).astype(x.dtype), 0.1) for n in (start, start + delta * x.shape[-1], delta))
        )
    elif op == "EyeLike":
        made = g.add(op, x := g.ranked(x, 2), k=g.between(-3, 3))
    else:
        value = numpy_helper.from_array(np.array([g.between(0, 3)], x.dtype))
        made = g.add(op, g.add("Shape", x, defined=always), value=value)
    g.add("Add", x, made)
