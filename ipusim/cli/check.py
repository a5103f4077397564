"""`--check`: compares outputs with onnxruntime's."""

import math
import os
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ipusim.dtypes import Array, is_float
from ipusim.errors import Error
from ipusim.frontend.onnx.load import Model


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
_FAULTS_SHOWN = 5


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


class Verdict(NamedTuple):
    failed: bool
    message: str


class _Comparison(NamedTuple):
    fault: str | None
    #: As a share of the output's largest value.
    largest_error: float = 0.0


def check_outputs(
    model: Model | None, inputs: Mapping[str, Array], outputs: Mapping[str, Array], tolerance: Tolerance
) -> Verdict:
    """Only a difference is a failure: ipusim runs models that onnxruntime cannot."""
    if model is None:
        return Verdict(False, "Check skipped: onnxruntime cannot run a tile graph.")
    # onnxruntime knows nothing of the inputs and outputs that gradients add.
    fed, computed = ({value.name for value in values} for values in (model.proto.graph.input, model.proto.graph.output))
    inputs = {name: array for name, array in inputs.items() if name in fed}
    outputs = {name: array for name, array in outputs.items() if name in computed}
    try:
        expected = _onnxruntime_outputs(model, inputs, list(outputs))
    except ImportError:
        return Verdict(False, "Check skipped: onnxruntime is not installed; `pip install onnxruntime` adds it.")
    except Exception as error:  # noqa: BLE001  (its exceptions have no base class of their own)
        cause = textwrap.shorten(str(error), 400, placeholder=" ...")
        return Verdict(False, f"Check skipped: onnxruntime cannot run this model.\n{cause}")

    shares = max(_SHARES[name] for name in {tolerance.precision, *_half_types(model)})
    compared = {name: _compare(outputs[name], expected[name], shares, tolerance) for name in outputs}
    if faults := [f"  {name}: {each.fault}" for name, each in compared.items() if each.fault]:
        heading = f"Check failed: the outputs differ from onnxruntime's ({len(faults)} of {len(outputs)})."
        return Verdict(True, "\n".join([heading, *faults[:_FAULTS_SHOWN]]))
    largest = max(each.largest_error for each in compared.values())
    closeness = f"to within {largest:.2g} of the largest value" if largest else "exactly"
    return Verdict(False, f"Check passed: onnxruntime agrees {closeness}.")


def _onnxruntime_outputs(model: Model, inputs: Mapping[str, Array], names: list[str]) -> dict[str, Array]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when onnxruntime is imported.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal only: other failures arrive as exceptions.
    if model.folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(model.folder))
    session = onnxruntime.InferenceSession(
        model.proto.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    # With micro-batches or replicas, a model whose batch is fixed is given one such batch for each.
    fixed = {each.name: each.shape[0] for each in session.get_inputs() if each.shape and isinstance(each.shape[0], int)}
    split = {
        name: np.split(inputs[name], len(inputs[name]) // size)
        for name, size in fixed.items()
        if len(inputs[name]) > size > 0
    }
    if not split:
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))
    parts = (dict(inputs) | dict(zip(split, part, strict=True)) for part in zip(*split.values(), strict=True))
    results = zip(*(session.run(names, part) for part in parts), strict=True)
    return dict(zip(names, map(np.concatenate, results), strict=True))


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
        if largest and tolerance.rtol is None and tolerance.atol is None:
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
