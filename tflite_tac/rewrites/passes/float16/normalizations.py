"""Compute a normalization, or as much of it as can be found, in a safe form."""

import math
from collections.abc import Callable
from functools import cached_property, partial

from tflite_tac.analysis.dims import dims
from tflite_tac.analysis.normalizations import Normalization
from tflite_tac.analysis.normalized import Normalized, normalized
from tflite_tac.graph import Op, Tensor
from tflite_tac.hardware.float16.formulas import way_to_root
from tflite_tac.hardware.float16.survey import ROOMY, Survey
from tflite_tac.rewrites.builder import Builder
from tflite_tac.rewrites.emit.basics import activated, clone_op
from tflite_tac.rewrites.emit.float16 import RootMeanSquare, apply, fused_layer_norm, reduce, times
from tflite_tac.rewrites.passes.float16.rescale import Rescaling

Mends = dict[Op, Callable[[], Tensor]]
"""For each op to replace, what emits the new definition of its output."""


class SafeNormalization:
    def __init__(
        self, build: Builder, survey: Survey, norm: Normalization, wide: Rescaling, may_fuse: bool
    ) -> None:
        self.build, self.survey, self.norm, self.wide = build, survey, norm, wide
        self.may_fuse = may_fuse
        self.scale = wide.scale if norm.source in wide.tensors and not norm.offset else 1.0
        self.factor = math.sqrt(norm.gain) / self.scale
        """The original's root, over that of the mean of squares which is emitted."""

    def mends(self) -> Mends:
        """The root is replaced too, and is dead afterwards unless something else reads it."""
        norm, uses = self.norm, normalized(self.survey.subgraph, self.norm)
        found: Mends = {use.op: partial(self._use, use) for use in uses}
        if norm.root is None:
            # An unknown way to a root needs the mean at a size that float16 may not have.
            return {} if way_to_root(self.survey, norm.result) else {norm.ops[-1]: self._variance}
        if not norm.is_inverse or norm.inner.value > ROOMY**-2:
            found[norm.root] = partial(self._root, norm.root)
        return found

    @cached_property
    def _centred(self) -> Tensor:
        build, norm = self.build, self.norm
        source = norm.source if self.scale == 1 else self.wide.twin(norm.source)
        if subtracted := norm.offset or (norm.centre and reduce(build, "MEAN", source, norm.axes)):
            source = apply(build, "SUB", source, subtracted)
        for view in norm.views:
            source = clone_op(view, build, [source, *view.inputs[1:]])
        return source

    @cached_property
    def _squares(self) -> RootMeanSquare:
        norm, factor = self.norm, self.factor
        inner = norm.inner._replace(value=norm.inner.value / factor**2)
        outer = norm.outer._replace(value=norm.outer.value / factor)
        pool = norm.reduction if norm.is_pool else None
        return RootMeanSquare(self.build, self._centred, norm.axes, inner, outer, pool)

    @cached_property
    def _normalized(self) -> Tensor:
        norm, squares = self.norm, self._squares
        is_layer_norm = norm.centre and norm.inner.op_type == "ADD" and not norm.outer.value
        fits_kernel = norm.axes == (norm.source.rank - 1,) and 2 <= norm.source.rank <= 4
        if self.may_fuse and is_layer_norm and fits_kernel and norm.inner.value:
            return fused_layer_norm(self.build, self._centred, squares.inner.value)
        return squares.normalized

    def _use(self, use: Normalized) -> Tensor:
        build = self.build
        result = build.reshape(self._normalized, dims(use.op.outputs[0]))
        result = times(build, result, use.scale / math.sqrt(self.norm.gain))
        result = apply(build, "ADD", result, use.shift) if use.shift.any() else result
        return activated(use.op, build, result)

    def _root(self, op: Op) -> Tensor:
        if self.norm.is_inverse:
            root = times(self.build, self._squares.inverse_root(), 1 / self.factor)
        else:
            root = times(self.build, self._squares.root(), self.factor)
        return self.build.reshape(root, dims(op.outputs[0]))

    def _variance(self) -> Tensor:
        build, squares = self.build, self._squares
        mean = times(build, squares.radicand, self.factor**2)
        variance = apply(build, "MUL", apply(build, "MUL", mean, squares.size), squares.size)
        return build.reshape(variance, dims(self.norm.result))
