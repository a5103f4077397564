"""What others compute for a model: onnxruntime, and ONNX's reference evaluator in float64."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

from ipusim.dtypes import Array
from ipusim.frontend.onnx.external import external_tensors, location_of
from ipusim.frontend.onnx.float64 import in_float64, widened
from ipusim.frontend.onnx.load import Model
from ipusim.layout.cuts import Cut

Arrays = Mapping[str, Array]
Cuts = Mapping[str, Cut]


def onnxruntime_outputs(model: Model, inputs: Arrays, names: list[str], cuts: Cuts) -> dict[str, Array]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when onnxruntime is imported.
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Fatal only: other failures arrive as exceptions.
    proto, folder = _without_links(model)
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    return dict(zip(names, _in_parts(partial(session.run, names), model, inputs, map(cuts.get, names)), strict=True))


def float64_outputs(model: Model, inputs: Arrays, names: list[str], cuts: Cuts) -> dict[str, Array]:
    """Slow, but unlike onnxruntime the reference has float64 for all its operators."""
    from onnx.reference import ReferenceEvaluator

    evaluator = ReferenceEvaluator(in_float64(model))
    wide = {name: widened(array) for name, array in inputs.items()}
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        outputs = _in_parts(partial(evaluator.run, names), model, wide, map(cuts.get, names))
    return dict(zip(names, map(np.asarray, outputs), strict=True))


def _without_links(model: Model) -> tuple[onnx.ModelProto, str | None]:
    """A model that names its data's real files, and a folder above them all. onnxruntime follows no link out of it."""
    if not model.files or not model.data_paths:
        return model.proto, None
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    real = {name: model.files.path(name).resolve() for name in map(location_of, external_tensors(proto))}
    folder = os.path.commonpath([path.parent for path in real.values()])
    for tensor in external_tensors(proto):
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = real[entry.value].relative_to(folder).as_posix()
    return proto, folder


def _in_parts(
    run: Callable[[dict[str, Array]], Any], model: Model, inputs: Arrays, cuts: Iterable[Cut | None]
) -> list[Array]:
    """With micro-batches or replicas, a model whose batch is fixed is given one such batch for each."""
    shapes = {each.name: each.type.tensor_type.shape.dim for each in model.proto.graph.input if each.name in inputs}
    split = {
        name: np.split(inputs[name], len(inputs[name]) // shape[0].dim_value)
        for name, shape in shapes.items()
        if shape and len(inputs[name]) > shape[0].dim_value > 0
    }
    if not split:
        return list(run(dict(inputs)))
    parts = (dict(inputs) | dict(zip(split, part, strict=True)) for part in zip(*split.values(), strict=True))
    outputs = zip(zip(*map(run, parts), strict=True), cuts, strict=True)
    return [cut.join_arrays(results) if cut else results[0] for results, cut in outputs]
