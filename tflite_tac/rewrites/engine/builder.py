"""What a rule builds its proposal with."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.ranges import MAX_LOOK_BACK, Ranges
from tflite_tac.graph import Op, Quantization, Tensor
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.limits import MAX_FOLDED_BYTES, MAX_OPS_PER_REWRITE, MAX_RANK, MAX_UNROLLED_OPS
from tflite_tac.rewrites.versions import lowest_version


class Declined(Exception):
    """Raised by a rule, or by the builder on its behalf, with the reason why it does not fit."""


class Neighbours:
    """What a rule may know of the graph around its op. This base knows nothing."""

    def producer(self, tensor: Tensor, former: bool = False) -> Op | None:
        """With `former`, in the graph as it was before this sweep."""
        return None

    def readers(self, tensor: Tensor) -> list[Op]:
        return []

    def must_be_written(self, tensor: Tensor) -> bool:
        """Whether more than ops depend on it, as on a model's output."""
        return False

    def may_absorb(self, op: Op, needed: Iterable[Tensor]) -> bool:
        """Whether the op still awaits its turn, and these tensors are computed by now."""
        return False


class Builder(GraphBuilder):
    """A GraphBuilder that sets ops' versions, and declines what would pass a limit."""

    max_ops = MAX_OPS_PER_REWRITE
    max_buffer_bytes = math.inf
    """The least among the devices."""

    def __init__(self, stem: str, neighbours: Neighbours, allow_lossy: bool) -> None:
        super().__init__(stem)
        self.is_lossy = False
        self.seen: list[Op] = []
        """The other ops that the rule has asked for."""
        self.absorbed: dict[Op, Sequence[Tensor]] = {}
        self._neighbours = neighbours
        self._allow_lossy = allow_lossy

    def producer(self, tensor: Tensor) -> Op | None:
        """The op that writes the tensor now, if its inputs may be read in its place."""
        return self._look_back(tensor, former=False)

    def former_producer(self, tensor: Tensor) -> Op | None:
        """The op that wrote it before other rules had their turn, for patterns of several ops."""
        return self._look_back(tensor, former=True)

    def readers(self, tensor: Tensor) -> list[Op]:
        """The ops that read the tensor, in running order. An earlier one may turn out dead."""
        found = self._neighbours.readers(tensor)
        self.seen += found
        return found

    def only_reader(self, tensor: Tensor) -> Op | None:
        """The op that reads the tensor, if neither another op nor the app does."""
        found = self.readers(tensor)
        is_only = len(found) == 1 and not self._neighbours.must_be_written(tensor)
        return found[0] if is_only else None

    def is_used(self, tensor: Tensor) -> bool:
        return bool(self.readers(tensor)) or self._neighbours.must_be_written(tensor)

    def siblings(self, op: Op) -> list[Op]:
        """The later ops of the same type that have the same first input."""
        readers = self.readers(present(op.input(0)))
        later = readers[readers.index(op) + 1 :] if op in readers else []
        return [each for each in later if each.type == op.type and each.input(0) is op.input(0)]

    def absorb(self, op: Op, *results: Tensor) -> None:
        """Let these tensors stand for the outputs of a later op, which then goes too.

        An earlier op needs no such call: it is absorbed when nothing reads it any more.
        """
        self.absorbed[op] = results

    def ranges(self) -> Ranges:
        """What the ops before this one show of tensors' values."""
        return Ranges(self.producer, max_visits=MAX_LOOK_BACK)

    def lossy(self, reason: str) -> None:
        """Mark the proposal as changing results beyond float rounding."""
        if not self._allow_lossy:
            raise Declined(f"{reason}, which needs --allow-lossy")
        self.is_lossy = True

    def tensor_like(
        self, shape: Sequence[int], like: Tensor, dtype: str | None = None, name: str = ""
    ) -> Tensor:
        if len(shape) > MAX_RANK or any(abs(size) >= 2**31 for size in shape):
            raise Declined("a shape is too large")
        tensor = super().tensor_like(shape, like, dtype, name)
        if tensor.quantization and (tensor.quantization.per_channel or tensor.quantization.details):
            raise Declined(f"{like.name!r} is not quantized per tensor")
        return tensor

    def constant(
        self, values: ArrayLike, dtype: str = "FLOAT32", quantization: Quantization | None = None
    ) -> Tensor:
        try:
            with np.errstate(invalid="raise"):
                tensor = super().constant(values, dtype, quantization)
        except (FloatingPointError, OverflowError):
            raise Declined(f"a constant does not fit {dtype}") from None
        check_size(tensor.nbytes)
        if not tensor.elements and tensor.rank != 1:
            raise Declined("a constant would be empty")
        # A file can't tell an empty buffer from none, and the plan must fit the graph as read back.
        return tensor if tensor.elements else replace(tensor, data=None)

    def append(self, op: Op) -> Op:
        """Append the op at the lowest version that it needs."""
        if len(self.ops) >= self.max_ops:
            raise Declined(f"it would take more than {self.max_ops} ops")
        return super().append(replace(op, version=lowest_version(op)))

    def keep_version(self, old: Op) -> None:
        """The last op declares the version that this one does, if it needs no more than this.

        Converters may declare less than the tables say. A raised one keeps an op off a delegate.
        """
        if (new := self.ops[-1]).version <= lowest_version(old):
            self.ops[-1] = replace(new, version=old.version)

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
        output = self.tensor_like(shape, tensor)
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
        shown = self.tensor_like(shape, tensor)
        if shown.elements != tensor.elements or shown.is_resizable:
            raise Declined(f"shape {list(tensor.shape)} does not fit {list(shape)}")
        if tensor.external_buffer:
            return self.copy(tensor, shape)
        return replace(shown, name=self._name("const"), data=tensor.data)

    def _look_back(self, tensor: Tensor, former: bool) -> Op | None:
        if op := self._neighbours.producer(tensor, former):
            self.seen.append(op)
        return op

    def _name(self, stem: str) -> str:
        return f"{self.name}/const" if stem == "const" else self.name


class _PassBuilder(Builder):
    max_ops = MAX_UNROLLED_OPS


def builder_for(name: str, step: str, allow_lossy: bool = False) -> Builder:
    """For a pass, which may make many ops and looks at the graph by itself."""
    return _PassBuilder(f"{name[-200:]}/{step}", Neighbours(), allow_lossy)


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
