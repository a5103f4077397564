"""The ONNX front end: from a model file to a tile graph."""
