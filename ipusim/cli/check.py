"""`--check`: compares outputs with onnxruntime's."""

import math
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ipusim.cli.oracles import Arrays, Cuts, float64_outputs, onnxruntime_outputs
from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.load import Model
from ipusim.frontend.onnx.order import model_nodes


class _Shares(NamedTuple):
    #: The default rtol. The default atol is this share of the output's largest value, because the rounding of a sum
    #: follows the size of its terms, also where they cancel.
    each: float
    #: The limit of the relative L2 error, which catches what is a little wrong everywhere.
    overall: float


# On random tokens, a right MiniLM in float16 has single values out by 0.026 and an L2 error of 0.009.
_SHARES = {
    "float64": _Shares(1e-4, 1e-4),
    "float32": _Shares(1e-4, 1e-4),
    "float16": _Shares(0.06, 0.02),
    "bfloat16": _Shares(0.15, 0.05),
}
_FLOAT8, _EXACT = _Shares(0.25, 0.25), _Shares(0, 0)
_HALF_TYPES: dict[int, str] = {TensorProto.FLOAT16: "float16", TensorProto.BFLOAT16: "bfloat16"}
_RANDOM = ("Random", "Bernoulli", "Multinomial")
_FAULTS_SHOWN = 5
_DRAWS = "\nThe model may draw random numbers, as Dropout does in training mode, and onnxruntime draws other ones."


@dataclass(frozen=True)
class Tolerance:
    """None stands for the default."""

    precision: str = "float32"
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for flag, value in (("--rtol", self.rtol), ("--atol", self.atol)):
            if value is not None and not 0 <= value < math.inf:
                raise Error(f"{flag} must be a number, 0 or more, not {value}")

    @property
    def is_default(self) -> bool:
        return self.rtol is None and self.atol is None


class Verdict(NamedTuple):
    failed: bool
    message: str


class _Comparison(NamedTuple):
    fault: str | None
    #: As a share of the output's largest value.
    largest_error: float = 0.0


class _Opinion(NamedTuple):
    is_right: bool
    remark: str


def check_outputs(
    model: Model | None, inputs: Arrays, outputs: Arrays, tolerance: Tolerance, cuts: Cuts | None = None
) -> Verdict:
    """Only a difference is a failure: ipusim runs models that onnxruntime cannot."""
    if model is None:
        return Verdict(False, "Check skipped: onnxruntime cannot run a tile graph.")
    # onnxruntime knows nothing of the inputs and outputs that gradients add.
    fed, computed = ({value.name for value in values} for values in (model.proto.graph.input, model.proto.graph.output))
    inputs = {name: array for name, array in inputs.items() if name in fed}
    outputs = {name: array for name, array in outputs.items() if name in computed}
    try:
        expected = onnxruntime_outputs(model, inputs, list(outputs), cuts or {})
    except ImportError:
        return Verdict(False, "Check skipped: onnxruntime is not installed; `pip install onnxruntime` adds it.")
    except Exception as error:  # noqa: BLE001  (its exceptions have no base class of their own)
        return Verdict(False, f"Check skipped: onnxruntime cannot run this model.\n{_cause(error, 400)}")

    shares = max(_SHARES[name] for name in {tolerance.precision, *_half_types(model)})
    compared = {name: _compare(outputs[name], expected[name], shares, tolerance) for name in outputs}
    if differing := {name: outputs[name] for name, each in compared.items() if each.fault}:
        opinions = (
            _second_opinions(model, inputs, differing, expected, shares, cuts or {}) if tolerance.is_default else {}
        )
        failed, message = _verdict({name: compared[name].fault for name in differing}, opinions, len(outputs))
        return Verdict(failed, message + _DRAWS * _draws_random_numbers(model))
    largest = max(each.largest_error for each in compared.values())
    closeness = f"to within {largest:.2g} of the largest value" if largest else "exactly"
    return Verdict(False, f"Check passed: onnxruntime agrees {closeness}.")


def _verdict(faults: Mapping[str, str | None], opinions: Mapping[str, _Opinion], outputs: int) -> Verdict:
    """For a check in which some of so many outputs differ from onnxruntime's."""
    wrong = [name for name in faults if name not in opinions or not opinions[name].is_right]
    lines = [
        f"Check failed: the outputs differ from onnxruntime's ({len(wrong)} of {outputs})."
        if wrong
        else f"Check passed: the model in float64 bears out the outputs that differ from onnxruntime's ({len(faults)})."
    ]
    for name in (wrong or list(faults))[:_FAULTS_SHOWN]:
        lines.append(f"  {name}: {faults[name]}")
        if name in opinions:
            lines.append(f"    {opinions[name].remark}")
    return Verdict(bool(wrong), "\n".join(lines))


