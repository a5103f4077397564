"""Tells the kinds of language model apart."""

import os
from pathlib import Path

from ipusim.errors import Error
from ipusim.frontend.checkpoints.files import Checkpoint, ExportFiles
from ipusim.frontend.checkpoints.step import CheckpointModel
from ipusim.frontend.language import LanguageModel
from ipusim.frontend.onnx.decoder import OnnxDecoder
from ipusim.frontend.onnx.load import load_model
from ipusim.frontend.onnx.model import OnnxModel
from ipusim.support.arguments import check_path

#: Of a folder's several ONNX files, the first of these is the decoder.
_USUAL_NAMES = "model.onnx", "decoder_model_merged.onnx", "decoder_with_past_model.onnx"


def open_language_model(model: str | os.PathLike[str], context: int) -> LanguageModel:
    check_path(model, "a model")
    if path := _onnx_file(Path(model)):
        return OnnxDecoder(OnnxModel(load_model(path)), ExportFiles(os.fspath(model), path.parent), context)
    return CheckpointModel(Checkpoint(model), context)


def _onnx_file(path: Path) -> Path | None:
    """A folder that has a checkpoint's own weights is that checkpoint, whatever exports lie beside them."""
    if not path.is_dir():
        return path if path.suffix.lower() == ".onnx" else None
    found = sorted(path.glob("*.onnx")) or sorted(path.glob("onnx/*.onnx"))
    if not found or any(path.glob("model*.safetensors")):
        return None
    for each in found if len(found) == 1 else (each for name in _USUAL_NAMES for each in found if each.name == name):
        return each
    raise Error(f"{path} has several ONNX models; name one of {', '.join(str(each) for each in found)}")
