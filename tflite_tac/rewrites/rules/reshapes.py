"""Ops that only change a shape."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.rule import Declined, rule


@rule("squeeze-to-reshape", "SQUEEZE")
def squeeze_to_reshape(op: Op, build: Builder) -> Tensor:
    """SQUEEZE becomes RESHAPE."""
    (source,) = operands(op, 1)
    if source.is_resizable and not op.options.get("squeeze_dims"):
        raise Declined("which axes it drops depends on a resizable dimension")
    return build.reshape(source, dims(op.outputs[0]))


@rule("merge-reshapes", "RESHAPE", tidy=True)
def merge_reshapes(op: Op, build: Builder) -> Tensor:
    """A chain of RESHAPEs becomes one, or none."""
    (source,) = operands(op, 1)
    (output,) = op.outputs
    if not _has_fixed_target(op):
        raise Declined("its shape is computed at run time")
    before = build.producer(source)
    if before and before.type == "RESHAPE":
        (source,) = operands(before, 1)
    elif dims(source) != dims(output):
        raise Declined("it follows no other RESHAPE")
    return build.reshape(source, dims(output))


def _has_fixed_target(op: Op) -> bool:
    shape = op.input(1)
    return shape is None or shape.is_constant
