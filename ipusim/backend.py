"""ONNX's backend API. Options are those of `Session`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper
from onnx.backend.base import BackendRep, namedtupledict

from ipusim.errors import Error
from ipusim.sessions.session import Session

__all__ = ["prepare", "run_model", "run_node", "supports_device"]

Inputs = Mapping[str, ArrayLike] | Sequence[ArrayLike] | np.ndarray


class PreparedModel(BackendRep):
    def __init__(self, session: Session) -> None:
        self.session = session

    def run(self, inputs: Inputs, **_: Any) -> tuple[Any, ...]:
        """Takes inputs by name or in the graph's order. The outputs can be read both ways too."""
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else inputs
            required = [name for name, spec in self.session.inputs.items() if not spec.optional]
            names = list(self.session.inputs) if len(values) == len(self.session.inputs) else required
            if len(values) != len(names):
                raise Error(f"the model takes {len(names)} input(s), not {len(values)}")
            inputs = dict(zip(names, values, strict=True))
        outputs = self.session.run(inputs)
        return namedtupledict("Outputs", list(outputs))(*outputs.values())


def supports_device(device: str) -> bool:
    """The simulated tiles live on the CPU."""
    return device.partition(":")[0] == "CPU"


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
    if not supports_device(device):
        raise Error(f"ipusim runs on the device CPU, not {device}")
    # ONNX's test runner passes each case's tolerances along.
    return PreparedModel(Session(model, **{name: options[name] for name in options.keys() - {"rtol", "atol"}}))


def run_model(model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    prepared = prepare(model, device, **options)
    with prepared.session:
        return prepared.run(inputs)


def run_node(
    node: onnx.NodeProto,
    inputs: Inputs,
    device: str = "CPU",
    outputs_info: object = None,
    opset_version: int | None = None,
    **options: Any,
) -> tuple[Any, ...]:
    """Runs one node, at the newest opset unless told otherwise."""
    names = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        if len(inputs) != len(names):
            raise Error(f"the node takes {len(names)} input(s), not {len(inputs)}")
        inputs = dict(zip(names, inputs, strict=True))
    feeds = {name: np.asarray(value) for name, value in inputs.items()}
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = helper.make_opsetid("", opset_version or onnx.defs.onnx_opset_version())
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **options)
