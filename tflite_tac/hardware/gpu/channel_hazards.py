"""The GPU rounds the last axis up to a multiple of 4, and computes on the added values too.

They start as 0. Ops that sum over the axis multiply them by 0, which is no help if they have
become infinite or NaN.
"""

from tflite_tac.graph import Tensor
from tflite_tac.hardware.gpu.forms import POOLS, RELUS, RESIZES
from tflite_tac.hardware.gpu.merge_hazards import activation
from tflite_tac.hardware.gpu.node import Node, bhwc
from tflite_tac.hardware.gpu.partition import Partition
from tflite_tac.hardware.gpu.rulebook import among_neighbours
from tflite_tac.hardware.gpu.signs import REACH

_LAYERS = ("CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
_SUMS = ("SUM", "MEAN", "REDUCE_PROD")
_MAKES_ZERO = (*_LAYERS, "DEPTHWISE_CONV_2D", "RESHAPE", "TRANSPOSE")
_KEEPS_ZERO = f"{RELUS} {POOLS} {RESIZES} ABS NEG SQUARE SQRT TANH SIN GELU HARD_SWISH".split()
_KEEPS_INFINITY = (
    f"{RESIZES} ADD SUB MUL DIV ABS NEG SQUARE AVERAGE_POOL_2D DEPTHWISE_CONV_2D".split()
)
_MOST_READERS = 16


def _channels(tensor: Tensor) -> int:
    return bhwc(tensor.shape)[3]


def _keeps_channels(node: Node) -> bool:
    """Whether it transposes or sums the other axes, so that the added values go along."""
    if node.op.type == "TRANSPOSE":
        return (node["permutation"].ints() or ())[-1:] == (node.output.rank - 1,)
    return node.op.type in _SUMS and _channels(node["input"]) == _channels(node.output) > 1


def _is_padded_with_zeros(tensor: Tensor, partition: Partition, reach: int = REACH) -> bool:
    """False where that can't be shown."""
    node = partition.producer(tensor)
    if node is None or (node.op.type in _MAKES_ZERO and not _keeps_channels(node)):
        return True
    if not reach:
        return False
    if node.op.type in _KEEPS_ZERO or _keeps_channels(node):
        return _is_padded_with_zeros(node["input"], partition, reach - 1)
    if node.op.type not in ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"):
        return False
    zeros = (_reads_zeros(node, side, partition, reach - 1) for side in ("left", "right"))
    return any(zeros) if node.op.type == "MUL" else all(zeros)


def _reads_zeros(node: Node, side: str, partition: Partition, reach: int = REACH) -> bool:
    """An operand that is broadcast along the last axis is repeated over the added values too."""
    operand = node[side]
    if operand.is_constant:
        return operand.shape[-1:] > (1,)
    is_broadcast = _channels(operand) != _channels(node.output)
    return not is_broadcast and _is_padded_with_zeros(operand, partition, reach)


def _summing_reader(tensor: Tensor, partition: Partition) -> Node | None:
    """An op that sums over the last axis of the tensor, or of what is made from it."""
    pending = partition.readers(tensor)[:_MOST_READERS]
    tainted = {tensor}
    for position in pending:
        node = partition.node(position)
        if node is None:
            continue
        if _sums_channels(node, tainted):
            return node
        carries = node.op.type in _KEEPS_INFINITY or _keeps_channels(node)
        if carries and not activation(node) and _channels(node.output) == _channels(tensor):
            tainted.add(node.output)
            pending += partition.readers(node.output)[: _MOST_READERS - len(pending)]
    return None


def _sums_channels(node: Node, tainted: set[Tensor]) -> bool:
    if node.op.type == "BATCH_MATMUL":
        return node["left"] in tainted and not node.options.get("adj_x")
    if node.op.type in _LAYERS:
        return node["input"] in tainted
    if node.op.type not in _SUMS or node["input"].rank < 2:
        return False
    return not {-1, node["input"].rank - 1}.isdisjoint(node["axes"].ints() or ())


@among_neighbours(
    "LOG RSQRT DIV",
    "infinite-channels",
    "wrong-output",
    "take the MAXIMUM with a tiny scalar first, or multiply by a constant's inverse",
)
def infinite_channels(node: Node, partition: Partition) -> str | None:
    """The last axis is no multiple of 4, so the GPU also takes the LOG of 0 or divides by 0, and a
    convolution, matrix product or sum then reads along that axis."""
    size = _channels(node.output)
    if size % 4 == 0 or node.output.is_quantized or "FLOAT" not in node.output.dtype:
        return None
    if node.op.type == "DIV":
        meets_zero = not activation(node) and _reads_zeros(node, "right", partition)
    else:
        meets_zero = _is_padded_with_zeros(node["input"], partition)
    reader = _summing_reader(node.output, partition) if meets_zero else None
    if reader is None:
        return None
    return (
        f"the GPU pads a last axis of size {size} with 0, which {node.op.type} makes infinite, "
        f"so {reader.op.type} gives NaN"
    )
