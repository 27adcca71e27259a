"""Values of constant expressions in which some entries are infinite, or differ between kernels.

T5 takes the LOG of distances that include 0 and casts it to an integer, and then selects other
values for just those entries. Arrays here are float64, with NaN for an entry that is undefined.
"""

import numpy as np

from tflite_tac.analysis.constants import COPIERS, ELEMENTWISE, output_values
from tflite_tac.analysis.op_facts import Array, OpFacts
from tflite_tac.analysis.shapes import output_shapes
from tflite_tac.analysis.unknown import Unknown
from tflite_tac.graph import Op
from tflite_tac.graph.facts import moved
from tflite_tac.graph.ops import SELECTS

FOLLOWED = frozenset({*COPIERS, *ELEMENTWISE, *SELECTS, "CAST"})

_TYPES = ("FLOAT32", "INT32", "INT64", "BOOL")
# Some kernels give the largest float for an infinity, and these would show the difference.
_SHRINKING = ("LOG", "SQRT", "POW", "SIN", "COS")


def as_partial(values: Array) -> Array:
    wide = values.astype(np.float64)
    return wide if values.dtype.kind == "f" else np.where(np.abs(wide) < 2**31, wide, np.nan)


def partial_values(op: Op, inputs: list[Array]) -> Array:
    """The op's one output, whose size the caller has found small enough."""
    is_plain = op.has_operands and len(op.outputs) == 1 and not op.activation
    if op.type not in FOLLOWED or not is_plain:
        raise Unknown(f"undefined values can't be followed through {op.label}")
    if any(tensor.dtype not in _TYPES or tensor.is_quantized for tensor in op.tensors):
        raise Unknown("it is not made of plain numbers")
    (output,), shapes = op.outputs, [array.shape for array in inputs]
    if op.type in COPIERS:
        pairs = zip(op.inputs, inputs, strict=True)
        facts = OpFacts(op, shapes, [a if t in moved(op) else _defined(a) for t, a in pairs])
        return output_values(facts, output_shapes(facts))[0]
    with np.errstate(all="ignore"):
        found = np.asarray(_computed(op, inputs), np.float64)
        if output.dtype == "FLOAT32":
            return found.astype(np.float32).astype(np.float64)
    whole = np.where(found, 1.0, 0.0) if output.dtype == "BOOL" else np.trunc(found)
    is_sound = np.abs(found) < 2**31 if output.dtype != "BOOL" else ~np.isnan(found)
    return np.where(is_sound, whole, np.nan)


def _defined(array: Array) -> Array:
    if np.isnan(array).any():
        raise Unknown("an index or a size is undefined")
    return array.astype(np.int64)


def _computed(op: Op, inputs: list[Array]) -> Array:
    if op.type == "CAST":
        return inputs[0]
    if op.type in SELECTS:
        condition, chosen, other = inputs
        if op.type == "SELECT":
            condition = condition.reshape(condition.shape + (1,) * (chosen.ndim - condition.ndim))
        return np.where(np.isnan(condition), np.nan, np.where(condition, chosen, other))
    is_lost = np.isnan if op.type not in _SHRINKING else lambda array: ~np.isfinite(array)
    lost = np.any(np.broadcast_arrays(*map(is_lost, inputs)), axis=0)
    return np.where(lost, np.nan, ELEMENTWISE[op.type](*inputs))
