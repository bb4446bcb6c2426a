"""Open an ONNX Runtime session with the settings that every model uses."""

import os
from typing import Any


def import_onnxruntime() -> Any:
    # Unless this variable is set at import, ONNX Runtime sends usage data and a device id to its vendor.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def open_session(graph: bytes) -> Any:
    onnxruntime = import_onnxruntime()
    options = onnxruntime.SessionOptions()
    # One tick is too little work to parallelise, and idle pool threads would spin on the other services' cores.
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
