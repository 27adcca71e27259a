"""Rules of the classic delegate for elementwise ops, selects and casts."""

from tflite_tac.graph import Tensor
from tflite_tac.graph.ops import (
    COMPARISONS,
    RELUS,
    SELECTS,
    group,
)
from tflite_tac.hardware.device import LOAD_FAILURE
from tflite_tac.hardware.litert.common.elementwise import FLOATS, alpha_mismatch, some_runtime_input
from tflite_tac.hardware.litert.common.terms import (
    GPU_BINARY,
)
from tflite_tac.hardware.node import Node
from tflite_tac.hardware.rulebook import Rules

rules = Rules()


@rules.requires("ADD MUL")
def limited_broadcast(node: Node) -> str | None:
    """Inputs whose ranks exceed 1 and differ are [1,h,w,c] with rank 3 or [1,1], or [b,h,w,c]
    with [b,c]."""
    short, long = sorted((node["left"].shape, node["right"].shape), key=len)
    if len(short) < 2 or len(short) == len(long):
        return None
    if len(long) == 4 and (
        (long[0] == 1 and (len(short) == 3 or short == (1, 1))) or short == (long[0], long[3])
    ):
        return None
    return f"it can't broadcast {list(short)} to {list(long)}"


@rules.requires("MUL")
def one_way_broadcast(node: Node) -> str | None:
    """Of inputs with one rank, one is at least as long as the other on every axis."""
    left, right = node["left"].shape, node["right"].shape
    if len(left) != len(right) or tuple(map(max, left, right)) in (left, right):
        return None
    return f"it broadcasts both {list(left)} and {list(right)}"


def _uses(node: Node, tensor: Tensor) -> int:
    """An op that reads the tensor twice counts twice."""
    subgraph = node.look_around()
    return sum(subgraph.ops[at].inputs.count(tensor) for at in {*subgraph.readers.get(tensor, ())})


@rules.requires(COMPARISONS)
def result_becomes_float(node: Node) -> str | None:
    """The result has one reader: a CAST, SELECT or SELECT_V2 with a float output."""
    if (count := _uses(node, node.output)) != 1:
        return f"its result has {count} readers; it needs exactly 1"
    reader = node.look_around().ops[node.look_around().readers[node.output][0]]
    is_float = bool(reader.outputs) and reader.outputs[0].dtype in FLOATS
    if reader.type in ("CAST", "SELECT", "SELECT_V2") and is_float:
        return None
    return f"its result goes to {reader.label}, not to a CAST or SELECT with a float output"


@rules.requires("CAST")
def castable_types(node: Node) -> str | None:
    """It casts between BOOL and a float, or among FLOAT32 and INT32."""
    types = {node["input"].dtype, node.output.dtype}
    if types <= {"FLOAT32", "INT32"} or ("BOOL" in types and not types.isdisjoint(FLOATS)):
        return None
    return f"it casts {node['input'].dtype} to {node.output.dtype}"


@rules.requires("CAST")
def lone_bool_cast(node: Node) -> str | None:
    """A BOOL input comes from an op and has no other reader, and the output has one reader."""
    source = node["input"]
    if source.dtype != "BOOL":
        return None
    if source not in node.look_around().producers:
        return "its BOOL input does not come from an op"
    for tensor in (source, node.output):
        if (count := _uses(node, tensor)) != 1:
            return f"{node.name(tensor)} has {count} readers; a cast from BOOL needs exactly 1"
    return None


@rules.requires(SELECTS)
def float_branches(node: Node) -> str | None:
    """The branches are floats, and one of rank 2 is not constant."""
    for branch in (node["then"], node["else"]):
        if branch.dtype not in FLOATS:
            return f"{node.name(branch)} is {branch.dtype}, not a float"
        if branch.rank == 2 and branch.is_constant:
            return f"{node.name(branch)} is a constant of rank 2"
    return None


@rules.hazard(
    group(COMPARISONS, RELUS, "ADD ADD_N MUL"), "constant-inputs", LOAD_FAILURE, "fold the op away"
)
def constant_inputs(node: Node) -> str | None:
    """Every input is constant."""
    return None if node.runtime_inputs else "every input is constant"


@rules.hazard(
    group(
        COMPARISONS,
        "DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND",
    ),
    "repeated-input",
    LOAD_FAILURE,
    "simplify the op away",
)
def repeated_input(node: Node) -> str | None:
    """Both inputs are the same tensor."""
    return "both inputs are the same tensor" if node["left"] is node["right"] else None


@rules.hazard(
    GPU_BINARY, "constant-batch", LOAD_FAILURE, "RESHAPE the op's tensors to a first axis of 1"
)
def constant_batch(node: Node) -> str | None:
    """A constant input has rank 4, and a first axis longer than 1."""
    for tensor in node.present_inputs if node.runtime_inputs else ():
        if tensor.is_constant and tensor.rank == 4 and tensor.shape[0] != 1:
            return f"the delegate can't read a constant of shape {list(tensor.shape)}"
    return None


@rules.hazard("PRELU", "prelu-alpha-shape", LOAD_FAILURE, "store one alpha for each channel")
def prelu_alpha_shape(node: Node) -> str | None:
    """`alpha` is neither a vector of C values nor the input's HxWxC, or is not constant."""
    return alpha_mismatch(node) if node["alpha"].is_constant else "alpha is computed at run time"


rules.requires(
    "DIV SUB FLOOR_DIV FLOOR_MOD MAXIMUM MINIMUM POW SQUARED_DIFFERENCE LOGICAL_AND GATHER"
)(some_runtime_input)
