"""Accepted elementwise ops that go wrong."""

from tflite_tac.hardware.gpu.elementwise_rules import reads_as_float
from tflite_tac.hardware.gpu.forms import BINARY
from tflite_tac.hardware.gpu.node import Node, bhwc, right_aligned
from tflite_tac.hardware.gpu.rulebook import LITERT, hazard


@hazard(
    LITERT,
    BINARY,
    "low-rank-integer-constant",
    "wrong-output",
    way_out="give the constant the output's rank",
)
def low_rank_integer_constant(node: Node) -> str | None:
    """An integer constant of lower rank than the output is laid along the wrong axes."""
    for tensor in (node["left"], node["right"]):
        if not tensor.is_constant or reads_as_float(tensor):
            continue
        if bhwc(tensor.shape) != bhwc(right_aligned(tensor.shape, node.output.rank)):
            return f"the GPU broadcasts {tensor.dtype} constant {list(tensor.shape)} wrongly"
    return None
