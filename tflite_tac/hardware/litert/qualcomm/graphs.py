"""What goes wrong between LiteRT and its plugin, in a whole model or at a partition's edge."""

from collections.abc import Iterator

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.placeholders import has_placeholder
from tflite_tac.analysis.propagation import proven_shapes
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.facts import callers, reducer_bodies, shielded_subgraphs
from tflite_tac.graph.ops import group
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.loading import prepared
from tflite_tac.hardware.litert.qualcomm.kernels import MAX_RANK
from tflite_tac.hardware.litert.qualcomm.requirements import is_open
from tflite_tac.hardware.litert.qualcomm.windows import strides_of, window_of
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import EVERY_OP, PARTITION, SUBGRAPH, Found, Rules
from tflite_tac.serde.options import read_attributes

rules = Rules()

READ_INPUTS_WRONGLY = group("RESHAPE RESIZE_BILINEAR CONV_2D")
_KNOWN_TYPES = group(
    "BOOL INT2 INT4 INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64 FLOAT16 FLOAT32 FLOAT64"
)
# LiteRT can't load or store a model that has these, so it is no use to hide them from the plugin.
_VARIABLE, _SPARSE = "a variable tensor", "sparse weights"
_IN_BLOCKS = "weights that are quantized in blocks"
_UNREADABLE = _VARIABLE, _SPARSE, _IN_BLOCKS
_NORMS = group("composite:odml.rms_norm composite:odml.group_norm composite:odml.l2_norm")


@rules.hazard(
    EVERY_OP,
    "npu-unknown-tensor",
    LOAD_FAILURE,
    "split the model, and compile only its other pieces for the NPU",
    scope=SUBGRAPH,
)
def unknown_tensors(graph: DelegatedGraph) -> Iterator[Found]:
    """Some op, even a refused one, has a variable, a string, a complex number, a resource, or
    weights that are sparse or quantized in blocks."""
    ops = graph.subgraph.ops
    causes = {i: why for i, op in enumerate(ops) for t in op.tensors if (why := unknown_tensor(t))}
    if causes and graph.index in shielded_subgraphs(graph.model):
        causes = {i: why for i, why in causes.items() if why in _UNREADABLE}
    if causes:
        first = min(causes)
        message = f"the plugin gives up on the whole model, since {ops[first].label} has "
        yield Found(message + causes[first], causes, causes)


def unknown_tensor(tensor: Tensor) -> str | None:
    """What it is, if the plugin can't read it."""
    if tensor.is_variable:
        return _VARIABLE
    if tensor.sparsity:
        return _SPARSE
    if tensor.quantization and tensor.quantization.details:
        return _IN_BLOCKS
    return None if tensor.dtype in _KNOWN_TYPES else f"a {tensor.dtype} tensor"


@rules.hazard(
    EVERY_OP,
    "npu-constant-partition",
    LOAD_FAILURE,
    "fold these ops into a constant",
    scope=SUBGRAPH,
)
def constant_partitions(graph: DelegatedGraph) -> Iterator[Found]:
    """A partition reads nothing but constants, as when a refused op has float16 weights."""
    ops, producers = graph.subgraph.ops, graph.subgraph.producers
    for first in () if graph.is_one_kernel else sorted(graph.taken):
        if first - 1 not in graph.taken:
            end = first
            while end in graph.taken and all(
                t.is_constant or producers.get(t, -1) >= first for t in ops[end].present_inputs
            ):
                end += 1
            if end not in graph.taken:
                run = range(first, end)
                yield Found("a partition with no input does not compile", run, run)


