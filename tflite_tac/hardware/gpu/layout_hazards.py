"""Accepted ops that move, cut or index data wrongly."""

from tflite_tac.hardware.gpu.forms import PADS
from tflite_tac.hardware.gpu.node import Node
from tflite_tac.hardware.gpu.rulebook import BOTH, SEEN, hazard


@hazard(
    BOTH,
    PADS,
    "pad-rank-3",
    "wrong-output",
    way_out="RESHAPE to rank 4, pad, and RESHAPE back",
    evidence=f"{SEEN}, and reported on phones",
)
def pad_rank_3(node: Node) -> str | None:
    """The input has rank 3."""
    if node["input"].rank != 3:
        return None
    return "at rank 3 the GPU pads the wrong axes"
