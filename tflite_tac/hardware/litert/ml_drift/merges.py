"""What goes wrong when ML Drift runs several ops as one kernel, or drops one that does nothing."""

from collections.abc import Iterable

from tflite_tac.graph import Padding, Tensor
from tflite_tac.graph.ops import LAYERS, POOLS, REDUCTIONS, RESIZES, SLICES, OpTypes, group
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.terms import bhwc, is_vector
from tflite_tac.hardware.litert.ml_drift.layout import pads_only_the_image
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import PARTITION, Rules

rules = Rules()


SECOND_READER = "give the tensor a second GPU reader"


REACH = 6
"""How far a chain of ops is followed."""
# A pad value that stands for minus infinity, even in float16.
_NEVER_THE_MAXIMUM = -1e4


def _is_float_layer(node: Node | None) -> bool:
    """Whether its weights can absorb a neighbour. Quantized pointwise layers keep theirs."""
    if node is None or node.op.type not in LAYERS or node.output.is_quantized:
        return False
    if node.op.type == "BATCH_MATMUL":
        return node["right"].is_constant and node["right"].rank == 2
    weights = node["weights"]
    is_pointwise = node.op.type in ("CONV_2D", "FULLY_CONNECTED") and (
        weights.shape[1:-1] in ((), (1, 1))
    )
    return weights.is_constant and not (weights.is_quantized and is_pointwise)


def _scaled_input(node: Node | None) -> Tensor | None:
    """The runtime input of a float ADD or MUL by one constant for each channel, or for all."""
    if node is None or node.op.type not in ("ADD", "MUL") or node.output.dtype != "FLOAT32":
        return None
    runtime, constant = sorted((node["left"], node["right"]), key=lambda t: t.is_constant)
    if node.op.type == "ADD" and runtime is constant and not runtime.is_constant:
        return runtime  # The GPU turns x + x into x * 2.
    if runtime.is_constant or not constant.is_constant:
        return None
    return runtime if constant.elements == 1 or is_vector(constant.shape) else None


def never_written(node: Node, tensor: Tensor) -> str:
    return f"the GPU merges {node.op.type} with a neighbour, and never writes {tensor.name!r}"


@rules.hazard("ADD MUL", "merged-output", WRONG_OUTPUT, SECOND_READER, scope=PARTITION)
def merged_into_producer(node: Node, graph: DelegatedGraph) -> str | None:
    """It is folded into the float layer before it, whose result also leaves the GPU."""
    lost = source = _scaled_input(node)
    if lost is None or not graph.exports(lost):
        return None
    for _ in range(REACH):
        if source is None or len(graph.readers(source)) != 1:
            break
        producer = graph.producer(source)
        if producer is None or producer.op.activation:
            break
        if _is_float_layer(producer):
            return never_written(node, lost)
        source = _scaled_input(producer)
    return None


@rules.hazard("ADD MUL", "merged-output", WRONG_OUTPUT, SECOND_READER, scope=PARTITION)
def merged_into_reader(node: Node, graph: DelegatedGraph) -> str | None:
    """It is folded into the float layer after it, and its own result also leaves the GPU."""
    if not graph.exports(node.output):
        return None
    step: Node | None = node
    adds = False
    for _ in range(REACH):
        if step is None or _scaled_input(step) is None or step.op.activation:
            break
        adds |= step.op.type == "ADD"
        step = graph.only_reader(step.output)
        if step and _is_float_layer(step):
            return (
                None if adds and not _absorbs_addition(step) else never_written(node, node.output)
            )
    return None


def _absorbs_addition(layer: Node) -> bool:
    """Only a convolution that pads nothing does. FULLY_CONNECTED is one if it has several rows."""
    if layer.op.type == "FULLY_CONNECTED":
        return bhwc(layer["input"].shape)[1:3] != (1, 1)
    return layer.op.type == "CONV_2D" and (
        layer.options.get("padding") == Padding.VALID or layer["weights"].shape[1:3] == (1, 1)
    )


def _absorbs_padding(pad: Node, reader: Node) -> bool:
    if reader.op.type == "ADD":
        before, after = bhwc(pad["input"].shape), bhwc(pad.output.shape)
        appends = before[:3] == after[:3] and (pad["paddings"].ints() or ())[-2:-1] == (0,)
        return appends and before[3] % 4 == 0 and len(set(reader.runtime_inputs)) == 2
    is_convolution = reader.op.type in ("CONV_2D", "DEPTHWISE_CONV_2D") and _is_float_layer(reader)
    return pads_only_the_image(pad) and (is_convolution or reader.op.type in POOLS)


@rules.hazard(
    "PAD PADV2",
    "merged-padding",
    WRONG_OUTPUT,
    "use CONCATENATION with a constant",
    scope=PARTITION,
)
def merged_padding(node: Node, graph: DelegatedGraph) -> str | None:
    """Float padding is merged into the pool, convolution or ADD after it, which pads in another
    way; or the padded tensor also leaves the GPU."""
    reader = graph.only_reader(node.output)
    if reader is None or node.output.is_quantized or not _absorbs_padding(node, reader):
        return None
    if graph.exports(node.output):
        return never_written(node, node.output)
    if node["input"].shape == node.output.shape:
        return None
    difference = _how_it_pads(node, reader)
    return difference and f"the GPU merges the padding into {reader.op.type}, which {difference}"


