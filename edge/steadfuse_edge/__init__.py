"""Streaming logic on numpy and ONNX Runtime, without sockets, clocks or Redis."""

from steadfuse_edge.model import Model
from steadfuse_edge.stream import Stream, replay

__all__ = ["Model", "Stream", "replay"]
