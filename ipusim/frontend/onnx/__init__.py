"""Reads and checks an ONNX model, and lowers its nodes to an operator graph."""
