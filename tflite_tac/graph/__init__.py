"""A model as immutable Python objects, with no knowledge of the file format."""

from tflite_tac.graph.model import Metadata, Model, Signature, Subgraph
from tflite_tac.graph.op import NO_OPTIONS, Activation, Op, Options, Padding
from tflite_tac.graph.tensor import (
    Quantization,
    QuantizationDetails,
    SparseDimension,
    Sparsity,
    Tensor,
    constant,
)

__all__ = [
    "NO_OPTIONS",
    "Activation",
    "Metadata",
    "Model",
    "Op",
    "Options",
    "Padding",
    "Quantization",
    "QuantizationDetails",
    "Signature",
    "SparseDimension",
    "Sparsity",
    "Subgraph",
    "Tensor",
    "constant",
]
