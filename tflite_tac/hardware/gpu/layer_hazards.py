"""Accepted convolutions, matrix products and other layers that go wrong."""

from tflite_tac.hardware.gpu.node import Node
from tflite_tac.hardware.gpu.rulebook import LITERT, hazard


@hazard(
    LITERT,
    "FULLY_CONNECTED",
    "fully-connected-flatten",
    "wrong-output",
    way_out="RESHAPE the input to rank 2 first",
)
def implicit_flatten(node: Node) -> str | None:
    """The weights are wider or narrower than the input's last axis."""
    weights, shape = node["weights"].shape, node["input"].shape
    if weights[-1:] == shape[-1:]:
        return None
    return f"the GPU does not flatten input {list(shape)} for weights {list(weights)}"
