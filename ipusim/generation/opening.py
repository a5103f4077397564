"""Tells the kinds of language model apart."""

import os

from ipusim.frontend.checkpoints.files import Checkpoint
from ipusim.frontend.checkpoints.step import CheckpointModel
from ipusim.frontend.language import LanguageModel


def open_language_model(model: str | os.PathLike[str], context: int) -> LanguageModel:
    return CheckpointModel(Checkpoint(model), context)
