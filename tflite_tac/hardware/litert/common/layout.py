"""Rules of both GPU delegates for ops that move, cut or index data."""

from tflite_tac.hardware.device import WRONG_OUTPUT
from tflite_tac.hardware.litert.common.terms import bhwc
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()

AT_RANK_4 = "RESHAPE to rank 4 first, and the result back"


@rules.requires("STRIDED_SLICE", mask="shrink_axis_mask")
@rules.requires("STRIDED_SLICE", mask="new_axis_mask")
@rules.requires("STRIDED_SLICE", mask="ellipsis_mask")
def empty_mask(node: Node, mask: str) -> str | None:
    """`{mask}` is 0."""
    value = node.options.get(mask)
    return f"{mask} is {value}; it must be 0" if value else None


def backward_strides(node: Node) -> str | None:
    strides = node["strides"].ints() or ()
    return f"strides are {list(strides[:8])}" if min(strides, default=1) < 1 else None


@rules.requires("MIRROR_PAD")
def reflecting(node: Node) -> str | None:
    """The mode is REFLECT."""
    return "mode is SYMMETRIC; it must be REFLECT" if node.options.get("mode") else None


@rules.requires("DEPTH_TO_SPACE SPACE_TO_DEPTH")
def real_blocks(node: Node) -> str | None:
    """`block_size` is 2 or more."""
    size = node.options.get("block_size", 0)
    return f"block_size is {size}; it must be 2 or more" if size < 2 else None


@rules.requires("ONE_HOT")
def last_axis_hot(node: Node) -> str | None:
    """`axis` is -1, or equals the size of the indices' last axis."""
    axis = node.options.get("axis", -1)
    return None if axis in (-1, *node["indices"].shape[-1:]) else f"axis is {axis}; it must be -1"


def pad_rank_3(node: Node) -> str | None:
    """The input has rank 3, and the output's first axis is longer than 1."""
    if node["input"].rank != 3 or bhwc(node.output.shape)[0] == 1:
        return None
    return f"at rank 3 the GPU shifts the first axis, which has size {node.output.shape[0]} here"


@rules.hazard("CUMSUM", "cumsum-options", WRONG_OUTPUT, "use a BATCH_MATMUL with a mask")
def cumsum_options(node: Node) -> str | None:
    """`exclusive` or `reverse` is set."""
    flags = [flag for flag in ("exclusive", "reverse") if node.options.get(flag)]
    return f"the GPU ignores {' and '.join(flags)}" if flags else None
