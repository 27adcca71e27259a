"""Matrix products in forms that the GPU refuses or gets wrong."""

import numpy as np

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands, values_of
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims, fixed, merged
from tflite_tac.rewrites.idioms.basics import activated, again, broadcast, filled, float_input
from tflite_tac.rewrites.idioms.weights import reshaped, stored, transposed
from tflite_tac.rewrites.rule import rule


@rule("flatten-before-fully-connected", "FULLY_CONNECTED")
def flatten_before_fully_connected(op: Op, build: Builder) -> Tensor:
    """FULLY_CONNECTED gets its input as a matrix, from a RESHAPE."""
    source, weights = operands(op, 2)
    (output,) = op.outputs
    units, depth = fixed(*dims(weights))
    if source.rank == 2 and dims(source)[1] == depth:
        raise Declined("its input is such a matrix already")
    if source.elements % depth:
        raise Declined("its weights do not divide its input")
    rows = merged(dims(source)) // depth
    inputs = [build.reshape(source, (rows, depth)), *op.inputs[1:]]
    product = again(op, build, inputs, (rows, units), keep_num_dims=False)
    return build.reshape(product, dims(output))


@rule("fold-zero-product", "FULLY_CONNECTED")
def fold_zero_product(op: Op, build: Builder) -> Tensor:
    """A float FULLY_CONNECTED of zeros, such as an RNN's first state, becomes its bias."""
    source, weights = float_input(op), stored(build, operands(op, 2)[1])
    if values_of(stored(build, source)).any():
        raise Declined("its input is not all zeros")
    if not weights.is_quantized and not np.isfinite(values_of(weights)).all():
        raise Declined("a weight is not finite")
    bias = op.input(2) or filled(build, 0, source)
    return activated(op, build, broadcast(build, bias, dims(op.outputs[0])))


@rule("swap-matmul-operands", "BATCH_MATMUL")
def swap_matmul_operands(op: Op, build: Builder) -> Tensor:
    """BATCH_MATMUL with a constant left operand becomes the transpose of the swapped product."""
    left, right = operands(op, 2)
    (output,) = op.outputs
    if not stored(build, left).is_constant or stored(build, right).is_constant:
        raise Declined("the left operand is not the only constant one")
    if left.dtype != right.dtype:
        raise Declined("its operands differ in type, and the kernel takes only that order")
    first = right if op.options.get("adj_y") else _flipped(build, right)
    second = left if op.options.get("adj_x") else _flipped(build, left)
    *batch, rows, columns = dims(output)
    return _flipped(build, build.op(op.type, [first, second], (*batch, columns, rows), like=output))


@rule("transpose-matmul-operands", "BATCH_MATMUL")
def transpose_matmul_operands(op: Op, build: Builder) -> Tensor:
    """The `adj_x` and `adj_y` of BATCH_MATMUL become TRANSPOSEs."""
    flags = [op.options.get("adj_x"), op.options.get("adj_y")]
    if not any(flags):
        raise Declined("it transposes neither operand")
    pairs = zip(operands(op, 2), flags, strict=True)
    inputs = [_flipped(build, tensor) if flag else tensor for tensor, flag in pairs]
    return again(op, build, inputs, adj_x=False, adj_y=False)


@rule("flatten-matmul-batches", "BATCH_MATMUL")
def flatten_matmul_batches(op: Op, build: Builder) -> Tensor:
    """BATCH_MATMUL that shares one right matrix among its batches becomes one plain product."""
    left, right = operands(op, 2)
    if any(size != 1 for size in dims(right)[:-2]) or left.rank == right.rank == 2:
        raise Declined("it has no batches that share one right matrix")
    if op.options.get("adj_x"):
        left = _flipped(build, left)
    *rows, depth = dims(left)
    inputs = [
        reshaped(build, left, (merged(rows), depth)),
        reshaped(build, right, dims(right)[-2:]),
    ]
    shape = dims(op.outputs[0])
    return build.reshape(again(op, build, inputs, (merged(rows), shape[-1]), adj_x=False), shape)


@rule("tile-matmul-batches", "BATCH_MATMUL")
def tile_matmul_batches(op: Op, build: Builder) -> Tensor:
    """The batch axes that BATCH_MATMUL broadcasts are repeated by TILE."""
    inputs, batches = operands(op, 2), dims(op.outputs[0])[:-2]
    if all(dims(tensor)[:-2] == batches for tensor in inputs):
        raise Declined("it broadcasts nothing")
    return again(op, build, [broadcast(build, t, batches + dims(t)[-2:]) for t in inputs])


@rule("swap-fully-connected", "FULLY_CONNECTED")
def swap_fully_connected(op: Op, build: Builder) -> Tensor:
    """A float FULLY_CONNECTED with a constant input and run-time weights swaps the two."""
    source, weights = operands(op, 2)
    if not stored(build, source).is_constant or stored(build, weights).is_constant:
        raise Declined("the input is not the only constant operand")
    if {source.dtype, weights.dtype} != {"FLOAT32"}:
        raise Declined("its operands are not FLOAT32")
    units, depth = dims(weights)
    rows = source.elements // fixed(depth)[0]
    inputs = [weights, reshaped(build, source, (rows, depth)), None]
    product = _flipped(build, build.op(op.type, inputs, (units, rows)))
    if bias := op.input(2):
        product = build.op("ADD", [product, bias], dims(product))
    return build.reshape(activated(op, build, product), dims(op.outputs[0]))


def _flipped(build: Builder, matrices: Tensor) -> Tensor:
    *batch, rows, columns = range(matrices.rank)
    return transposed(build, matrices, (*batch, columns, rows))
