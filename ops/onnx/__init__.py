"""Lowerings of ONNX's own operators, by family. Every file here is imported."""
