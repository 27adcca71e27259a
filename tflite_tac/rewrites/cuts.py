"""Slices in the plain form that the GPU takes: forwards, in bounds, and keeping every axis."""

from dataclasses import dataclass, replace

from tflite_tac.graph import Tensor
from tflite_tac.rewrites.builder import Builder
from tflite_tac.rewrites.dims import dims
from tflite_tac.rewrites.rule import Declined


@dataclass(frozen=True)
class Cut:
    """What a slice takes of one axis of its input, with bounds as in Python."""

    size: int
    """Of the input's axis, as in `Dims`."""
    begin: int | None = None
    end: int | None = None
    stride: int = 1
    is_dropped: bool = False

    @property
    def taken(self) -> range:
        return range(abs(self.size))[self.begin : self.end : self.stride]

    @property
    def length(self) -> int:
        if self.is_dropped:
            return 1
        return -max(len(self.taken), 1) if self.size < 0 else len(self.taken)

    @property
    def is_whole(self) -> bool:
        if self.size < 0:
            return not self.begin and self.end is None and self.stride == 1
        return self.taken == range(self.size)

    def mirrored(self) -> "Cut":
        """The same values, taken from the reversed axis."""
        begin, end = (None if bound is None else ~bound for bound in (self.begin, self.end))
        return replace(self, begin=begin, end=end, stride=-self.stride)

    def clamped(self) -> "Cut":
        if self.size < 0:
            return self
        taken = self.taken
        if not taken:
            raise Declined("the slice is empty")
        stride = self.stride if len(taken) > 1 else 1
        return replace(self, begin=taken[0], end=taken[-1] + 1, stride=stride)


def sliced(build: Builder, source: Tensor, cuts: list[Cut]) -> Tensor:
    """Takes a cut with a positive stride for each axis."""
    cuts = [cut.clamped() for cut in cuts]
    if all(cut.is_whole for cut in cuts):
        return source
    shape = [cut.length for cut in cuts]
    begin = build.ints([cut.begin or 0 for cut in cuts])
    # SLICE takes more types on the GPU, but makes a dynamic tensor of a resizable one.
    if not source.is_resizable and all(cut.stride == 1 for cut in cuts):
        return build.op("SLICE", [source, begin, build.ints(shape)], shape)
    end = build.ints([cut.end or 0 for cut in cuts])
    strides = build.ints([cut.stride for cut in cuts])
    end_mask = sum(1 << axis for axis, cut in enumerate(cuts) if cut.end is None)
    return build.op("STRIDED_SLICE", [source, begin, end, strides], shape, end_mask=end_mask)


def sliced_along(
    build: Builder, source: Tensor, axis: int, begin: int, end: int | None, stride: int = 1
) -> Tensor:
    cuts = [Cut(size) for size in dims(source)]
    cuts[axis] = Cut(cuts[axis].size, begin, end, stride)
    return sliced(build, source, cuts)
