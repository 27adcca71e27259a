"""What goes wrong when ML Drift merges an op into a neighbour, or drops one that does nothing."""

from functools import partial

from tflite_tac.graph import Padding, Tensor
from tflite_tac.hardware.gpu.forms import POOLS, RESIZES
from tflite_tac.hardware.gpu.layout_hazards import pads_only_the_image
from tflite_tac.hardware.gpu.node import Node, bhwc, is_vector
from tflite_tac.hardware.gpu.partition import Partition
from tflite_tac.hardware.gpu.rulebook import among_neighbours
from tflite_tac.hardware.gpu.signs import REACH, is_never_negative

_LAYERS = "CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED BATCH_MATMUL"
_SLICES = "SLICE STRIDED_SLICE"
# A pad value that stands for minus infinity, even in float16.
_NEVER_THE_MAXIMUM = -1e4

loses_output = partial(
    among_neighbours,
    kind="merged-output",
    effect="wrong-output",
    way_out="give the tensor a second GPU reader",
)


def activation(node: Node) -> int:
    return int(node.options.get("fused_activation_function", 0))


def _is_float_layer(node: Node | None) -> bool:
    """Whether its weights can absorb a neighbour. Quantized pointwise layers keep theirs."""
    if node is None or node.op.type not in _LAYERS.split() or node.output.is_quantized:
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


@loses_output("ADD MUL")
def merged_into_producer(node: Node, partition: Partition) -> str | None:
    """It is folded into the float layer before it, whose result also leaves the GPU."""
    lost = source = _scaled_input(node)
    if lost is None or not partition.exports(lost):
        return None
    for _ in range(REACH):
        if source is None or len(partition.readers(source)) != 1:
            break
        producer = partition.producer(source)
        if producer is None or activation(producer):
            break
        if _is_float_layer(producer):
            return never_written(node, lost)
        source = _scaled_input(producer)
    return None


@loses_output("ADD MUL")
def merged_into_reader(node: Node, partition: Partition) -> str | None:
    """It is folded into the float layer after it, and its own result also leaves the GPU."""
    if not partition.exports(node.output):
        return None
    step: Node | None = node
    adds = False
    for _ in range(REACH):
        if step is None or _scaled_input(step) is None or activation(step):
            break
        adds |= step.op.type == "ADD"
        step = partition.only_reader(step.output)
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
    return pads_only_the_image(pad) and (is_convolution or reader.op.type in POOLS.split())


@among_neighbours(
    "PAD PADV2", "merged-padding", "wrong-output", "use CONCATENATION with a constant"
)
def merged_padding(node: Node, partition: Partition) -> str | None:
    """Float padding is merged into the pool, convolution or ADD after it, which pads in another
    way; or the padded tensor also leaves the GPU."""
    reader = partition.only_reader(node.output)
    if reader is None or node.output.is_quantized or not _absorbs_padding(node, reader):
        return None
    if partition.exports(node.output):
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
        never_wins = filler <= 0 and is_never_negative(pad["input"], pad.subgraph)
        return None if never_wins or filler <= _NEVER_THE_MAXIMUM else "never picks padding"
    if reader.op.type == "ADD" and reader["left"].shape != reader["right"].shape:
        return "then can't broadcast"
    return "pads with 0" if filler else None


def _unchanged_input(node: Node | None) -> Tensor | None:
    """The input of a slice that the GPU drops because it cuts nothing."""
    if node is None or node.op.type not in _SLICES.split() or node.output.is_quantized:
        return None
    return node["input"] if node["input"].shape == node.output.shape else None


@among_neighbours(
    f"{_SLICES} {RESIZES} CONCATENATION", "dropped-copy", "wrong-output", "use RESHAPE instead"
)
def dropped_copy(node: Node, partition: Partition) -> str | None:
    """The op does nothing, and both its input and its output leave the GPU. For a CONCATENATION,
    the input is enough."""
    source = node["input"]
    if source.shape != node.output.shape or not partition.exports(source):
        return None
    if node.op.type != "CONCATENATION" and not partition.exports(node.output):
        return None
    if partition.producer(source) is None or node.output.is_quantized:
        return None
    return f"the GPU drops this {node.op.type}, which does nothing, and loses one of two results"


@among_neighbours(_SLICES, "dropped-copy", "load-failure", "use RESHAPE instead")
def dropped_copy_read_twice(node: Node, partition: Partition) -> str | None:
    """The op does nothing, and one op reads both its output and its input, or a second copy."""
    source = _unchanged_input(node)
    for position in partition.readers(node.output) if source else ():
        for other in partition.subgraph.ops[position].present_inputs[:REACH]:
            if other is not node.output and source in (
                other,
                _unchanged_input(partition.producer(other)),
            ):
                return f"the GPU drops this {node.op.type}, and then can't read its input twice"
    return None