@rules.hazard(
    EVERY_OP,
    "npu-resizable",
    WRONG_OUTPUT,
    "fix the sizes with --input-shape",
    scope=SUBGRAPH,
    evidence="read in the plugin's source, not run",
)
def resizable_sizes(graph: DelegatedGraph) -> Iterator[Found]:
    """A size is marked as resizable and is not 1, or depends on the data. A 1 counts too if an
    input has it behind the batch, since that stands for a size that the app must give."""
    subgraph = graph.subgraph
    entries = (graph.model.subgraphs[index] for index in graph.model.entry_subgraphs)
    needs_size = any(has_placeholder(tensor) for each in entries for tensor in each.inputs)
    never_is_1 = needs_size or bool(prepared(subgraph).causes)
    wrong = [
        at
        for at in graph.taken
        for tensor in subgraph.ops[at].tensors
        if tensor.is_resizable and (min(dims(tensor)) < -1 or never_is_1)
    ]
    if wrong:
        yield Found("the plugin compiles each resizable size as 1", {*wrong}, wrong)


@rules.hazard(
    EVERY_OP,
    "npu-stored-shape",
    LOAD_FAILURE,
    "store the shapes with --static-shapes",
    scope=SUBGRAPH,
)
def stored_shapes(graph: DelegatedGraph) -> Iterator[Found]:
    """The file leaves a tensor's shape open, and what it stores is not what a run gives."""
    ops = graph.subgraph.ops
    doubtful = [(at, t) for at in sorted(graph.taken) for t in ops[at].tensors if is_open(t)]
    real = proven_shapes(graph.model) if doubtful else {}
    if wrong := [(at, t) for at, t in doubtful if real.get(t, t.shape) != t.shape]:
        tensor, positions = wrong[0][1], {at for at, _ in wrong}
        message = f"the plugin compiles for {list(tensor.shape)}, and gets {list(real[tensor])}"
        yield Found(message, positions, positions)


@rules.hazard(
    EVERY_OP,
    "npu-unread-result",
    LOAD_FAILURE,
    "remove the op, or use a slice for each result that is read",
    scope=PARTITION,
    evidence="the compiled graph has that output; that the call fails is read in the source",
)
def unread_result(node: Node, graph: DelegatedGraph) -> str | None:
    """Nothing reads one of its outputs."""
    if graph.is_one_kernel or not any(map(graph.subgraph.is_unread, node.op.outputs)):
        return None
    return "the compiled graph gets an output for which LiteRT has no buffer"


@rules.hazard(EVERY_OP, "npu-inlined-result", LOAD_FAILURE, "inline the composite", scope=SUBGRAPH)
def inlined_results(graph: DelegatedGraph) -> Iterator[Found]:
    """LiteRT inlines a composite, and nothing reads a result of one of its ops."""
    subgraph = graph.subgraph
    for at in subgraph.positions_of({"STABLEHLO_COMPOSITE"}):
        op = subgraph.ops[at]
        for body in () if op.key in _NORMS else op.called_subgraphs:
            inner = graph.model.subgraphs[body]
            pairs = zip(inner.outputs, op.outputs, strict=False)
            used = {*inner.readers, *(own for own, outer in pairs if not subgraph.is_unread(outer))}
            if not used.issuperset(inner.producers):
                yield Found("LiteRT crashes when it stores the compiled model", [at], [at])


@rules.hazard(
    "CALL_ONCE",
    "npu-dropped-initializer",
    LOAD_FAILURE,
    "call it through an IF, from a subgraph of its own",
    scope=SUBGRAPH,
)
def initializers(graph: DelegatedGraph) -> Iterator[Found]:
    """It is in a composite, or beside other ops. LiteRT removes each op without operands from a
    subgraph that it has cut a partition from, or has inlined a composite in."""
    if positions := dropped_initializers(graph.model, graph.index):
        yield Found("LiteRT drops it, so that the state is never set up", positions, positions)


def dropped_initializers(model: Model, index: int) -> list[int]:
    subgraph = model.subgraphs[index]
    positions = list(subgraph.positions_of({"CALL_ONCE"}))
    is_safe = not positions or (len(subgraph.ops) == 1 and index not in shielded_subgraphs(model))
    return [] if is_safe else positions


