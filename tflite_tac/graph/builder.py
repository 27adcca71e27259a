"""Put ops together one by one: for rewrites, calibration cases, examples and tests."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import ArrayLike

from tflite_tac.graph import Model, Op, Quantization, Signature, Subgraph, Tensor, constant
from tflite_tac.graph.builtin import options_for


class GraphBuilder:
    """Collects the ops of one subgraph. It infers no shapes and checks nothing."""

    def __init__(self, name: str = "main") -> None:
        self.name = name
        self.inputs: list[Tensor] = []
        self.ops: list[Op] = []
        self._names = 0

    def tensor(
        self, shape: Sequence[int], dtype: str = "FLOAT32", name: str = "", **fields: Any
    ) -> Tensor:
        """A tensor for an op to write. A size of -n is resizable, and is stored as n."""
        stored = tuple(abs(int(size)) for size in shape)
        is_resizable = any(size < 0 for size in shape)
        signature = tuple(max(int(size), -1) for size in shape) if is_resizable else ()
        return Tensor(name or self._name("t"), dtype, stored, signature, **fields)

    def tensor_like(
        self, shape: Sequence[int], like: Tensor, dtype: str | None = None, name: str = ""
    ) -> Tensor:
        """A tensor with the type and quantization of `like`, or of `dtype` and unquantized."""
        quantization = like.quantization if dtype is None else None
        return self.tensor(shape, dtype or like.dtype, name, quantization=quantization)

    def input(
        self, shape: Sequence[int], dtype: str = "FLOAT32", name: str = "", **fields: Any
    ) -> Tensor:
        self.inputs.append(self.tensor(shape, dtype, name or self._name("input"), **fields))
        return self.inputs[-1]

    def constant(
        self, values: ArrayLike, dtype: str = "FLOAT32", quantization: Quantization | None = None
    ) -> Tensor:
        return constant(values, dtype, self._name("const"), quantization)

    def ints(self, values: ArrayLike) -> Tensor:
        """An INT32 constant: axes, a shape, paddings."""
        return self.constant(values, "INT32")

    def add(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        *,
        version: int = 1,
        **options: Any,
    ) -> Op:
        """Append an op that writes the given tensors."""
        op = Op(op_type, tuple(inputs), tuple(outputs), options_for(op_type, **options), version)
        return self.append(op)

    def append(self, op: Op) -> Op:
        self.ops.append(op)
        return op

    def op(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[int] | None = None,
        *,
        like: Tensor | None = None,
        dtype: str | None = None,
        name: str = "",
        **options: Any,
    ) -> Tensor:
        """Append an op with one output, which by default is like the first input."""
        like = like or inputs[0]
        if like is None:
            raise ValueError(f"{op_type} lacks its first input")
        if shape is None:
            shape = like.shape_signature or like.shape
        output = self.tensor_like(shape, like, dtype, name or self._name(op_type.lower()))
        self.add(op_type, inputs, [output], **options)
        return output

    def subgraph(self, *outputs: Tensor) -> Subgraph:
        return Subgraph(self.name, tuple(self.inputs), outputs, tuple(self.ops))

    def model(self, *outputs: Tensor, callees: Sequence[Subgraph] = ()) -> Model:
        """This graph as subgraph 0 and signature `serving_default`, then those that it calls."""
        main = self.subgraph(*outputs)
        return Model((main, *callees), (signature_of(main, "serving_default", 0),))

    def _name(self, stem: str) -> str:
        self._names += 1
        return f"{stem}_{self._names}"


def signature_of(subgraph: Subgraph, key: str, index: int) -> Signature:
    """A signature that calls each input and output by its tensor's name."""
    inputs, outputs = (
        tuple((tensor.name, tensor) for tensor in ends)
        for ends in (subgraph.inputs, subgraph.outputs)
    )
    return Signature(key, index, inputs, outputs)
