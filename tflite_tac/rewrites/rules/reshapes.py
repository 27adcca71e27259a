"""Ops that only change a shape."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import Dims, dims, merged, normal_axis
from tflite_tac.rewrites.idioms.grouping import LOW_RANK
from tflite_tac.rewrites.rule import rule


@rule("squeeze-to-reshape", "SQUEEZE")
def squeeze_to_reshape(op: Op, build: Builder) -> Tensor:
    """SQUEEZE becomes RESHAPE."""
    (source,) = operands(op, 1)
    sizes = dims(source)
    dropped = {normal_axis(axis, source.rank) for axis in op.options.get("squeeze_dims") or ()}
    if not dropped:
        if source.is_resizable:
            raise Declined("which axes it drops depends on a resizable dimension")
        dropped = {axis for axis, size in enumerate(sizes) if size == 1}
    return build.reshape(source, [size for axis, size in enumerate(sizes) if axis not in dropped])


@rule("expand-dims-to-reshape", "EXPAND_DIMS")
def expand_dims_to_reshape(op: Op, build: Builder) -> Tensor:
    """EXPAND_DIMS becomes RESHAPE."""
    source, axes = operands(op, 2)
    (axis,) = ints_of(axes)
    sizes = list(dims(source))
    sizes.insert(normal_axis(axis, source.rank + 1), 1)
    return build.reshape(source, sizes)


@rule("merge-reshapes", "RESHAPE", tidy=True)
def merge_reshapes(op: Op, build: Builder) -> Tensor:
    """A chain of RESHAPEs becomes one, or none."""
    (middle,) = operands(op, 1)
    target = _target(op, middle)
    if dims(middle) == target:
        return build.reshape(middle, target)
    before = build.producer(middle)
    if not before or before.type != "RESHAPE":
        raise Declined("it follows no other RESHAPE")
    (source,) = operands(before, 1)
    # If others read the first RESHAPE too, there would then be two that a GPU refuses.
    if source.rank > LOW_RANK >= max(middle.rank, len(target)):
        raise Declined(f"it would read a tensor above rank {LOW_RANK}")
    return build.reshape(source, target)


def _target(op: Op, source: Tensor) -> Dims:
    (output,) = op.outputs
    shape = op.input(1)
    if shape is not None and not shape.is_constant:
        raise Declined("its shape is computed at run time")
    wanted = ints_of(shape) if shape and shape.rank == 1 else op.options.get("new_shape") or ()
    if len(wanted) != output.rank:
        return dims(output)
    if -1 not in wanted:
        return tuple(wanted)
    # The op's own operand counts: a stored shape may be a placeholder.
    rest = max(source.elements // abs(merged(size for size in wanted if size != -1)), 1)
    return tuple((-rest if source.is_resizable else rest) if n == -1 else n for n in wanted)
