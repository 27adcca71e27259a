"""The table of the functions that add an op to a graph, and the operands that they draw."""

from collections.abc import Callable
from dataclasses import dataclass

from tflite_tac.graph import Tensor
from tflite_tac.graph.ops import group

FLOAT = "FLOAT32"
QUANTIZED = "FLOAT32 FLOAT32 FLOAT32 FLOAT32 INT8 INT8 UINT8 INT16"
NUMBERS = f"{QUANTIZED} INT32 INT32 INT32 INT64 FLOAT16"
ANY_TYPE = f"{NUMBERS} BOOL"
ANY_RANK = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)
SOME_RANK = ANY_RANK[1:]


class Unfit(Exception):
    """The op can't be built on this tensor. Raised before the op is added."""


@dataclass(frozen=True)
class Maker:
    make: Callable
    types: list[str]
    ranks: tuple[int, ...]
    weight: int
    """How often graphs use it. 0 for an op that is not defined on every value."""

    def fits(self, tensor):
        return tensor.dtype in self.types and tensor.rank in self.ranks


MAKERS = {}


def maker(ops, types=QUANTIZED, ranks=ANY_RANK, weight=1):
    def declare(make):
        MAKERS.update(dict.fromkeys(sorted(group(ops)), Maker(make, types.split(), ranks, weight)))
        return make

    return declare


def add_op(g, op_type, source):
    """Add an op of this type that reads `source`, and return its outputs."""
    outputs = MAKERS[op_type].make(g, op_type, source)
    return [outputs] if isinstance(outputs, Tensor) else outputs


def is_alone(g):
    """Whether the model is to have one op, so that no later op magnifies a rounding error."""
    return g.oddness >= 1


def any_axis(g, rank):
    """An axis, and how the op spells it."""
    axis = g.number(0, rank - 1)
    return axis, axis - rank * g.chance(0.3)


def activation(g):
    return {"fused_activation_function": g.pick(0, 0, 0, 0, 1, 2, 3)}


def partner(g, shape, dtype, constant=0.45, gain=1):
    """A constant, a new input, or a tensor that the graph already has."""
    if g.chance(constant):
        return g.weights(shape, dtype, gain=gain)
    known = g.inputs + [tensor for op in g.ops for tensor in op.outputs]
    alike = [t for t in known if (t.shape, t.dtype) == (tuple(shape), dtype)]
    if alike and g.chance(0.08 if is_alone(g) else 0.7):
        return g.pick(*alike)
    return g.data(shape, dtype)


def integers(g, values, wide=0.0, runtime=0.02):
    """An operand such as axes or a shape: as a rule an INT32 constant."""
    dtype = "INT64" if g.rarely(wide) else "INT32"
    return g.fed(values, dtype) if g.rarely(runtime) else g.constant(values, dtype)
