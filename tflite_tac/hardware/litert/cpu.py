"""What goes wrong in LiteRT whatever the GPU does: mostly, what stops a model from loading."""

from collections.abc import Callable, Iterable, Iterator

from tflite_tac.analysis.overwrites import overwritten
from tflite_tac.graph import Model, Subgraph, Tensor
from tflite_tac.graph.builtin import OP_CODES
from tflite_tac.graph.facts import reducer_bodies
from tflite_tac.graph.tensor import BITS
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT, Hazard
from tflite_tac.hardware.float16.book import mask_rules
from tflite_tac.hardware.litert import scales
from tflite_tac.hardware.litert.cpu_kernels import CPU_KERNELS, CUSTOM_STUBS, RELEASE
from tflite_tac.hardware.node import DelegatedGraph, Node
from tflite_tac.hardware.rulebook import EVERY_OP, SUBGRAPH, Found, RuleBook, Rules

rules = Rules()


def _by_message(faults: Iterable[tuple[int, str]]) -> Iterator[Found]:
    ops: dict[str, list[int]] = {}
    for position, message in faults:
        ops.setdefault(message, []).append(position)
    return map(Found, ops, ops.values())


@rules.hazard(
    "CUSTOM",
    "flex-op",
    LOAD_FAILURE,
    "link the Flex delegate into the app, or convert with builtin ops only",
    scope=SUBGRAPH,
    certain=False,
)
def flex_ops(graph: DelegatedGraph) -> Iterator[Found]:
    """The op is one of TensorFlow's."""
    message = "Flex ops need TensorFlow's kernels, which a stock runtime lacks"
    return _by_message((at, message) for at, op in graph.without_kernel if op.is_flex)


@rules.hazard(
    "CUSTOM",
    "custom-op",
    LOAD_FAILURE,
    "register it, or replace it by builtin ops",
    scope=SUBGRAPH,
    certain=False,
)
def custom_ops(graph: DelegatedGraph) -> Iterator[Found]:
    """LiteRT does not know the custom op, or has only a stub of it and the CPU must run it."""
    return _by_message(
        (at, f"the model only loads if the app registers the custom op {op.custom_code!r}")
        for at, op in graph.without_kernel
        if op.type == "CUSTOM" and not op.is_flex
        if op.custom_code not in CUSTOM_STUBS or at in graph.taken
    )


@rules.hazard(
    EVERY_OP,
    "unknown-op",
    LOAD_FAILURE,
    "ship a runtime that knows the op",
    scope=SUBGRAPH,
    certain=False,
)
def unknown_ops(graph: DelegatedGraph) -> Iterator[Found]:
    """The op is newer than the runtime."""
    return _by_message(
        (at, f"op code {op.type.removeprefix('BUILTIN_')} is newer than LiteRT {RELEASE}")
        for at, op in graph.without_kernel
        if op.type.startswith("BUILTIN_")
    )


@rules.hazard(EVERY_OP, "scatter-body", LOAD_FAILURE, "use the op's StableHLO form", scope=SUBGRAPH)
def scatter_bodies(graph: DelegatedGraph) -> Iterator[Found]:
    """It is the body of a STABLEHLO_SCATTER and no StableHLO op, as from PyTorch's `index_add`."""
    ops = graph.subgraph.ops
    is_builtin = len(ops) == 1 and not ops[0].type.startswith("STABLEHLO_")
    if is_builtin and graph.index in reducer_bodies(graph.model, {"STABLEHLO_SCATTER"}):
        yield Found("the scatter's kernel knows only StableHLO ops in its body", [0], [0])


@rules.hazard(
    EVERY_OP, "op-version", LOAD_FAILURE, "convert with the runtime's own release", scope=SUBGRAPH
)
def unknown_versions(graph: DelegatedGraph) -> Iterator[Found]:
    """The runtime has no kernel for this version of the op. A delegate can't help, because every
    op is resolved before a delegate sees it."""
    return _by_message(
        (
            at,
            f"{op.type} has version {op.version}; LiteRT {graph.book.release or RELEASE} "
            f"has kernels for {kernel.lowest_version} to {kernel.highest_version}",
        )
        for at, op in graph.without_kernel
        if (kernel := graph.kernels.get(op.type))
    )


@rules.hazard(
    EVERY_OP, "missing-kernel", LOAD_FAILURE, "convert it to TFLite's own ops", scope=SUBGRAPH
)
def missing_kernels(graph: DelegatedGraph) -> Iterator[Found]:
    """The schema has the op, but the runtime has no kernel for it."""
    return _by_message(
        (at, f"LiteRT {RELEASE} has no kernel for {op.type}")
        for at, op in graph.without_kernel
        if op.type in OP_CODES and op.type != "CUSTOM" and op.type not in graph.kernels
    )


@rules.hazard(
    EVERY_OP,
    "bad-quantization",
    LOAD_FAILURE,
    "convert it again with a current converter",
    scope=SUBGRAPH,
)
def bad_quantization(graph: DelegatedGraph) -> Iterator[Found]:
    """A tensor's scales and zero points do not fit its shape."""
    quantized = [tensor for tensor in graph.subgraph.tensors if tensor.quantization]
    return _bad_tensors(graph.subgraph, quantized, _bad_quantization)


@rules.hazard(
    EVERY_OP, "bad-constant", LOAD_FAILURE, "the file is damaged; convert it again", scope=SUBGRAPH
)
def bad_constants(graph: DelegatedGraph) -> Iterator[Found]:
    """A constant has too few bytes."""
    constants = [tensor for tensor in graph.subgraph.tensors if tensor.data is not None]
    return _bad_tensors(graph.subgraph, constants, _bad_constant)