def _how_it_pads(pad: Node, reader: Node) -> str | None:
    """How the reader's own padding differs from the op's, if it does."""
    stored = value.values() if (value := pad.get("value")) else None
    filler = 0.0 if stored is None else stored.flat[0].real
    if reader.op.type == "AVERAGE_POOL_2D":
        return "leaves padding out of the average"
    if reader.op.type == "MAX_POOL_2D":
        never_wins = filler <= 0 and pad.range_of(pad["input"]).low >= 0
        return None if never_wins or filler <= _NEVER_THE_MAXIMUM else "never picks padding"
    if reader.op.type == "ADD" and reader["left"].shape != reader["right"].shape:
        return "then can't broadcast"
    return "pads with 0" if filler else None


def _unchanged_input(node: Node | None) -> Tensor | None:
    """The input of a slice that the GPU drops because it cuts nothing."""
    if node is None or node.op.type not in SLICES or node.output.is_quantized:
        return None
    return node["input"] if node["input"].shape == node.output.shape else None


@rules.hazard(
    group(SLICES, RESIZES, "CONCATENATION"),
    "dropped-copy",
    WRONG_OUTPUT,
    "use RESHAPE instead",
    scope=PARTITION,
)
def dropped_copy(node: Node, graph: DelegatedGraph) -> str | None:
    """The op does nothing, and both its input and its output leave the GPU. For a CONCATENATION,
    the input is enough."""
    source = node["input"]
    if source.shape != node.output.shape or not graph.exports(source):
        return None
    if node.op.type != "CONCATENATION" and not graph.exports(node.output):
        return None
    if graph.producer(source) is None or node.output.is_quantized:
        return None
    return f"the GPU drops this {node.op.type}, which does nothing, and loses one of two results"


@rules.hazard(SLICES, "dropped-copy", LOAD_FAILURE, "use RESHAPE instead", scope=PARTITION)
def dropped_copy_read_twice(node: Node, graph: DelegatedGraph) -> str | None:
    """The op does nothing, and one op reads both its output and its input, or a second copy."""
    source = _unchanged_input(node)
    for position in graph.readers(node.output) if source else ():
        for other in graph.subgraph.ops[position].present_inputs[:REACH]:
            if other is not node.output and source in (
                other,
                _unchanged_input(graph.producer(other)),
            ):
                return f"the GPU drops this {node.op.type}, and then can't read its input twice"
    return None


def _chain(first: Node, graph: DelegatedGraph, *steps: OpTypes) -> list[Node] | None:
    """The op, then the only reader of each result, if they have these types and nothing between."""
    chain = [first]
    for types in steps:
        last = chain[-1]
        reader = graph.only_reader(last.output)
        if reader is None or reader.op.type not in group(types):
            return None
        if last.op.activation or last.output.is_quantized:
            return None
        chain.append(reader)
    return chain


def _first_export(node: Node, inner: Iterable[Node], graph: DelegatedGraph) -> str | None:
    lost = (step.output for step in inner if graph.exports(step.output))
    return next((never_written(node, tensor) for tensor in lost), None)


def _reads(node: Node, *tensors: Tensor) -> bool:
    return set(node.present_inputs) == set(tensors)


def _scalar(node: Node) -> float | None:
    """The value of its constant input, if that has one element."""
    for tensor in node.present_inputs:
        if tensor.elements == 1 and (values := tensor.values()) is not None:
            return float(values.flat[0].real)
    return None


@rules.hazard("ADD", "merged-output", WRONG_OUTPUT, SECOND_READER, scope=PARTITION)
def added_then_reduced(node: Node, graph: DelegatedGraph) -> str | None:
    """It adds two runtime tensors of one shape for a reduction, and the sum also leaves the GPU."""
    left, right = node["left"], node["right"]
    if left is right or left.is_constant or right.is_constant or left.shape != right.shape:
        return None
    if graph.exports(node.output) and _chain(node, graph, REDUCTIONS):
        return never_written(node, node.output)
    return None


@rules.hazard("EXP", "merged-output", WRONG_OUTPUT, SECOND_READER, scope=PARTITION)
def mish(node: Node, graph: DelegatedGraph) -> str | None:
    """It begins x * TANH(LOG(EXP(x) + 1)), and a value on the way also leaves the GPU."""
    chain = _chain(node, graph, "ADD", "LOG", "TANH", "MUL")
    if chain and _scalar(chain[1]) == 1 and _reads(chain[-1], node["input"], chain[-2].output):
        return _first_export(node, chain[:-1], graph)
    return None


def _averages_last_axis(mean: Node) -> bool:
    return mean["axes"].ints() in ((-1,), (mean["input"].rank - 1,))


@rules.hazard("MEAN", "merged-output", WRONG_OUTPUT, SECOND_READER, scope=PARTITION)
def normalization(node: Node, graph: DelegatedGraph) -> str | None:
    """It begins d * RSQRT(MEAN(d * d) + epsilon) with d = x - MEAN(x) over the last axis, and a
    value on the way also leaves the GPU."""
    head = _chain(node, graph, "SUB")
    if not head or head[1]["left"] is not node["input"] or not _averages_last_axis(node):
        return None
    centred = head[1].output
    readers = graph.readers(centred)
    square = graph.node(readers[0]) if len(readers) == 2 else None
    if not square or square.op.type not in ("MUL", "SQUARE") or not _reads(square, centred):
        return None
    tail = _chain(square, graph, "MEAN", "ADD", "RSQRT", "MUL")
    if not tail or not _averages_last_axis(tail[1]) or _scalar(tail[2]) is None:
        return None
    if head[1].op.activation or not _reads(tail[-1], centred, tail[-2].output):
        return None
    return _first_export(node, head + tail[:-1], graph)
