"""Exports networks to ONNX, and quantises their matrices to 8-bit integers."""

import logging
import warnings
from collections.abc import Sequence
from itertools import dropwhile

import onnx
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from steadfuse_cloud.training.network import FusionNetwork
from steadfuse_edge.fusion.features import CONTEXT_COLUMN_COUNT, FEATURE_COUNT
from steadfuse_edge.fusion.network import INPUT_NAMES, NetworkOutput
from steadfuse_edge.model import Precision
from steadfuse_edge.onnx_session import import_onnxruntime

QUANTISATION_BLOCK_SIZE = 32  # weights that share a scale
INT8_ACCURACY_LEVEL = 4  # ONNX Runtime's `accuracy_level` at which the products are computed in INT8 too

DynamicShapes = tuple[dict[int, torch.export.Dim], ...]  # the dynamic axes of each input


def quantise_to_int8(graph: bytes) -> bytes:
    """Quantise the matrix products of `graph`, with separate activation scales for each token.

    Ordinary dynamic quantisation uses one scale for a whole call, so an asset's diagnosis would depend on the other
    assets and ticks in that call.
    """
    import_onnxruntime()
    # This import calls `basicConfig`, which enables every library's log output, unless the root logger has a handler.
    logging.root.addHandler(null_handler := logging.NullHandler())
    try:
        from onnxruntime.quantization import matmul_nbits_quantizer as library
    finally:
        logging.root.removeHandler(null_handler)
    quantiser = library.MatMulNBitsQuantizer(
        onnx.load_from_string(graph),
        bits=8,
        block_size=QUANTISATION_BLOCK_SIZE,
        is_symmetric=True,
        accuracy_level=INT8_ACCURACY_LEVEL,
    )
    quantiser.process()
    return quantiser.model.model.SerializeToString()


def export_fusion_network(network: FusionNetwork, sensor_count: int, precision: Precision = "fp32") -> bytes:
    """Return an ONNX graph that accepts any number of ticks and assets."""
    example = (
        torch.zeros(3, 2, sensor_count, FEATURE_COUNT),
        torch.ones(3, 2, sensor_count, CONTEXT_COLUMN_COUNT),
        network.create_state(2),
    )
    tick = torch.export.Dim("tick")
    asset = torch.export.Dim("asset")
    shapes: DynamicShapes = ({0: tick, 1: asset}, {0: tick, 1: asset}, {0: asset})
    graph = export_onnx(network, example, shapes, INPUT_NAMES, NetworkOutput._fields)
    return quantise_to_int8(graph) if precision == "int8" else graph


def export_onnx(
    network: torch.nn.Module,
    example: tuple[torch.Tensor, ...],
    shapes: DynamicShapes,
    input_names: Sequence[str],
    output_names: Sequence[str],
) -> bytes:
    # The exporter warns about its own internals, and about libraries that are not used here.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            example,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=shapes,
            opset_version=18,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # Up to version 2.14, torch gives an LSTM's outputs the example's length, which the optimiser would make constant.
    # The cloud image has torch 2.13.
    for node in dropwhile(lambda node: node.op_type != "LSTM", program.model.graph):
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    program.optimize()
    ClearMetadataAndDocStringPass()(program.model)  # The metadata holds stack traces with local paths.
    return program.model_proto.SerializeToString()
