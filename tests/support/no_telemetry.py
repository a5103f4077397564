"""onnxruntime for the modules that scripts use too, where no conftest.py switches its telemetry off."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read when onnxruntime is imported.

import onnxruntime

__all__ = ["onnxruntime"]
