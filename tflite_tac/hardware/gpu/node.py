"""An op as a GPU delegate sees it."""

from tflite_tac.graph import Op, Subgraph, Tensor
from tflite_tac.hardware.gpu.forms import Form

Shape = tuple[int, ...]


class Node:
    """An op that has every input that its form requires, and an output.

    Where the op reads the DEQUANTIZE of a float16 constant, the node reads that constant.

    A verdict is reused for like ops (see `graph.repeats`) unless a rule has used `subgraph`.
    So a rule must not go by a tensor's name, or by the values of weights.
    """

    __slots__ = ("_subgraph", "form", "inputs", "is_general", "op", "options", "output")

    def __init__(self, op: Op, subgraph: Subgraph, form: Form) -> None:
        self.op = op
        self._subgraph = subgraph
        self.form = form
        self.options = op.options
        self.output = op.outputs[0]
        self.inputs = list(op.inputs)
        self.is_general = True
        for position, tensor in enumerate(op.inputs):
            producer = subgraph.producer(tensor) if tensor is not None else None
            if producer is not None and producer.type == "DEQUANTIZE":
                self.is_general = False
                if is_fp16_weight(producer):
                    self.inputs[position] = producer.inputs[0]

    @property
    def subgraph(self) -> Subgraph:
        self.is_general = False
        return self._subgraph

    def dequantizer(self, tensor: Tensor) -> Op | None:
        """The DEQUANTIZE that writes one of the inputs."""
        producer = self._subgraph.producer(tensor)
        return producer if producer and producer.type == "DEQUANTIZE" else None

    def __getitem__(self, name: str) -> Tensor:
        """A required input."""
        tensor = self.inputs[self.form.positions[name]]
        assert tensor is not None
        return tensor

    def get(self, name: str) -> Tensor | None:
        """An input that may be absent."""
        position = self.form.positions.get(name, len(self.inputs))
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def present_inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def runtime_inputs(self) -> list[Tensor]:
        return [t for t in self.inputs if t is not None and not t.is_constant]

    def name(self, tensor: Tensor) -> str:
        """What a message calls one of the node's tensors."""
        if tensor not in self.inputs:
            position = self.op.outputs.index(tensor)
            return f"output {position}" if position else "output"
        position = self.inputs.index(tensor)
        if position >= len(self.form.inputs):
            return f"input {position}"
        name = self.form.inputs[position]
        return f"{name} input" if name in ("left", "right", "then", "else") else name


def is_fp16_weight(op: Op) -> bool:
    """Whether the op is the DEQUANTIZE of a float16 constant, which both delegates look through."""
    if op.type != "DEQUANTIZE":
        return False
    source = op.input(0)
    return source is not None and source.dtype == "FLOAT16" and source.is_constant


def bhwc(shape: Shape) -> Shape:
    """The delegates' layout. The first axis is always the batch, which NumPy would pad instead."""
    if len(shape) < 2:
        return (*shape, 1, 1, 1, 1)[:4]
    return (shape[0], *(1,) * (4 - len(shape)), *shape[1:])[:4]


def right_aligned(shape: Shape, rank: int = 4) -> Shape:
    """The shape as broadcasting reads it."""
    return (1,) * (rank - len(shape)) + shape


def is_vector(shape: Shape) -> bool:
    """Whether only the last axis is longer than 1."""
    return bool(shape) and all(size == 1 for size in shape[:-1])


def spread(shape: Shape, rank: int) -> Shape:
    """Where the axes of a shape belong in BHWC, when it is broadcast to a tensor of that rank."""
    return bhwc(right_aligned(shape, rank))


def layout_axes(rank: int) -> Shape:
    """For each axis of a tensor, its position in BHWC."""
    return (0, *range(5 - rank, 4))[:rank]


def resizable_axes(tensor: Tensor) -> set[int]:
    return {axis for axis, size in enumerate(tensor.shape_signature) if size == -1}
