"""Accepted ops that move, cut or index data wrongly."""

import math

from tflite_tac.graph import Subgraph, Tensor
from tflite_tac.hardware.gpu.forms import PADS
from tflite_tac.hardware.gpu.node import Node, bhwc, layout_axes
from tflite_tac.hardware.gpu.rulebook import BOTH, SEEN, fails_to_load, hazard, wrong_output

_AT_RANK_4 = "RESHAPE to rank 4 first, and the result back"
_LARGEST_SAFE_SOFTMAX = 256


def _holds_integers(node: Node) -> bool:
    """Quantized 8-bit tensors are floats on the GPU."""
    dtype = node.output.dtype
    return "FLOAT" not in dtype and not (node.output.is_quantized and dtype in ("INT8", "UINT8"))


@hazard(
    BOTH,
    PADS,
    "pad-rank-3",
    "wrong-output",
    way_out=_AT_RANK_4,
    evidence=f"{SEEN}, and reported on real GPUs",
)
def pad_rank_3(node: Node) -> str | None:
    """The input has rank 3, and the output's first axis is longer than 1."""
    if node["input"].rank != 3 or bhwc(node.output.shape)[0] == 1:
        return None
    return f"at rank 3 the GPU shifts the first axis, which has size {node.output.shape[0]} here"


@wrong_output(PADS, "pad-batch", "pad at another axis, or use CONCATENATION")
def pad_batch(node: Node) -> str | None:
    """At rank 4, a first axis of size 1 is padded."""
    shape = node["input"].shape
    if len(shape) == 4 and shape[0] == 1 < bhwc(node.output.shape)[0]:
        return "the GPU fills the padding of a first axis of size 1 with copies of the input"
    return None


@wrong_output("PAD", "pad-integers", "use CONCATENATION with a constant")
def pad_integers(node: Node) -> str | None:
    """The input is BOOL, or integers that are not quantized to 8 bits."""
    return f"the GPU can't pad {node.output.dtype}" if _holds_integers(node) else None


@fails_to_load("PADV2", "pad-integers", "use CONCATENATION with a constant")
def pad_integers_with_value(node: Node) -> str | None:
    """The same, with a pad value."""
    return f"padding {node.output.dtype} crashes the accelerator" if _holds_integers(node) else None


@wrong_output("PADV2", "pad-infinity", "pad with a large finite value, or use CONCATENATION")
def pad_infinity(node: Node) -> str | None:
    """The value is infinite or NaN, unless the padding is merged into a MAX_POOL_2D."""
    stored = value.values() if (value := node.get("value")) else None
    if stored is None or stored.size > 1 or math.isfinite(filler := stored.flat[0].real):
        return None
    readers = [node.subgraph.ops[at].type for at in node.subgraph.readers.get(node.output, ())]
    if readers == ["MAX_POOL_2D"] and pads_only_the_image(node):
        return None
    return f"the GPU returns only zeros when it pads with {filler}"


def pads_only_the_image(pad: Node) -> bool:
    """Whether it leaves the batch and the channels as they are."""
    return bhwc(pad["input"].shape)[::3] == bhwc(pad.output.shape)[::3]


@wrong_output("ARG_MAX", "arg-max-channels", "RESHAPE so that the axis is not the last")
def arg_max_channels(node: Node) -> str | None:
    """The axis is the last of two or more, and its size is no multiple of 4. The GPU rounds the
    size up, and an added value can win: if all scores are negative, for one. A SOFTMAX of up to
    256 classes before it makes it safe."""
    source = node["input"]
    size = bhwc(source.shape)[3]
    if source.rank < 2 or size % 4 == 0 or node["axis"].ints() not in ((-1,), (source.rank - 1,)):
        return None
    if size <= _LARGEST_SAFE_SOFTMAX and _is_softmax(source, node.subgraph):
        return None
    return f"for some scores the GPU returns {size}, an index past the last axis"


def _is_softmax(tensor: Tensor, subgraph: Subgraph) -> bool:
    op = subgraph.producer(tensor)
    if op and op.type in ("RESHAPE", "DEQUANTIZE") and (source := op.input(0)):
        op = subgraph.producer(source)
    return op is not None and op.type == "SOFTMAX"


@wrong_output("REVERSE_V2", "reverse-channels", "use GATHER with constant indices")
def reverse_channels(node: Node) -> str | None:
    """The last axis of two or more is reversed, and its size is above 4 and no multiple of 4."""
    rank, size = node["input"].rank, bhwc(node["input"].shape)[3]
    if size > 4 and size % 4 and {-1, rank - 1} & set(node["axes"].ints() or ()):
        return (
            f"the GPU reverses a last axis of size {size} as if it were padded to a multiple of 4"
        )
    return None


def _summed_axis(node: Node) -> tuple[int, int] | None:
    """The op's axis, and the one of BHWC that the GPU takes it for."""
    axis, rank = (*(node["axis"].ints() or ()), 0)[0], node["input"].rank
    return (axis, axis + 4 - rank) if -rank <= axis < rank else None


