"""Versions that are declared higher than the op needs."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.rule import rule
from tflite_tac.rewrites.versions import lowest_version


@rule("lower-version")
def lower_version(op: Op, build: Builder) -> tuple[Tensor, ...]:
    """An op declares the lowest version that its types and options need."""
    # Converters give all ops of a type the highest version that any of them needs. The CPU
    # registers one kernel for all versions of an op, so results can't change.
    if lowest_version(op) >= op.version:
        raise Declined(f"{op.type} is not known to work at a version below {op.version}")
    build.append(op)
    return op.outputs
