"""Ops that only move values, so that a change of type gives the same result before or after."""

from dataclasses import replace

from tflite_tac.graph import Op, Tensor

_FIRST = """RESHAPE SQUEEZE EXPAND_DIMS TRANSPOSE SLICE STRIDED_SLICE GATHER GATHER_ND TILE
    BROADCAST_TO REVERSE_V2 UNPACK SPLIT_V PAD MIRROR_PAD SPACE_TO_DEPTH DEPTH_TO_SPACE
    SPACE_TO_BATCH_ND BATCH_TO_SPACE_ND"""

MOVERS: dict[str, slice] = {
    **dict.fromkeys(_FIRST.split(), slice(0, 1)),
    **dict.fromkeys(("CONCATENATION", "PACK"), slice(None)),
    **dict.fromkeys(("SPLIT", "FILL"), slice(1, 2)),
    **dict.fromkeys(("SELECT", "SELECT_V2"), slice(1, 3)),
    "PADV2": slice(0, 3, 2),
    "DYNAMIC_UPDATE_SLICE": slice(0, 2),
}
"""The inputs that hold each one's values. Some also add zeros."""


def moved(op: Op) -> list[Tensor]:
    return [tensor for tensor in op.inputs[MOVERS[op.type]] if tensor is not None]


def with_moved(op: Op, values: list[Tensor], outputs: list[Tensor]) -> Op:
    """The same op on other values."""
    inputs = list(op.inputs)
    inputs[MOVERS[op.type]] = values
    return replace(op, inputs=tuple(inputs), outputs=tuple(outputs))
