"""What a rule builds its proposal with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike, NDArray

from tflite_tac.graph import Op, Quantization, Tensor, constant
from tflite_tac.graph.builtin import options_for
from tflite_tac.limits import MAX_FOLDED_BYTES, MAX_OPS_PER_REWRITE, MAX_RANK
from tflite_tac.rewrites.declined import Declined
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.versions import lowest_version

Producer = Callable[[Tensor, bool], Op | None]
"""Given a tensor, and whether to look at the graph as it was before this pass."""


class Builder:
    """Collects new ops in running order. Shapes are `Dims`, and nothing is inferred."""

    def __init__(self, stem: str, producer: Producer, allow_lossy: bool) -> None:
        self.ops: list[Op] = []
        self.is_lossy = False
        self.looked_back = False
        self._stem = stem
        self._producer = producer
        self._allow_lossy = allow_lossy

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that writes the tensor now, if its inputs may be read in its place."""
        self.looked_back = True
        return self._producer(tensor, False)

    def former_producer(self, tensor: Tensor) -> Op | None:
        """The op that wrote it before other rules had their turn, for patterns of several ops."""
        self.looked_back = True
        return self._producer(tensor, True)

    def lossy(self, reason: str) -> None:
        """Mark the proposal as changing results beyond float rounding."""
        if not self._allow_lossy:
            raise Declined(f"{reason}, which needs --allow-lossy")
        self.is_lossy = True

    def tensor(self, shape: Sequence[int], like: Tensor, dtype: str | None = None) -> Tensor:
        """A tensor with the type and quantization of `like`, or of `dtype` and unquantized."""
        if len(shape) > MAX_RANK or any(abs(size) >= 2**31 for size in shape):
            raise Declined("a shape is too large")
        quantization = like.quantization if dtype is None else None
        if quantization and (quantization.per_channel or quantization.details):
            raise Declined(f"{like.name!r} is not quantized per tensor")
        resizable = any(size < 0 for size in shape)
        return Tensor(
            self._stem,
            dtype or like.dtype,
            tuple(abs(int(size)) for size in shape),
            tuple(max(int(size), -1) for size in shape) if resizable else (),
            quantization,
        )

    def constant(
        self, values: ArrayLike, dtype: str, quantization: Quantization | None = None
    ) -> Tensor:
        tensor = constant(values, dtype, f"{self._stem}/const", quantization)
        check_size(tensor.nbytes)
        if not tensor.elements and tensor.rank != 1:
            raise Declined("a constant would be empty")
        return tensor

    def ints(self, values: ArrayLike) -> Tensor:
        """An INT32 constant: axes, a shape, a permutation, bounds."""
        return self.constant(values, "INT32")

    def add(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        **options: Any,
    ) -> None:
        """Append a new op, at the lowest version that it needs."""
        self.append(Op(op_type, tuple(inputs), tuple(outputs), options_for(op_type, **options)))

    def append(self, op: Op) -> None:
        """Append an op that was made by hand or with `dataclasses.replace`, setting its version."""
        if len(self.ops) >= MAX_OPS_PER_REWRITE:
            raise Declined(f"it would take more than {MAX_OPS_PER_REWRITE} ops")
        self.ops.append(replace(op, version=lowest_version(op)))

    def op(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        shape: Sequence[int],
        *,
        like: Tensor | None = None,
        dtype: str | None = None,
        **options: Any,
    ) -> Tensor:
        """Append an op with one output, whose type is by default that of the first input."""
        output = self.tensor(shape, like or present(inputs[0]), dtype)
        self.add(op_type, inputs, [output], **options)
        return output

    def reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """No op is added for a constant, or for a tensor that has the shape already."""
        shape = tuple(shape)
        if shape == dims(tensor) and sum(size < 0 for size in shape) <= 1:
            return tensor
        if tensor.is_constant and not tensor.sparsity:
            return self._reshape_constant(tensor, shape)
        return self.copy(tensor, shape)

    def copy(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        """A RESHAPE op, whether or not the shape changes."""
        if sum(size < 0 for size in shape) > 1:
            raise Declined("a RESHAPE can have only one resizable dimension")
        output = self.tensor(shape, tensor)
        if not output.elements or (output.elements != tensor.elements and not output.is_resizable):
            raise Declined(f"shape {list(tensor.shape)} does not fit {list(shape)}")
        wanted = output.shape_signature or output.shape
        # An empty constant has no buffer, so the runtime would not take it for a constant.
        self.add(
            "RESHAPE",
            [tensor, self.ints(wanted)] if wanted else [tensor],
            [output],
            new_shape=wanted,
        )
        return output

    def _reshape_constant(self, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        shown = self.tensor(shape, tensor)
        if shown.elements != tensor.elements or shown.is_resizable:
            raise Declined(f"shape {list(tensor.shape)} does not fit {list(shape)}")
        if tensor.external_buffer:
            return self.copy(tensor, shape)
        return replace(shown, name=f"{self._stem}/const", data=tensor.data)


def present(tensor: Tensor | None) -> Tensor:
    if tensor is None:
        raise Declined("an input is missing")
    return tensor


def operands(op: Op, count: int) -> list[Tensor]:
    """The op's first inputs, all present."""
    return [present(op.input(position)) for position in range(count)]


def values_of(tensor: Tensor) -> NDArray[Any]:
    values = tensor.values()
    if values is None:
        raise Declined(f"{tensor.name!r} is not a plain constant")
    return values


def ints_of(tensor: Tensor) -> tuple[int, ...]:
    """A short constant of integers: axes, a shape, bounds."""
    values = tensor.ints() if tensor.elements <= MAX_OPS_PER_REWRITE else None
    if values is None:
        raise Declined(f"{tensor.name!r} is not a short integer constant")
    return values


def check_size(nbytes: int) -> None:
    """Call this before making a constant whose size the model dictates."""
    if nbytes > MAX_FOLDED_BYTES:
        raise Declined(f"a constant would take {nbytes:,} bytes; the limit is {MAX_FOLDED_BYTES:,}")
