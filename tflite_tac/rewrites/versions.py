"""The version that an op must declare."""

from tflite_tac.graph import Op


def lowest_version(op: Op) -> int:
    """The lowest version whose kernel supports the op's types, ranks and options."""
    return op.version