def _bad_tensors(
    subgraph: Subgraph, tensors: list[Tensor], check: Callable[[Tensor], str | None]
) -> Iterator[Found]:
    if found := [(tensor, fault) for tensor in tensors if (fault := check(tensor))]:
        tensor, fault = found[0]
        more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
        ops = {at for tensor, _ in found for at in subgraph.readers.get(tensor, ())}
        yield Found(f"tensor {tensor.name!r} {fault}{more}", ops)


def _bad_quantization(tensor: Tensor) -> str | None:
    quantization = tensor.quantization
    if quantization is None or quantization.details:
        return None
    scales, axis = len(quantization.scale), quantization.axis
    if len(quantization.zero_point) not in (1, scales):
        return f"has {scales} scales and {len(quantization.zero_point)} zero points"
    if axis < 0 or (tensor.shape and axis >= tensor.rank):
        return f"has rank {tensor.rank}, and is quantized along axis {axis}"
    if scales > 1 and tensor.shape and scales != tensor.shape[axis]:
        return f"has {scales} scales for an axis of size {tensor.shape[axis]}"
    return None


def _bad_constant(tensor: Tensor) -> str | None:
    if tensor.data is None or tensor.sparsity or tensor.dtype not in BITS:
        return None
    if len(tensor.data) < tensor.nbytes:
        return f"has {len(tensor.data):,} bytes, too few for its shape"
    return None


@rules.hazard(
    "ADD SUB MUL DIV DYNAMIC_UPDATE_SLICE",
    "overwritten-tensor",
    WRONG_OUTPUT,
    "give the op a copy of its input",
    scope=SUBGRAPH,
)
def overwritten_tensors(graph: DelegatedGraph) -> Iterator[Found]:
    """On the CPU, integer arithmetic works in place on the RESHAPE of an earlier result that a
    later op still reads. XNNPACK spares floats this."""
    subgraph = graph.subgraph

    def is_planned(position: int) -> bool:
        dtype = subgraph.ops[position].outputs[0].dtype
        return position in graph.taken and dtype in ("INT32", "INT64")

    if not any(tensor.dtype in ("INT32", "INT64") for tensor in subgraph.producers):
        return
    for op, views in overwritten(subgraph.ops, subgraph, is_planned).items():
        position = subgraph.producers[op.outputs[0]]
        for lost in views.values():
            if any(at > position and at in graph.taken for at in subgraph.readers[lost]):
                message = f"LiteRT lets {op.type} overwrite {lost.name!r}, which is read later"
                yield Found(message, [position])
                break


@rules.hazard(
    "IF", "repeated-output", WRONG_OUTPUT, "return a RESHAPE of it instead", scope=SUBGRAPH
)
def repeated_branch_outputs(graph: DelegatedGraph) -> Iterator[Found]:
    """A branch returns one computed tensor several times, and the IF fills only the last."""
    for position, op in enumerate(graph.subgraph.ops if graph.model.callees[graph.index] else ()):
        branches = op.called_subgraphs if op.type == "IF" else ()
        for branch in (graph.model.subgraphs[index] for index in branches):
            computed = [tensor for tensor in branch.outputs if tensor in branch.producers]
            if len(set(computed)) < len(computed):
                yield Found("a branch returns a tensor twice, and IF fills only one", [position])
                break


@rules.hazard(
    "DEQUANTIZE DENSIFY", "returned-weights", WRONG_OUTPUT, "store it as FLOAT32", scope=SUBGRAPH
)
def returned_weights(graph: DelegatedGraph) -> Iterator[Found]:
    """An output is a float16, INT8 or sparse constant, unpacked. XNNPACK takes it for weights and
    never fills it. Nor does the GPU fill one of float16."""
    for tensor in dict.fromkeys(graph.subgraph.outputs):
        if is_unpacked(graph.subgraph, tensor):
            yield Found(f"output {tensor.name!r} is taken for weights, and is never filled", ())


def is_unpacked(subgraph: Subgraph, tensor: Tensor) -> bool:
    """Whether XNNPACK computes it as the model loads, into memory of its own."""
    op = subgraph.producer(tensor)
    if not op or op.type not in ("DEQUANTIZE", "DENSIFY") or not (source := op.input(0)):
        return False
    before = subgraph.producer(source)
    is_stored = source.is_constant or (before is not None and before.type == "DENSIFY")
    return is_stored and (op.type == "DENSIFY" or source.dtype in ("FLOAT16", "INT8"))


@rules.hazard(
    "BATCH_MATMUL", "per-channel-matmul", WRONG_OUTPUT, "give its weights one scale, or use floats"
)
def per_channel_matmul(node: Node) -> str | None:
    """Both operands are quantized, and the right one has a scale for each channel."""
    left, right = node.present_inputs[:2]
    is_integer = left.is_quantized and node.output.dtype in ("INT8", "INT16")
    if is_integer and right.quantization and right.quantization.per_channel:
        return "the CPU's kernel ignores scales for each channel, so BATCH_MATMUL gives only zeros"
    return None


LITERT_CPU = RuleBook(f"reproduced with LiteRT {RELEASE}", CPU_KERNELS, accepts_all=True).extended(
    rules, scales.rules, mask_rules, name="litert-cpu"
)
"""It is offered every op, though it lacks a kernel for some."""


def wrong_on_the_cpu(model: Model) -> list[Hazard]:
    """The hazards that spoil a run on the CPU alone."""
    every_op = [range(len(subgraph.ops)) for subgraph in model.subgraphs]
    found = [each.hazard for each in LITERT_CPU.graph_hazards(model, every_op)]
    for subgraph in model.subgraphs:
        found += [each for op in subgraph.ops for each in LITERT_CPU.verdict(op, subgraph).hazards]
    return [hazard for hazard in found if hazard.effect == WRONG_OUTPUT]