@rules.hazard(
    EVERY_OP, "npu-renumbered-subgraph", LOAD_FAILURE, "put its body last", scope=SUBGRAPH
)
def renumbered_subgraphs(graph: DelegatedGraph) -> Iterator[Found]:
    """A composite's body comes before a subgraph that another op calls, such as a loop."""
    subgraph, model = graph.subgraph, graph.model
    if not (composites := subgraph.positions_of({"STABLEHLO_COMPOSITE"})):
        return
    last = _last_numbered(model)
    early = [at for at in composites if min(subgraph.ops[at].called_subgraphs, default=last) < last]
    if early and graph.index not in shielded_subgraphs(model):
        message = "LiteRT drops the composite's body, and later subgraphs are called by old numbers"
        yield Found(message, early, early)


def _last_numbered(model: Model) -> int:
    calls = (op for each in callers(model) for op in each.ops if op.type != "STABLEHLO_COMPOSITE")
    return max((index for op in calls for index in op.called_subgraphs), default=0)


@rules.hazard(
    EVERY_OP,
    "npu-compiled-body",
    LOAD_FAILURE,
    "use the op's StableHLO form, which the plugin refuses",
    scope=SUBGRAPH,
    evidence="the body is compiled; that its caller then fails is read in the source",
)
def compiled_bodies(graph: DelegatedGraph) -> Iterator[Found]:
    """It is the body of a window reduction or a StableHLO scatter, as from PyTorch's MaxPool3d. The
    CPU's kernel never runs that body, and only looks which op is in it."""
    if graph.taken and graph.index in reducer_bodies(graph.model):
        message = "the plugin compiles it, and its caller no longer knows which op it was"
        yield Found(message, graph.taken, sorted(graph.taken))


@rules.hazard(_NORMS, "npu-norm-axes", WRONG_OUTPUT, "inline the composite", scope=SUBGRAPH)
def norm_axes(graph: DelegatedGraph) -> Iterator[Found]:
    """Its body takes its statistics over other values than the plugin does, which goes by the last
    axis and `num_groups` alone, as for a group norm of one group. Or it states no `epsilon`."""
    for at in graph.subgraph.positions_of({"STABLEHLO_COMPOSITE"}):
        if not (node := graph.node(at)) or node.key not in _NORMS or not node["input"].elements:
            continue
        attributes, source = (
            read_attributes(node.options.get("composite_attributes", b"")),
            node["input"],
        )
        groups = attributes.get("num_groups", 1) if "group" in node.key else 1
        rows = source.elements // max(source.shape[-1:], default=1)
        count = rows if groups == 1 or not isinstance(groups, int) else source.shape[0] * groups
        bodies = (graph.model.subgraphs[body] for body in node.op.called_subgraphs)
        totals = [op.outputs[0].elements for body in bodies for op in body.ops_of({"MEAN", "SUM"})]
        if attributes.get("epsilon") is None:
            yield Found("it states no epsilon, which the plugin takes for 0", [at], [at])
        elif totals and min(totals) != count:
            yield Found(f"the plugin normalizes {count} parts, not {min(totals)}", [at], [at])


@rules.hazard(
    READ_INPUTS_WRONGLY,
    "npu-partition-input",
    WRONG_OUTPUT,
    "put another op first",
    scope=PARTITION,
)
def partition_input(node: Node, graph: DelegatedGraph) -> str | None:
    """It reads a partition's quantized input. It is a RESHAPE that lowers a rank of 5 in a signed
    type, a RESIZE_BILINEAR by 4, or a UINT8 CONV_2D of 1x1 with a stride of 2."""
    source, producers = node["input"], graph.subgraph.producers
    if node.key == "RESHAPE":
        is_wrong = source.dtype != "UINT8" and source.rank == MAX_RANK > node.output.rank
    elif node.key == "CONV_2D":
        is_wrong = (source.dtype, window_of(node.op), strides_of(node.op)) == (
            "UINT8",
            (1, 1),
            (2, 2),
        )
    else:
        is_wrong = tuple(4 * size for size in source.shape[2:3]) == node.output.shape[2:3]
    if not is_wrong or not source.is_quantized or source.is_constant or graph.is_one_kernel:
        return None
    between = range(producers.get(source, -1), producers[node.output])
    return None if graph.taken.issuperset(between) else "it may misread the partition's input"
