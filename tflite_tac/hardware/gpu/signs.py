"""What can be said of a tensor's sign from the ops before it."""

from tflite_tac.graph import Activation, Subgraph, Tensor
from tflite_tac.hardware.gpu.forms import POOLS, RESIZES

REACH = 6
"""How far a chain of ops is followed. Longer ones are not seen in converted models."""

_RECTIFIERS = (Activation.RELU, Activation.RELU6)
_NEVER_NEGATIVE = ("RELU", "RELU6", "RELU_0_TO_1", "ABS", "LOGISTIC", "EXP", "SQRT", "SQUARE")
_KEEPS_SIGN = f"{POOLS} {RESIZES} MEAN SUM RESHAPE TRANSPOSE SLICE STRIDED_SLICE PAD".split()


def is_never_negative(tensor: Tensor | None, subgraph: Subgraph) -> bool:
    """False where that can't be shown."""
    for _ in range(REACH):
        op = subgraph.producer(tensor) if tensor else None
        if op is None:
            break
        if op.type in _NEVER_NEGATIVE or op.options.get("fused_activation_function") in _RECTIFIERS:
            return True
        tensor = op.input(0) if op.type in _KEEPS_SIGN else None
    return False
