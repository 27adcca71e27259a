"""Small questions for recognizing a formula, however a converter has spelled it."""

import math
from collections.abc import Callable, Container, Iterator
from typing import Any

from numpy.typing import NDArray

from tflite_tac.graph import Op, Tensor
from tflite_tac.graph.facts import dequantizes_constant
from tflite_tac.graph.ops import RESHAPES

Producer = Callable[[Tensor], Op | None]


def is_float(op: Op) -> bool:
    """Whether it has its operands, and gives unquantized floats."""
    return op.has_operands and op.outputs[0].dtype == "FLOAT32"


def made_by(producer: Producer, tensor: Tensor, types: Container[str]) -> Op | None:
    """The op that writes the tensor, if it is of one of these types and has no activation."""
    op = producer(tensor)
    return op if op and op.type in types and op.has_operands and not op.activation else None


def weights_of(producer: Producer, tensor: Tensor) -> Tensor | None:
    """The constant that the tensor is, or is dequantized from."""
    if tensor.is_constant:
        return tensor
    op = producer(tensor)
    return op.inputs[0] if op and dequantizes_constant(op) else None


def floats_of(producer: Producer, tensor: Tensor) -> NDArray[Any] | None:
    """The values of a float32 or float16 constant."""
    stored = weights_of(producer, tensor)
    return stored.values() if stored and stored.dtype.startswith("FLOAT") else None


def scalar_of(producer: Producer, tensor: Tensor) -> float | None:
    """The value of a float constant of one element."""
    values = floats_of(producer, tensor) if tensor.elements == 1 else None
    return None if values is None else float(values.item())


def with_scalar(producer: Producer, op: Op) -> tuple[Tensor, float] | None:
    """A binary op's other operand, and its constant. That may be first only if the op commutes."""
    if len(op.present_inputs) != 2:
        return None
    left, right = op.present_inputs
    if (value := scalar_of(producer, right)) is not None:
        return left, value
    value = scalar_of(producer, left) if op.type in ("ADD", "MUL", "MAXIMUM", "MINIMUM") else None
    return None if value is None else (right, value)


def scaling(producer: Producer, op: Op) -> tuple[Tensor, float] | None:
    """The operand and the factor of a MUL or DIV by one finite number other than 0."""
    found = with_scalar(producer, op) if op.type in ("MUL", "DIV") else None
    if not found or not found[1] or not math.isfinite(found[1]):
        return None
    return found if op.type == "MUL" else (found[0], 1 / found[1])


def behind_reshapes(producer: Producer, tensor: Tensor) -> Tensor:
    """The first tensor that holds the same values in the same order."""
    seen = {tensor}
    while (op := made_by(producer, tensor, RESHAPES)) and op.inputs[0] not in seen:
        tensor = op.present_inputs[0]
        seen.add(tensor)
    return tensor


def reduced_axes(op: Op) -> tuple[int, ...] | None:
    """Those of a reduction, ascending, without any whose size is fixed at 1."""
    source, axes = op.present_inputs[:2]
    values = axes.ints()
    if values is None or not all(-source.rank <= axis < source.rank for axis in values):
        return None
    sizes = source.shape_signature if len(source.shape_signature) == source.rank else source.shape
    return tuple(sorted({axis % source.rank for axis in values if sizes[axis] != 1}))


def kept_shape(shape: tuple[int, ...], axes: Container[int]) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def lines_up(result: Tensor, reduction: Op) -> bool:
    """Whether a reduction's result, so reshaped, broadcasts back to where it came from."""
    source, axes = reduction.present_inputs[0], reduced_axes(reduction)
    padded = (1,) * (source.rank - result.rank) + result.shape
    return axes is not None and padded == kept_shape(source.shape, axes)


def peak_of(producer: Producer, bound: Tensor) -> Tensor | None:
    """The tensor of whose rows `bound` holds the maxima, lined up with them.

    Converters guard that maximum against infinities, with a MAXIMUM or a SELECT.
    """
    tensor = behind_reshapes(producer, bound)
    if guard := made_by(producer, tensor, ("MAXIMUM", "SELECT", "SELECT_V2")):
        computed = [t for t in guard.present_inputs[-2:] if not t.is_constant]
        tensor = behind_reshapes(producer, computed[0]) if len(computed) == 1 else tensor
    op = made_by(producer, tensor, ("REDUCE_MAX",))
    return op.inputs[0] if op and lines_up(bound, op) else None


def is_below_peak(producer: Producer, op: Op) -> bool:
    """Whether it is x - max(x), as in a softmax."""
    if op.type != "SUB" or not op.has_operands:
        return False
    return peak_of(producer, op.present_inputs[1]) is op.inputs[0]


def readers_past(
    consumers: Callable[[Tensor], list[Op]], tensor: Tensor, skipped: Container[str] = RESHAPES
) -> Iterator[tuple[Op, Tensor]]:
    """Each op that reads the tensor, looking past ops of these types, and what it really reads."""
    seen, waiting = {tensor}, [tensor]
    while waiting:
        current = waiting.pop()
        for op in consumers(current):
            if op.type in skipped:
                waiting += [output for output in op.outputs if output not in seen]
                seen.update(op.outputs)
            elif op.has_operands:
                yield op, current
