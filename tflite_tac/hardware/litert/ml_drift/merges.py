"""What goes wrong when ML Drift runs several ops as one kernel, or drops one that does nothing.

`passes` and `fusions` find these in the whole partition, and name the op to blame.
"""

from tflite_tac.graph.ops import ARITHMETIC, LAYERS, REDUCTIONS, RESIZES, SLICES, group
from tflite_tac.hardware.device import FLOAT16, LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.ml_drift.fusions import compiled
from tflite_tac.hardware.litert.ml_drift.program import SPLITS
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import PARTITION, Rules

rules = Rules()

_PADDING = "PAD PADV2 CONCATENATION PACK"
_NEGATE_TWICE = "put two NEGs between the ops"
_CONVERTS_INPUT = group(LAYERS, REDUCTIONS, "CAST RESHAPE")
_AS_SLICES = "take each part with a SLICE"


def _fault(node: Node, graph: DelegatedGraph, cause: str) -> str | None:
    return graph.analysis(compiled).faults.get((node.op, cause))


@rules.hazard(
    "ADD ADD_N MUL EXP MEAN SQUARE", "merged-output", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION
)
def merged_output(node: Node, graph: DelegatedGraph) -> str | None:
    """The op is merged with its neighbours, and a tensor between them also leaves the GPU. That
    happens to an ADD or MUL by a constant beside a float layer, to an ADD before a reduction, to
    x * TANH(LOG(EXP(x) + 1)), and to a layer normalization."""
    return _fault(node, graph, "merged")


@rules.hazard("ADD ADD_N", "merged-extreme", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION)
def merged_extreme(node: Node, graph: DelegatedGraph) -> str | None:
    """It adds two runtime tensors of one shape for a REDUCE_MAX or REDUCE_MIN alone. The merged
    kernel takes the first value of one of them for a candidate."""
    return _fault(node, graph, "extreme")


@rules.hazard("MUL", "merged-correlation", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION)
def merged_correlation(node: Node, graph: DelegatedGraph) -> str | None:
    """Several runs of SLICE, MUL and a SUM or MEAN of the channels end in one CONCATENATION. The
    GPU takes them for a correlation, though they slice other channels or other tensors, multiply
    by a tensor that is computed later, or have further readers."""
    return _fault(node, graph, "correlation")


@rules.hazard("ADD MUL", "merged-factors", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION)
def merged_factors(node: Node, graph: DelegatedGraph) -> str | None:
    """Its constant vector is folded into a layer whose weights have fewer channels: a grouped
    convolution, or a layer with one channel that the op broadcasts."""
    return _fault(node, graph, "factors")


@rules.hazard(_PADDING, "merged-padding", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION)
def merged_padding(node: Node, graph: DelegatedGraph) -> str | None:
    """Float padding is merged into the pool, convolution or ADD after it, which pads in another
    way; or the padded tensor also leaves the GPU. Joining a constant of zeros counts as padding."""
    return _fault(node, graph, "padding")


@rules.hazard(
    group(SLICES, RESIZES, "ADD CONCATENATION PACK"),
    "dropped-copy",
    WRONG_OUTPUT,
    "use RESHAPE instead",
    scope=PARTITION,
)
def dropped_copy(node: Node, graph: DelegatedGraph) -> str | None:
    """The op does nothing, and is the only GPU reader of an input that also leaves the GPU. For a
    slice, its output must leave too."""
    return _fault(node, graph, "dropped")


@rules.hazard(
    group(SLICES, "PAD PADV2"), "dropped-copy", LOAD_FAILURE, "use RESHAPE instead", scope=PARTITION
)
def dropped_copy_read_twice(node: Node, graph: DelegatedGraph) -> str | None:
    """The op does nothing, and one op reads both its output and its input, or a second copy."""
    return _fault(node, graph, "read twice")


@rules.hazard(SPLITS, "split-parts", WRONG_OUTPUT, _AS_SLICES, scope=PARTITION)
def split_parts(node: Node, graph: DelegatedGraph) -> str | None:
    """One op reads several parts. The GPU drops an ADD or a CONCATENATION that is their only
    reader. It also runs elementwise ops on the first part while it writes the others, as in
    GELU(a) * b."""
    return _fault(node, graph, "split")


@rules.hazard(SPLITS, "split-parts", LOAD_FAILURE, _AS_SLICES, scope=PARTITION)
def split_parts_in_a_batch(node: Node, graph: DelegatedGraph) -> str | None:
    """The same, where the dropped op restores the input's shape, or lengthens a first axis of
    size 1."""
    return _fault(node, graph, "unloadable split")


@rules.hazard(
    "CAST", "cast-output", WRONG_OUTPUT, _NEGATE_TWICE, scope=PARTITION, precision=FLOAT16
)
def cast_output(node: Node, graph: DelegatedGraph) -> str | None:
    """In float16, a CAST to FLOAT32 that leaves the GPU keeps that type. Most ops that read it on
    the GPU too are then built for float16."""
    if node.output.dtype != "FLOAT32" or not graph.exports(node.output):
        return None
    for reader in graph.analysis(compiled).readers(node.output):
        if reader.kind not in _CONVERTS_INPUT:
            return (
                f"{node.output.name!r} stays float32, which {reader.op.type} can't read in float16"
            )
    return None


@rules.hazard("CONCATENATION", "concatenate-nothing", WRONG_OUTPUT, "remove it", scope=PARTITION)
def single_input(node: Node, graph: DelegatedGraph) -> str | None:
    """There is one input, with a first axis of 1, and the GPU does not drop the op: that takes a
    producer on the GPU with no other reader."""
    return _fault(node, graph, "single input")


@rules.hazard(
    group(ARITHMETIC, "PRELU"),
    "many-constants",
    WRONG_OUTPUT,
    "GATHER every channel of the result, which ends the kernel",
    scope=PARTITION,
)
def many_constants(node: Node, graph: DelegatedGraph) -> str | None:
    """It is in a run of elementwise ops with more than 16 constant vectors, or 14 after a layer.
    The run becomes one kernel, and WebGPU gives a kernel 16 textures."""
    return _fault(node, graph, "textures")
