"""Rules for ops that move, cut or index data."""

from itertools import zip_longest

from tflite_tac.hardware.gpu.forms import PADS, REDUCTIONS
from tflite_tac.hardware.gpu.node import Node, resizable_axes
from tflite_tac.hardware.gpu.preparation import prepared
from tflite_tac.hardware.gpu.rulebook import BOTH, CLASSIC, LITERT, requires


@requires(LITERT, "SLICE", names=("begin", "size"))
@requires(LITERT, "STRIDED_SLICE", names=("begin", "end", "strides"))
@requires(LITERT, PADS, names=("paddings",))
@requires(LITERT, "ARG_MAX", names=("axis",))
def readable_integers(node: Node, names: tuple[str, ...]) -> str | None:
    """No {names} is INT64, or unknown when the model is loaded."""
    for name in names:
        tensor = node[name]
        if tensor.dtype != "INT32":
            return f"{name} is {tensor.dtype}; it must be INT32"
        if not tensor.is_constant and tensor not in prepared(node.subgraph).known:
            return f"{name} is computed at run time"
    return None


@requires(BOTH, "STRIDED_SLICE", mask="shrink_axis_mask")
@requires(BOTH, "STRIDED_SLICE", mask="new_axis_mask")
@requires(BOTH, "STRIDED_SLICE", mask="ellipsis_mask")
def empty_mask(node: Node, mask: str) -> str | None:
    """`{mask}` is 0."""
    value = node.options.get(mask)
    return f"{mask} is {value}; it must be 0" if value else None


def backward_strides(node: Node) -> str | None:
    strides = node["strides"].ints() or ()
    return f"strides are {list(strides[:8])}" if min(strides, default=1) < 1 else None


@requires(LITERT, "STRIDED_SLICE")
def forward_strides(node: Node) -> str | None:
    """Every stride is positive."""
    found = backward_strides(node)
    return found and f"{found}; each must be positive"


@requires(LITERT, "STRIDED_SLICE")
def bounds_give_output(node: Node) -> str | None:
    """`begin` and `end` give the output's shape without being clamped to the input."""
    shape, options = node["input"].shape, node.options
    begin, end, strides = (node[name].ints() for name in ("begin", "end", "strides"))
    reshapes = any(options.get(f"{mask}_mask") for mask in ("shrink_axis", "new_axis", "ellipsis"))
    if not (begin and end and strides) or reshapes or min(strides) < 1:
        return None
    skipped = len(shape) - len(begin)
    if skipped not in (0, 1):
        return f"begin has {len(begin)} values for an input of rank {len(shape)}"
    # With a value too few, the delegate leaves out the first axis, where the CPU does the last.
    bounds = [(0, shape[0], 1)] * skipped + list(zip(begin, end, strides, strict=False))
    sizes = []
    for axis, (size, (first, last, stride)) in enumerate(zip(shape, bounds, strict=False)):
        first = 0 if options.get("begin_mask", 0) >> axis & 1 else first + size * (first < 0)
        last = size if options.get("end_mask", 0) >> axis & 1 else last + size * (last < 0)
        sizes.append(-((first - last) // stride))
    # The stored size of a resizable axis is only a placeholder.
    unsure = resizable_axes(node["input"]) | resizable_axes(node.output)
    pairs = enumerate(zip_longest(sizes, node.output.shape))
    if all(found == wanted or axis in unsure for axis, (found, wanted) in pairs):
        return None
    return f"its bounds give shape {sizes} unclamped, and output has {list(node.output.shape)}"


@requires(BOTH, "MIRROR_PAD")
def reflecting(node: Node) -> str | None:
    """The mode is REFLECT."""
    return "mode is SYMMETRIC; it must be REFLECT" if node.options.get("mode") else None


@requires(LITERT, "PADV2")
def readable_pad_value(node: Node) -> str | None:
    """`value` is float, INT32, INT8 or UINT8."""
    value = node.get("value")
    if value and value.dtype not in ("FLOAT32", "FLOAT16", "INT32", "INT8", "UINT8"):
        return f"value is {value.dtype}"
    return None


@requires(BOTH, "DEPTH_TO_SPACE SPACE_TO_DEPTH")
def real_blocks(node: Node) -> str | None:
    """`block_size` is 2 or more."""
    size = node.options.get("block_size", 0)
    return f"block_size is {size}; it must be 2 or more" if size < 2 else None


@requires(LITERT, f"{REDUCTIONS} REVERSE_V2")
def axes_in_range(node: Node) -> str | None:
    """Every axis exists in the input."""
    rank = node["input"].rank
    outside = [axis for axis in node["axes"].ints() or () if not -rank <= axis < rank]
    return f"it names axis {outside[0]} of an input of rank {rank}" if outside else None


@requires(LITERT, "GATHER")
def same_type_out(node: Node) -> str | None:
    """Input and output have one type."""
    found, wanted = node["input"].dtype, node.output.dtype
    return None if found == wanted else f"input is {found}, and output {wanted}"


@requires(BOTH, "ONE_HOT")
def last_axis_hot(node: Node) -> str | None:
    """`axis` is -1, or equals the size of the indices' last axis."""
    axis = node.options.get("axis", -1)
    return None if axis in (-1, *node["indices"].shape[-1:]) else f"axis is {axis}; it must be -1"


@requires(CLASSIC, "ONE_HOT")
def one_row_of_indices(node: Node) -> str | None:
    """Only the indices' last axis, and at rank 4 the first, is longer than 1."""
    shape = node["indices"].shape
    inner = shape[len(shape) > 3 : -1]
    return f"indices has shape {list(shape)}" if any(size != 1 for size in inner) else None
