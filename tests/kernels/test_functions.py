"""Each function and conversion of a map, against NumPy's."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from ipusim.dtypes import compute_type, is_float
from ipusim.kernels import expr
from ipusim.kernels.elementwise import Map
from ipusim.kernels.formula import Formula
from ipusim.kernels.functions import FUNCTIONS
from support.kernels import assert_equal_bits, on_host, placed, run_kernel

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
WHOLE = ["bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _integer_power(a, b):
    def one(a, b):
        return 0 if b < 0 and abs(a) != 1 else pow(a, abs(b), 1 << 64)

    return np.array(list(map(one, a.tolist(), b.tolist())), np.uint64).astype(a.dtype)


EXACT = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "mod", "fmod", "negative", "square", "abs")},
    **{name: getattr(np, name) for name in ("sign", "reciprocal", "sqrt", "floor", "ceil", "isnan", "isfinite")},
    **{name: getattr(np, name) for name in ("equal", "not_equal", "less", "less_equal", "left_shift", "right_shift")},
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "round": np.rint,
    "divide": _divide,
    "integer_power": _integer_power,
    # Which of two zeros NumPy's own give depends on the host.
    "maximum": lambda a, b: np.where((a > b) | np.isnan(a), a, b),
    "minimum": lambda a, b: np.where((a < b) | np.isnan(a), a, b),
}
_erfc = np.vectorize(math.erfc)
#: With the most last places by which each may miss in float32.
APPROXIMATE = {
    **{name: (getattr(np, name), 1.5) for name in ("exp", "log", "sin", "cos", "power")},
    **{name: (getattr(np, name), 3) for name in ("expm1", "log1p", "tanh", "tan", "sinh", "cosh")},
    **{f"a{name}": (getattr(np, f"arc{name}"), 3) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "sigmoid": (lambda x: np.exp(-np.logaddexp(0, -x)), 3),
    "softplus": (lambda x: np.logaddexp(0, x), 3),
    "erf": (np.vectorize(math.erf), 8),
    # The tail magnifies the rounding of x², or of x / √2, by x².
    "erfc": (_erfc, 80),
    "normal_cdf": (lambda x: _erfc(x * -math.sqrt(0.5)) / 2, 300),
}


def applied(function, *arrays, dtype=None, is_optimised=False):
    formula = Formula.trace(function, *(array.dtype for array in arrays))
    out = placed(np.zeros(arrays[0].shape, dtype or formula.dtype))
    return run_kernel(Map(formula), list(map(placed, arrays)), out, is_optimised=is_optimised)


def edges(dtype):
    if dtype.kind == "f":
        sizes = [0, np.finfo(dtype).smallest_subnormal, 1e-20, 0.3, 0.5, 1, 1.5, 2, 2.5, 7, 1e9, np.finfo(dtype).max]
        return np.array([*sizes, *np.negative(sizes), np.inf, -np.inf, np.nan], dtype)
    width = 8 * dtype.itemsize
    values = [0, 1, 2, 3, 7, width - 1, width, 100, -1, -2, -7, 2 ** (width - 1) - 1, 2 ** (width - 1)]
    return np.array([value % 2**64 for value in values], np.uint64).astype(dtype)


def test_every_function_has_an_oracle():
    assert {*EXACT, *APPROXIMATE, "where"} == set(FUNCTIONS)


@pytest.mark.parametrize("name", EXACT)
def test_exact_functions_give_numpys_bits(name):
    takes, count = FUNCTIONS[name].takes, getattr(EXACT[name], "nin", 2)
    names = ["float32", "float64"] * (takes != "bits" and name != "integer_power")
    names += ["int8", "uint16", "int64"] * (takes != "floats") + ["bool"] * (takes in ("any", "bits"))
    for number, dtype in enumerate(map(np.dtype, names)):
        operands = [each.reshape(-1) for each in np.meshgrid(*[edges(dtype)] * count)]
        found = applied(lambda *x: expr.apply(name, *x), *operands, is_optimised=number % 2)
        with np.errstate(all="ignore"):
            assert_equal_bits(found, EXACT[name](*operands).astype(found.dtype))


@pytest.mark.parametrize("name", APPROXIMATE)
def test_other_functions_are_right_to_the_last_places(name):
    (oracle, places), random = APPROXIMATE[name], np.random.default_rng(0)
    any_size = random.integers(1 << 32, size=20_000, dtype=np.uint32).view(np.float32)
    any_size[np.isnan(any_size)] = np.nan  # Some would signal.
    near = [random.uniform(-scale, scale, 10_000) for scale in (1, 12, 110, 2e6)]
    turns = np.arange(1, 3000) * (math.pi / 2)
    x = np.concatenate([edges(any_size.dtype), any_size, *near, turns], dtype=np.float32)
    operands = [x, random.uniform(-3, 3, len(x)).astype(np.float32).round(1)][: 1 + (name == "power")]
    found = applied(lambda *x: expr.apply(name, *x), *operands)
    assert_equal_bits(applied(lambda *x: expr.apply(name, *x), *operands, is_optimised=True), found)
    with np.errstate(all="ignore"):
        doubles = [each.astype(np.float64) for each in operands]
        exact = oracle(*doubles)
        np.testing.assert_allclose(applied(lambda *x: expr.apply(name, *x), *doubles), exact, rtol=1e-12, atol=1e-300)
        expected = exact.astype(np.float32)
        is_special = ~np.isfinite(expected) | (exact == 0)
        assert_equal_bits(found[is_special], expected[is_special])
        assert (abs(found - exact) / np.spacing(abs(expected).clip(max=3e38)))[~is_special].max() <= places


@pytest.mark.parametrize("host", ["own", "oldest"])
@pytest.mark.parametrize("name", NARROW)
def test_every_narrow_float_and_every_tie_converts_as_in_numpy(name, host):
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with on_host(host), np.errstate(all="ignore"):
        assert_equal_bits(applied(lambda x: x, every, dtype=np.float32), every.astype(np.float32))
        exact = np.unique(abs(every[np.isfinite(every)].astype(np.float64)))
        ties = exact + np.diff(exact, append=2 * exact[-1] - exact[-2]) / 2
        # ml_dtypes rounds a float64 twice.
        for wide in (np.float32, np.float64)[: 1 + (name == "float16")]:
            near = [np.nextafter(ties.astype(wide), wide(side)) for side in (0, np.inf)]
            values = np.concatenate([exact, ties, *near, edges(np.dtype(wide))], dtype=wide)
            values = np.concatenate([values, -values])
            assert_equal_bits(applied(lambda x: x, values, dtype=dtype), values.astype(dtype))


def test_casts_give_numpys_values_wherever_c_defines_them():
    for source, dtype in itertools.product(map(np.dtype, [*WHOLE, "float16", "float32", "float64"]), repeat=2):
        with np.errstate(all="ignore"):
            values = edges(source)
            if is_float(source) and dtype.kind in "iu":
                values = np.append(values, source.type(np.iinfo(dtype).max * 0.75))
                whole = np.trunc(values.astype(np.float64))
                values = values[(whole >= np.iinfo(dtype).min) & (whole <= np.iinfo(dtype).max)]
            found = applied(lambda x: expr.cast(x, dtype), values, dtype=compute_type(dtype))  # noqa: B023
            assert_equal_bits(found, values.astype(dtype).astype(compute_type(dtype)))
