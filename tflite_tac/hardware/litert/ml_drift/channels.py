"""The GPU rounds the last axis up to a multiple of 4, and computes on the added values too.

They start as 0. Ops that sum over the axis multiply them by 0, which is no help if they have
become infinite or NaN.
"""

from tflite_tac.graph import Tensor
from tflite_tac.graph.ops import LAYERS, POOLS, RELUS, RESIZES, group
from tflite_tac.hardware.device import WRONG_OUTPUT
from tflite_tac.hardware.litert.common.terms import bhwc
from tflite_tac.hardware.litert.ml_drift.merges import REACH
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import PARTITION, Rules

rules = Rules()

_SUMS_CHANNELS = LAYERS - {"DEPTHWISE_CONV_2D"}
_SUMS = ("SUM", "MEAN", "REDUCE_PROD")
_MAKES_ZERO = group(LAYERS, "RESHAPE TRANSPOSE")
_KEEPS_ZERO = group(RELUS, POOLS, RESIZES, "ABS NEG SQUARE SQRT TANH SIN GELU HARD_SWISH")
_KEEPS_INFINITY = group(RESIZES, "ADD SUB MUL DIV ABS NEG SQUARE AVERAGE_POOL_2D DEPTHWISE_CONV_2D")
_MOST_READERS = 16


def _channels(tensor: Tensor) -> int:
    return bhwc(tensor.shape)[3]


def _keeps_channels(node: Node) -> bool:
    """Whether it transposes or sums the other axes, so that the added values go along."""
    if node.op.type == "TRANSPOSE":
        return (node["permutation"].ints() or ())[-1:] == (node.output.rank - 1,)
    return node.op.type in _SUMS and _channels(node["input"]) == _channels(node.output) > 1


def _is_padded_with_zeros(tensor: Tensor, graph: DelegatedGraph, reach: int = REACH) -> bool:
    """False where that can't be shown."""
    node = graph.producer(tensor)
    if node is None or (node.op.type in _MAKES_ZERO and not _keeps_channels(node)):
        return True
    if not reach:
        return False
    if node.op.type in _KEEPS_ZERO or _keeps_channels(node):
        return _is_padded_with_zeros(node["input"], graph, reach - 1)
    if node.op.type not in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"):
        return False
    zeros = (_reads_zeros(node, side, graph, reach - 1) for side in ("left", "right"))
    return any(zeros) if node.op.type == "MUL" else all(zeros)


def _reads_zeros(node: Node, side: str, graph: DelegatedGraph, reach: int = REACH) -> bool:
    """An operand that is broadcast along the last axis is repeated over the added values too."""
    operand = node[side]
    if operand.is_constant:
        return operand.shape[-1:] > (1,)
    is_broadcast = _channels(operand) != _channels(node.output)
    return not is_broadcast and _is_padded_with_zeros(operand, graph, reach)


def _summing_reader(tensor: Tensor, graph: DelegatedGraph) -> Node | None:
    """An op that sums over the last axis of the tensor, or of what is made from it."""
    pending = graph.readers(tensor)[:_MOST_READERS]
    tainted = {tensor}
    for position in pending:
        node = graph.node(position)
        if node is None:
            continue
        if _sums_channels(node, tainted):
            return node
        carries = node.op.type in _KEEPS_INFINITY or _keeps_channels(node)
        if carries and not node.op.activation and _channels(node.output) == _channels(tensor):
            tainted.add(node.output)
            pending += graph.readers(node.output)[: _MOST_READERS - len(pending)]
    return None


def _sums_channels(node: Node, tainted: set[Tensor]) -> bool:
    if node.op.type == "BATCH_MATMUL":
        return node["left"] in tainted and not node.options.get("adj_x")
    if node.op.type in _SUMS_CHANNELS:
        return node["input"] in tainted
    if node.op.type not in _SUMS or node["input"].rank < 2:
        return False
    return not {-1, node["input"].rank - 1}.isdisjoint(node["axes"].ints() or ())


@rules.hazard(
    "LOG RSQRT DIV",
    "infinite-channels",
    WRONG_OUTPUT,
    "take the MAXIMUM with a tiny scalar first, or multiply by a constant's inverse",
    scope=PARTITION,
)
def infinite_channels(node: Node, graph: DelegatedGraph) -> str | None:
    """The last axis is no multiple of 4, so the GPU also takes the LOG of 0 or divides by 0, and a
    convolution, matrix product or sum then reads along that axis."""
    size = _channels(node.output)
    if size % 4 == 0 or node.output.is_quantized or "FLOAT" not in node.output.dtype:
        return None
    if node.op.type == "DIV":
        meets_zero = not node.op.activation and _reads_zeros(node, "right", graph)
    else:
        meets_zero = _is_padded_with_zeros(node["input"], graph)
    reader = _summing_reader(node.output, graph) if meets_zero else None
    if reader is None:
        return None
    return (
        f"the GPU pads a last axis of size {size} with 0, which {node.op.type} makes infinite, "
        f"so {reader.op.type} gives NaN"
    )
