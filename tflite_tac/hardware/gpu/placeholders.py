"""CompiledModel sets the GPU up before the app can resize an input: the stored size must work."""

from collections.abc import Iterator, Sequence

from tflite_tac.graph import Model, Op, Padding, Subgraph, Tensor
from tflite_tac.hardware.device import Hazard, LoadProblem
from tflite_tac.hardware.gpu.forms import BINARY, POOLS, RELUS, UNARY
from tflite_tac.hardware.gpu.load_checks import entry_subgraphs
from tflite_tac.hardware.gpu.rulebook import SEEN

_WINDOWED = frozenset(f"CONV_2D DEPTHWISE_CONV_2D SPACE_TO_DEPTH {POOLS}".split())
_NEVER_ENLARGES = _WINDOWED.union(
    f"{UNARY} {BINARY} {RELUS} PRELU HARD_SWISH QUANTIZE DEQUANTIZE CAST".split(),
    ("TRANSPOSE", "EXPAND_DIMS", "SQUEEZE"),
)


def placeholder_sizes(model: Model) -> Iterator[LoadProblem]:
    """One problem for each subgraph with a window that is larger than its input."""
    for index, subgraph in entry_subgraphs(model):
        tiny = _tiny_tensors(subgraph)
        ops = [at for at, op in enumerate(subgraph.ops) if _overhangs(op, tiny)]
        if not ops:
            continue
        hazard = Hazard(
            "placeholder-size",
            "load-failure",
            "CompiledModel sets the GPU up at the inputs' stored size, which is too small for "
            f"the window of {subgraph.ops[ops[0]].label}",
            "convert with the shapes that the app will use",
            SEEN,
        )
        resizable = (at for at, op in enumerate(subgraph.ops) if _resizable_inputs(op))
        yield LoadProblem(hazard, index, tuple(ops), barred_ops=frozenset((*ops, *resizable)))


def _resizable_inputs(op: Op) -> set[Tensor]:
    return {tensor for tensor in op.present_inputs if tensor.is_resizable}


def _tiny_tensors(subgraph: Subgraph) -> set[Tensor]:
    """Those whose resizable axes surely have size 1. Converters store 1 whatever the real size."""
    tiny = {tensor for tensor in subgraph.inputs if _stores_only_ones(tensor)}
    for op in subgraph.ops if tiny else ():
        resizable = _resizable_inputs(op)
        if op.type in _NEVER_ENLARGES and resizable and resizable <= tiny:
            tiny.update(op.outputs)
    return tiny


def _stores_only_ones(tensor: Tensor) -> bool:
    """Whether it has a resizable axis besides the batch, and each is stored as 1."""
    sizes = zip(tensor.shape, tensor.shape_signature, strict=False)
    return -1 in tensor.shape_signature[1:] and all(n == 1 for n, wanted in sizes if wanted == -1)


def _overhangs(op: Op, tiny: set[Tensor]) -> bool:
    source = op.input(0) if op.type in _WINDOWED else None
    if source is None or not (window := _unpadded_window(op)):
        return False
    sizes = source.shape_signature or source.shape
    if source in tiny:
        sizes = tuple(map(abs, sizes))
    pairs = zip(sizes[1:], window, strict=False)
    return any(0 < size < needed for size, needed in pairs)


def _unpadded_window(op: Op) -> Sequence[int]:
    """Its height and width, or nothing if the op pads its input."""
    if op.type == "SPACE_TO_DEPTH":
        return [op.options.get("block_size", 0)] * 2
    if op.options.get("padding") != Padding.VALID:
        return ()
    if op.type in POOLS.split():
        return op.options.get("filter_height", 0), op.options.get("filter_width", 0)
    weights = op.input(1)
    return weights.shape[1:3] if weights else ()