@wrong_output("CUMSUM", "cumsum-axis", "use rank 4 and a positive axis")
def cumsum_axis(node: Node) -> str | None:
    """The axis is negative, or it is the first and either the rank is below 4 or its size is 1."""
    axes, shape = _summed_axis(node), node["input"].shape
    if axes is None or axes[1] < 0:
        return None
    wanted, taken = layout_axes(len(shape))[axes[0]], axes[1]
    if taken == 0 and shape[0] == 1:
        return "the GPU can't sum along a first axis of size 1"
    if wanted == taken or bhwc(shape)[wanted] == bhwc(shape)[taken] == 1:
        return None
    return f"the GPU mistakes axis {axes[0]} of {list(shape)} for another"


@fails_to_load("CUMSUM", "cumsum-axis", "use rank 4 and a positive axis")
def cumsum_axis_outside(node: Node) -> str | None:
    """The axis is negative, and below rank - 4."""
    axes = _summed_axis(node)
    return f"axis {axes[0]} can crash the accelerator" if axes and axes[1] < 0 else None


@hazard(BOTH, "CUMSUM", "cumsum-options", "wrong-output", way_out="use a BATCH_MATMUL with a mask")
def cumsum_options(node: Node) -> str | None:
    """`exclusive` or `reverse` is set."""
    flags = [flag for flag in ("exclusive", "reverse") if node.options.get(flag)]
    return f"the GPU ignores {' and '.join(flags)}" if flags else None


@fails_to_load("TOPK_V2", "top-k-size", "pad the last axis to a multiple of 4")
def top_k_size(node: Node) -> str | None:
    """The last axis is shorter than 4."""
    size = (1, *node["input"].shape)[-1]
    return f"a last axis of size {size} crashes the accelerator" if size < 4 else None


@wrong_output("TOPK_V2", "top-k-size", "pad the last axis to a multiple of 4")
def top_k_remainder(node: Node) -> str | None:
    """The last axis is longer than 4, and no multiple of it."""
    size = (1, *node["input"].shape)[-1]
    return f"the GPU needs a multiple of 4 values, not {size}" if size > 4 and size % 4 else None


@fails_to_load("TRANSPOSE", "negative-permutation", "count the axes from the front")
def negative_permutation(node: Node) -> str | None:
    """The permutation has a negative axis."""
    lowest = min(node["permutation"].ints() or (), default=0)
    return f"axis {lowest} in the permutation can crash the accelerator" if lowest < 0 else None


@wrong_output("DYNAMIC_UPDATE_SLICE", "update-first-axis", _AT_RANK_4)
def update_first_axis(node: Node) -> str | None:
    """Below rank 4, the update covers only part of the first axis."""
    shape = node["input"].shape
    if len(shape) < 4 and shape[:1] != node["update"].shape[:1]:
        return f"at rank {len(shape)} the GPU can't update part of the first axis"
    return None


@wrong_output("ONE_HOT", "one-hot-form", "use float values, axis -1 and indices of rank 1 or 2")
def one_hot_form(node: Node) -> str | None:
    """The indices have rank 0, or rank 3 with a middle axis longer than 1; the new axis is not
    the last; or the values are not FLOAT32."""
    shape = node["indices"].shape
    if not shape or bhwc(shape)[2] > 1:
        return f"the GPU misplaces indices of shape {list(shape)}"
    if (axis := node.options.get("axis", -1)) not in (-1, len(shape)):
        return f"the GPU ignores axis {axis}"
    for value in (node["on_value"], node["off_value"]):
        if value.dtype != "FLOAT32":
            return f"the GPU reads {value.dtype} {node.name(value)} as FLOAT32"
    return None


@fails_to_load("EMBEDDING_LOOKUP", "embedding-rank", "RESHAPE the table to rank 2")
def embedding_rank(node: Node) -> str | None:
    """The table's rank is not 2."""
    rank = node["table"].rank
    return f"a table of rank {rank} crashes the accelerator" if rank != 2 else None


@wrong_output("EMBEDDING_LOOKUP", "embedding-scale", "quantize the table per row")
def embedding_scale(node: Node) -> str | None:
    """A quantized table has one scale for all its rows."""
    table = node["table"]
    if table.quantization and len(table.quantization.scale) == 1 < bhwc(table.shape)[0]:
        return "the GPU applies the table's one scale to its first row only"
    return None


@wrong_output("GATHER", "gather-batch-dims", "GATHER from the flattened input")
def gather_batch_dims(node: Node) -> str | None:
    """`batch_dims` is set."""
    return "the GPU ignores batch_dims" if node.options.get("batch_dims") else None


@wrong_output("CONCATENATION", "concatenate-nothing", "remove the op, or the empty input")
def concatenate_nothing(node: Node) -> str | None:
    """An input has no elements; or there is just one, with a first axis of 1, and it is a model
    input or has other readers."""
    inputs, subgraph = node.present_inputs, node.subgraph
    if any(0 in tensor.shape for tensor in inputs):
        return "the GPU can't join an input with no elements"
    if len(inputs) > 1 or bhwc(node.output.shape)[0] > 1:
        return None
    is_dropped = inputs[0] in subgraph.producers and len(subgraph.readers.get(inputs[0], ())) == 1
    return None if is_dropped else "the GPU can't join a single input whose first axis is 1"
