"""ONNX export. It needs the `onnx` extra, so nothing imports this folder until it is used."""
