"""Groups of ops that ML Drift runs as one kernel, which writes only the last result."""

from collections.abc import Iterable

from tflite_tac.graph import Tensor
from tflite_tac.hardware.gpu.forms import REDUCTIONS
from tflite_tac.hardware.gpu.merge_hazards import activation, loses_output, never_written
from tflite_tac.hardware.gpu.node import Node
from tflite_tac.hardware.gpu.partition import Partition


def _chain(first: Node, partition: Partition, *steps: str) -> list[Node] | None:
    """The op, then the only reader of each result, if they have these types and nothing between."""
    chain = [first]
    for types in steps:
        last = chain[-1]
        reader = partition.only_reader(last.output)
        if reader is None or reader.op.type not in types.split():
            return None
        if activation(last) or last.output.is_quantized:
            return None
        chain.append(reader)
    return chain


def _first_export(node: Node, inner: Iterable[Node], partition: Partition) -> str | None:
    lost = (step.output for step in inner if partition.exports(step.output))
    return next((never_written(node, tensor) for tensor in lost), None)


def _reads(node: Node, *tensors: Tensor) -> bool:
    return set(node.present_inputs) == set(tensors)


def _scalar(node: Node) -> float | None:
    """The value of its constant input, if that has one element."""
    for tensor in node.present_inputs:
        if tensor.elements == 1 and (values := tensor.values()) is not None:
            return float(values.flat[0].real)
    return None


@loses_output("ADD")
def added_then_reduced(node: Node, partition: Partition) -> str | None:
    """It adds two runtime tensors of one shape for a reduction, and the sum also leaves the GPU."""
    left, right = node["left"], node["right"]
    if left is right or left.is_constant or right.is_constant or left.shape != right.shape:
        return None
    if partition.exports(node.output) and _chain(node, partition, REDUCTIONS):
        return never_written(node, node.output)
    return None


@loses_output("EXP")
def mish(node: Node, partition: Partition) -> str | None:
    """It begins x * TANH(LOG(EXP(x) + 1)), and a value on the way also leaves the GPU."""
    chain = _chain(node, partition, "ADD", "LOG", "TANH", "MUL")
    if chain and _scalar(chain[1]) == 1 and _reads(chain[-1], node["input"], chain[-2].output):
        return _first_export(node, chain[:-1], partition)
    return None


def _averages_last_axis(mean: Node) -> bool:
    return mean["axes"].ints() in ((-1,), (mean["input"].rank - 1,))


@loses_output("MEAN")
def normalization(node: Node, partition: Partition) -> str | None:
    """It begins d * RSQRT(MEAN(d * d) + epsilon) with d = x - MEAN(x) over the last axis, and a
    value on the way also leaves the GPU."""
    head = _chain(node, partition, "SUB")
    if not head or head[1]["left"] is not node["input"] or not _averages_last_axis(node):
        return None
    centred = head[1].output
    readers = partition.readers(centred)
    square = partition.node(readers[0]) if len(readers) == 2 else None
    if not square or square.op.type not in ("MUL", "SQUARE") or not _reads(square, centred):
        return None
    tail = _chain(square, partition, "MEAN", "ADD", "RSQRT", "MUL")
    if not tail or not _averages_last_axis(tail[1]) or _scalar(tail[2]) is None:
        return None
    if activation(head[1]) or not _reads(tail[-1], centred, tail[-2].output):
        return None
    return _first_export(node, head + tail[:-1], partition)
