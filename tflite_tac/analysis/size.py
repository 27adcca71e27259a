"""About how many bytes some ops take in a file, without writing one."""

from collections.abc import Iterable

from tflite_tac.graph import Op, Tensor

# An op's own table, and those of its output and of a short constant.
_OP_BYTES = 200
# A float scale and an int64 zero point.
_CHANNEL_BYTES = 12


def stored_bytes(ops: Iterable[Op]) -> int:
    """Their tables and the constants that they read. Constants that share a buffer count once."""
    ops = list(ops)
    constants = {id(t.data): t for op in ops for t in op.inputs if t and t.data is not None}
    return _OP_BYTES * len(ops) + sum(map(_constant_bytes, constants.values()))


def _constant_bytes(tensor: Tensor) -> int:
    size = len(tensor.data or b"")
    if tensor.quantization:
        size += _CHANNEL_BYTES * len(tensor.quantization.scale)
    for level in tensor.sparsity.dimensions if tensor.sparsity else ():
        size += sum(array.nbytes for array in (level.segments, level.indices) if array is not None)
    return size
