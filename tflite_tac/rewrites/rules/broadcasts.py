"""Broadcasting that the GPU refuses or gets wrong.

The GPU takes the first axis of any tensor for its batch, so only operands of rank 4 always line up.
"""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, ints_of, operands
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, with_size
from tflite_tac.rewrites.idioms.basics import again, broadcast
from tflite_tac.rewrites.idioms.weights import at_rank, reshaped, stored
from tflite_tac.rewrites.op_families import BINARY, REDUCTIONS, UNARY
from tflite_tac.rewrites.rule import rule


@rule("broadcast-to-tile", "BROADCAST_TO")
def broadcast_to_tile(op: Op, build: Builder) -> Tensor:
    """BROADCAST_TO becomes TILE."""
    source, shape = operands(op, 2)
    return broadcast(build, source, ints_of(shape))


@rule("fill-to-tile", "FILL")
def fill_to_tile(op: Op, build: Builder) -> Tensor:
    """FILL with a value that is computed at run time becomes TILE."""
    shape, value = operands(op, 2)
    if value.is_constant:
        raise Declined("its value is constant")
    return broadcast(build, value, ints_of(shape))


@rule("match-operand-ranks", BINARY)
def match_operand_ranks(op: Op, build: Builder) -> Tensor:
    """A scalar or other low-rank operand of an elementwise op gets the output's rank."""
    inputs, rank = operands(op, 2), op.outputs[0].rank
    if all(tensor.rank == rank for tensor in inputs):
        raise Declined("its operands have the output's rank")
    return again(op, build, [at_rank(build, tensor, rank) for tensor in inputs])


@rule("elementwise-at-rank-4", BINARY)
def elementwise_at_rank_4(op: Op, build: Builder) -> Tensor:
    """An elementwise op of rank 1 to 3 with a constant operand is done at rank 4."""
    shape, given = dims(op.outputs[0]), operands(op, 2)
    if len(shape) >= 4:
        raise Declined(f"its rank is {len(shape)}")
    if not any(tensor.elements > 1 and stored(build, tensor).is_constant for tensor in given):
        raise Declined("no operand is a constant with several values")
    inputs = [at_rank(build, tensor, 4) for tensor in given]
    return build.reshape(again(op, build, inputs, (1,) * (4 - len(shape)) + shape), shape)


@rule("repeat-integer-scalar", BINARY)
def repeat_integer_scalar(op: Op, build: Builder) -> Tensor:
    """A single INT32 operand that FLOAT32 can't hold is repeated along the longest fixed axis."""
    inputs, shape = operands(op, 2), dims(op.outputs[0])
    singles = [t for t in inputs if t.dtype == "INT32" and t.elements == 1 and t.is_constant]
    if not singles or abs(ints_of(singles[0])[0]) <= 2**24 or max(shape, default=1) < 2:
        raise Declined("it has no large single INT32 constant, or no axis to repeat one along")
    row = with_size((1,) * len(shape), shape.index(max(shape)), max(shape))
    return again(op, build, [broadcast(build, t, row) if t in singles else t for t in inputs])


@rule("scalar-as-vector", UNARY | REDUCTIONS | BINARY)
def scalar_as_vector(op: Op, build: Builder) -> Tensor:
    """A reduction or an elementwise op with a scalar result gives it axes of size 1."""
    if op.outputs[0].rank:
        raise Declined("its result is no scalar")
    data = operands(op, 2 if op.type in BINARY else 1)
    rank = max(data[0].rank, 1)
    lifted = {tensor: at_rank(build, tensor, rank) for tensor in dict.fromkeys(data)}
    inputs = [*(lifted[tensor] for tensor in data), *op.inputs[len(data) :]]
    options = {"keep_dims": True} if "keep_dims" in op.options else {}
    return build.reshape(again(op, build, inputs, (1,) * rank, **options), ())


@rule("tile-operand-batch", BINARY)
def tile_operand_batch(op: Op, build: Builder) -> Tensor:
    """An operand whose first axis is broadcast against a constant's is repeated by TILE."""
    inputs, shape = operands(op, 2), dims(op.outputs[0])
    runtime = [tensor for tensor in inputs if not stored(build, tensor).is_constant]
    if len(shape) != 4 or len(runtime) != 1:
        raise Declined("it is no op of rank 4 with one constant operand")
    source = at_rank(build, runtime[0], 4)
    if dims(source)[0] != 1 or shape[0] < 2:
        raise Declined("the first axis is not broadcast")
    multiples = build.ints([shape[0], 1, 1, 1])
    tiled = build.op("TILE", [source, multiples], with_size(dims(source), 0, shape[0]))
    return again(op, build, [tiled if tensor in runtime else tensor for tensor in inputs])


@rule("broadcast-select", "SELECT SELECT_V2")
def broadcast_select(op: Op, build: Builder) -> Tensor:
    """The condition of a select gets the output's rank, and each branch its shape."""
    inputs, shape = operands(op, 3), dims(op.outputs[0])
    condition, *branches = inputs
    if op.type == "SELECT" and condition.rank == 1:
        # Unlike SELECT_V2, this chooses whole entries of the first axis.
        condition = reshaped(build, condition, dims(condition) + (1,) * (len(shape) - 1))
    changed = [at_rank(build, condition, len(shape))] + [
        branch if dims(branch) in (shape, (), (1,)) else broadcast(build, branch, shape)
        for branch in branches
    ]
    if changed == inputs:
        raise Declined("its operands have those shapes")
    return build.op("SELECT_V2", changed, shape, like=op.outputs[0])
