"""Matrix products in forms that the GPU refuses or gets wrong."""

from tflite_tac.graph import Op, Tensor
from tflite_tac.rewrites.builder import Builder, operands
from tflite_tac.rewrites.dims import dims, merged
from tflite_tac.rewrites.rule import Declined, rule
from tflite_tac.rewrites.weights import stored, transposed


@rule("flatten-before-fully-connected", "FULLY_CONNECTED")
def flatten_before_fully_connected(op: Op, build: Builder) -> Tensor:
    """FULLY_CONNECTED gets its input as a matrix, from a RESHAPE."""
    source, weights = operands(op, 2)
    (output,) = op.outputs
    units, depth = weights.shape
    if source.rank == 2 and dims(source)[1] == depth:
        raise Declined("its input is such a matrix already")
    if source.elements % depth:
        raise Declined("its weights do not divide its input")
    rows = merged(dims(source)) // depth
    inputs = [build.reshape(source, (rows, depth)), *op.inputs[1:]]
    options = {**op.options, "keep_num_dims": False}
    product = build.op(op.type, inputs, (rows, units), like=output, **options)
    return build.reshape(product, dims(output))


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
    options = {**op.options, "adj_x": False, "adj_y": False}
    return build.op(op.type, inputs, dims(op.outputs[0]), like=op.outputs[0], **options)


def _flipped(build: Builder, matrices: Tensor) -> Tensor:
    *batch, rows, columns = range(matrices.rank)
    return transposed(build, matrices, (*batch, columns, rows))