def _second_opinions(
    model: Model, inputs: Arrays, outputs: Arrays, expected: Arrays, shares: _Shares, cuts: Cuts
) -> dict[str, _Opinion]:
    """onnxruntime rounds too, so outputs that differ from its own are held against the model in float64."""
    if not outputs or _draws_random_numbers(model):
        return {}
    try:
        true = float64_outputs(model, inputs, list(outputs), cuts)
    except Exception as error:  # noqa: BLE001  (the reference fails in any way)
        return dict.fromkeys(outputs, _Opinion(False, f"The model does not run in float64: {_cause(error, 120)}"))
    return {
        name: _opinion(ours, expected[name], true[name], shares)
        for name, ours in outputs.items()
        if ours.shape == expected[name].shape == true[name].shape and ours.dtype == expected[name].dtype
    }


def _opinion(ours: Array, theirs: Array, true: Array, shares: _Shares) -> _Opinion:
    with np.errstate(all="ignore"):
        true = true.astype(ours.dtype)
    # A NaN or an infinity that both give is the type's doing.
    true = np.where((_errors(ours, theirs) == 0) & ~np.isfinite(ours), ours, true)
    own, other = (_errors(each.reshape(-1), true.reshape(-1)) for each in (ours, theirs))
    finite = other[np.isfinite(other)]  # Where onnxruntime is infinitely wrong, that excuses nothing.
    is_nearer = own.max() <= finite.max(initial=0) and np.linalg.norm(own) <= np.linalg.norm(finite)
    is_right = not _compare(ours, true, shares, Tolerance()).fault or (is_float(ours.dtype) and bool(is_nearer))
    remark = (
        f"Against the model in float64, ipusim is out by up to {own.max():.2g} and onnxruntime by {other.max():.2g}."
    )
    return _Opinion(is_right, remark)


def _draws_random_numbers(model: Model) -> bool:
    """Then there is no true value. A Dropout draws only if it is told whether to."""
    nodes = model_nodes(model.proto)
    return any(
        node.op_type.startswith(_RANDOM) or (node.op_type == "Dropout" and len(node.input) > 2) for node in nodes
    )


def _cause(error: Exception, width: int) -> str:
    return textwrap.shorten(str(error) or type(error).__name__, width, placeholder=" ...")


def _half_types(model: Model) -> set[str]:
    """A model may compute in half precision behind float32 inputs and outputs."""
    graph = model.proto.graph
    types = {
        *(tensor.data_type for tensor in graph.initializer),
        *(value.type.tensor_type.elem_type for value in graph.input),
        *(item.i for node in graph.node if node.op_type == "Cast" for item in node.attribute if item.name == "to"),
    }
    return {_HALF_TYPES[each] for each in types & _HALF_TYPES.keys()}


def _compare(actual: Array, expected: Array, model_shares: _Shares, tolerance: Tolerance) -> _Comparison:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return _Comparison(f"it is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}")
    shares = max(model_shares, _SHARES.get(actual.dtype.name, _FLOAT8)) if is_float(actual.dtype) else _EXACT
    errors = _errors(actual.reshape(-1), expected.reshape(-1))
    sizes = np.nan_to_num(np.abs(expected.reshape(-1).astype(np.float64)), posinf=0)
    largest = float(sizes.max(initial=0))
    rtol = shares.each if tolerance.rtol is None else tolerance.rtol
    atol = shares.each * largest if tolerance.atol is None else tolerance.atol
    wrong = errors > atol + rtol * sizes
    if not wrong.any():
        if largest and tolerance.is_default:
            overall = np.linalg.norm(errors / largest) / np.linalg.norm(sizes / largest)
            if overall > shares.overall:
                return _Comparison(f"the relative L2 error is {overall:.2g}, over the limit of {shares.overall:g}")
        return _Comparison(None, float(errors.max(initial=0)) / (largest or 1))
    worst = np.unravel_index(np.where(wrong, errors, 0).argmax(), actual.shape)
    return _Comparison(
        f"{wrong.sum():,} of {actual.size:,} values are outside rtol {rtol:.2g} and atol {atol:.2g}; "
        f"the worst, at {list(map(int, worst))}, is {actual[worst]!s} instead of {expected[worst]!s}"
    )


def _errors(actual: Array, expected: Array) -> Array:
    """How far apart the values are: infinitely far where a NaN or an infinity is not matched."""
    if not is_float(actual.dtype):
        # float64 cannot tell large integers apart, and this difference cannot overflow.
        difference = np.maximum(actual, expected).astype(np.uint64) - np.minimum(actual, expected).astype(np.uint64)
        return difference.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        errors = np.abs(actual.astype(np.float64) - expected.astype(np.float64))
    same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))
