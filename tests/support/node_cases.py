"""ONNX's own node tests, run through ipusim.backend.

`python tests/support/node_cases.py [PATTERN] [--spread]` lists those that do not pass.
"""

import dataclasses
import functools
import re
import sys
import warnings

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import ipusim.backend

_PLAIN = {
    getattr(TensorProto, name)
    for name in "BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT DOUBLE".split()  # noqa: SIM905
}


@functools.cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {case.name: case for case in load_model_tests(kind="node")}


def is_plain(case):
    """Whether inputs and outputs are bool, integer or IEEE float tensors, and all nodes are in ONNX's own domain."""
    graph = case.model.graph
    types = {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    return types <= _PLAIN and all(node.domain in ("", "ai.onnx") for node in graph.node)


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def check_case(case, **options):
    """Raises ipusim.Error if the case is refused, and AssertionError if an answer is wrong."""
    prepared = ipusim.backend.prepare(case.model, **options)
    for inputs, expected in case.data_sets:
        outputs = prepared.run([_array(value) for value in inputs])
        for output, wanted in zip(outputs, (np.asarray(_array(value)) for value in expected), strict=True):
            assert (output.dtype, output.shape) == (wanted.dtype, wanted.shape)
            if wanted.dtype.kind in "biu":
                np.testing.assert_array_equal(output, wanted)
            else:
                # As in ONNX's runner, bfloat16 is allowed two units in the last place.
                rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(output.astype(float), wanted.astype(float), rtol=rtol, atol=case.atol)


def with_computed_inputs(case):
    """Each small input is the last row of a large one, so only the tiles know its value."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    inputs, expected = case.data_sets[0]
    inputs = [np.asarray(_array(value)) for value in inputs]
    model.graph.initializer.append(numpy_helper.from_array(np.array(1024), "last row"))
    for number, (info, value) in enumerate(zip(model.graph.input, inputs, strict=True)):
        if 0 < value.size <= 8:
            inputs[number] = np.stack([np.zeros_like(value)] * 1024 + [value])
            model.graph.node.insert(0, helper.make_node("Gather", [f"rows of {info.name}", "last row"], [info.name]))
            element = info.type.tensor_type.elem_type
            info.CopyFrom(helper.make_tensor_value_info(f"rows of {info.name}", element, inputs[number].shape))
    return dataclasses.replace(case, model=model, data_sets=[(inputs, expected)])


def _list_failures(pattern="", *flags):
    chosen = [case for name, case in node_cases().items() if re.search(pattern, name)]
    passed = []
    for case in chosen:
        try:
            check_case(case, spread="--spread" in flags, idioms="--no-idioms" not in flags)
            passed.append(case)
        except Exception as error:  # noqa: BLE001
            verdict = "refused" if isinstance(error, ipusim.Error) else f"WRONG {type(error).__name__}"
            reason = " ".join(str(error).split())[:200]
            print(f"{case.name}{'' if is_plain(case) else ' (not plain)'}: {verdict}: {reason}")
    plain = f"{sum(map(is_plain, passed))} of {sum(map(is_plain, chosen))} plain cases"
    print(f"{plain} pass; {len(passed)} of {len(chosen)} in all")


if __name__ == "__main__":
    _list_failures(*sys.argv[1:])
