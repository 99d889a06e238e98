"""Exporting and running ONNX files. That needs the `onnx` extra, so nothing imports this folder until it is used."""

import os

# Both runtimes report their use to their makers as soon as they are imported, unless told not to.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
