"""Rules of the classic delegate for ops that move, cut or index data."""

from collections.abc import Iterator

from tflite_tac.graph.ops import (
    PADS,
)
from tflite_tac.hardware.device import LOAD_FAILURE, WRONG_OUTPUT
from tflite_tac.hardware.litert.common.layout import AT_RANK_4, backward_strides, pad_rank_3
from tflite_tac.hardware.litert.common.tensors import has_rank, has_type, is_constant, not_constant
from tflite_tac.hardware.litert.common.terms import (
    READ,
    bhwc,
)
from tflite_tac.hardware.node import DelegatedGraph, Node, is_fp16_weight
from tflite_tac.hardware.rulebook import EVERY_OP, Found, Rules

rules = Rules()


@rules.requires("ONE_HOT")
def one_row_of_indices(node: Node) -> str | None:
    """Only the indices' last axis, and at rank 4 the first, is longer than 1."""
    shape = node["indices"].shape
    inner = shape[len(shape) > 3 : -1]
    return f"indices has shape {list(shape)}" if any(size != 1 for size in inner) else None


@rules.hazard("TRANSPOSE", "transpose-rank-1", LOAD_FAILURE, "remove the op")
def short_permutation(node: Node) -> str | None:
    """The input has rank 1."""
    return "input has rank 1; the delegate transposes 2 to 4" if node["input"].rank == 1 else None


@rules.hazard(
    "SLICE STRIDED_SLICE", "runtime-slice-bounds", LOAD_FAILURE, "make the bounds constant"
)
def runtime_bounds(node: Node) -> str | None:
    """A bound is not constant."""
    computed = [tensor for tensor in node.present_inputs[1:] if not tensor.is_constant]
    return f"{node.name(computed[0])} is computed at run time" if computed else None


@rules.hazard("STRIDED_SLICE", "backward-slice", LOAD_FAILURE, "use GATHER with constant indices")
def backward_slice(node: Node) -> str | None:
    """A stride is not positive."""
    return backward_strides(node)


@rules.hazard(
    "STRIDED_SLICE", "slice-bounds", LOAD_FAILURE, "use SLICE, or rank 4 and exact bounds"
)
def slice_bounds(node: Node) -> str | None:
    """The bounds give the output's shape only once they are clamped to the input. Or the input has
    rank 3 and a first axis above 1, whose bounds the delegate applies to an axis of size 1."""
    begin, end, strides = (node[name].ints() for name in ("begin", "end", "strides"))
    if not (begin and end and strides) or min(strides) < 1:
        return None
    shape = bhwc(node["input"].shape)
    sizes = list(shape[: max(4 - len(begin), 0)])
    bounds = zip(shape[len(sizes) :], begin, end, strides, strict=False)
    for axis, (size, first, last, stride) in enumerate(bounds):
        first = 0 if node.options.get("begin_mask", 0) >> axis & 1 else first + size * (first < 0)
        last = size if node.options.get("end_mask", 0) >> axis & 1 else last + size * (last < 0)
        sizes.append(-((first - last) // stride))
    wanted = bhwc(node.output.shape)
    # The stored size of a resizable axis is only a placeholder.
    if tuple(sizes) == wanted or (node.output.is_resizable and node["input"].rank == 4):
        return None
    return f"the delegate works out shape {sizes} from the bounds, and needs {list(wanted)}"


rules.hazard(PADS, "pad-rank-3", WRONG_OUTPUT, AT_RANK_4, evidence=READ)(pad_rank_3)


@rules.hazard(
    "CUMSUM", "cumsum-axis", WRONG_OUTPUT, "use rank 4 and a positive axis", evidence=READ
)
def cumsum_axis(node: Node) -> str | None:
    """The axis is negative, or it is the first and the rank is below 4."""
    axis, shape = (*(node["axis"].ints() or ()), 0)[0], node["input"].shape
    if axis > 0 or (axis == 0 and (len(shape) == 4 or bhwc(shape)[0] == 1)):
        return None
    return f"the delegate mistakes axis {axis} of {list(shape)} for another"


@rules.risk(
    EVERY_OP,
    "opengl-first-axis",
    LOAD_FAILURE,
    "give every tensor a first axis of 1, or fall back to the CPU if the delegate fails",
)
def opengl_first_axis(graph: DelegatedGraph) -> Iterator[Found]:
    """A runtime tensor has a first axis longer than 1. OpenCL takes that. A phone without OpenCL
    falls back to OpenGL, which does not."""
    batched = {
        position: tensor
        for position in sorted(graph.taken)
        if (node := graph.node(position)) and not is_fp16_weight(node.op)
        for tensor in (*node.runtime_inputs, *node.op.outputs)
        if bhwc(tensor.shape)[0] > 1
    }
    if batched:
        example = list(next(iter(batched.values())).shape)
        yield Found(
            "on a phone without OpenCL the delegate falls back to OpenGL, which needs a first axis "
            f"of 1 in every tensor, and one has shape {example}",
            batched,
        )


rules.require(not_constant, PADS, name="input")
rules.require(is_constant, "ONE_HOT", name="off_value")
rules.require(is_constant, "ONE_HOT", name="on_value")
rules.require(has_type, "ONE_HOT", name="on_value", types=("FLOAT32",))
rules.require(has_type, "ONE_HOT", name="indices", types=("INT32",))
rules.require(has_rank, "SLICE STRIDED_SLICE", name="input", ranks=(3, 4))
