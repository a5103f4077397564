"""Turns a tile graph into supersteps, prices them and steps through them. It knows nothing of ONNX or Ray."""
