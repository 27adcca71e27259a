"""Choose the calls on which models are compared, by trying inputs on the original."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tflite_tac.analysis.resizing import unmarked_entries
from tflite_tac.errors import UsageError
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.model import EntryPoint, entry_points
from tflite_tac.graph.ops import LOOPS
from tflite_tac.process import Closing
from tflite_tac.runtime.child import RuntimeFailure
from tflite_tac.runtime.session import LoadedModel
from tflite_tac.verification.inputs import (
    PADDINGS,
    STYLES,
    Arrays,
    attention_masks,
    padded,
    sample_inputs,
)

_SAMPLES = 3
# A streaming model's windows take dozens of steps to fill. A large model's steps are too slow.
_STREAMING_STEPS, _LARGE_MODEL_STEPS = 64, 12
_LARGE_MODEL_VALUES = 10**7
# Added to each resizable dimension. Strides and windows may need one of the larger.
_GROWTHS = (2, 15, 63)
# Where the file marks nothing, the stored size is a real one, and this keeps it fit for strides.
_UNMARKED_GROWTH = 32
# Which axes may then be resizable: those of an image or a sequence, in either layout, or the batch.
_UNMARKED_AXES = (slice(1, -1), slice(2, None), slice(1, None), slice(0, 1))

_Size = tuple[Mapping[str, Tensor], int]
"""Inputs to make up, and what to add to each of their resizable dimensions."""


@dataclass(frozen=True)
class Call:
    signature: str
    inputs: Arrays
    is_resized: bool = False

    def outputs(self, loaded: LoadedModel) -> Arrays:
        # The two APIs call a sole signature by different keys, if a tool made it up.
        key = self.signature if len(loaded.signatures) > 1 else None
        try:
            return loaded.run(self.inputs, key)
        except UsageError as error:
            raise RuntimeFailure(f"LiteRT reads the file differently: {error}") from error


@dataclass
class CallSequence:
    calls: list[Call] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def outputs(self, loaded: LoadedModel) -> list[Arrays]:
        """Make the calls in order on a fresh model, and close it."""
        with loaded:
            return [call.outputs(loaded) for call in self.calls]


def resized_signatures(sequence: CallSequence) -> list[str]:
    """A problem for each signature that has no call which the GPU can take."""
    runnable = {call.signature for call in sequence.calls if not call.is_resized}
    return [
        f"could not run signature {key!r} on the GPU: it takes only inputs of the stored shapes"
        for key in dict.fromkeys(call.signature for call in sequence.calls)
        if key not in runnable
    ]


def _steps(model: Model) -> int:
    tensors = [tensor for subgraph in model.subgraphs for tensor in subgraph.tensors]
    if not any(tensor.is_variable or tensor.dtype == "RESOURCE" for tensor in tensors):
        return _SAMPLES
    is_large = sum(math.prod(tensor.shape[:32]) for tensor in tensors) > _LARGE_MODEL_VALUES
    return _LARGE_MODEL_STEPS if is_large else _STREAMING_STEPS


def choose_calls(
    model: Model,
    load: Callable[[], LoadedModel],
    given: Mapping[str, Sequence[Arrays]],
    *,
    seed: int = 0,
    resize: bool = True,
    for_gpu: bool = False,
) -> CallSequence:
    """Signatures take turns, so that each sees the state that the others leave.

    `for_gpu` makes the floats of one made-up call all negative. The GPU pads channels with zeros,
    and a kernel that takes those for data is only wrong where all true values are below them.
    That call's 16-bit values have all magnitudes, since large ones alone saturate every product.

    Raises RuntimeFailure if a signature runs on none of the inputs that are tried.
    """
    sequence, rng = CallSequence(), np.random.default_rng(seed)
    steps, unmarked = _steps(model), unmarked_entries(model)
    turns: list[tuple[int, Call]] = []
    with _Prober(model, load, rng, for_gpu) as prober:
        for key, entry in entry_points(model).items():
            of = f" of signature {key!r}" if key else ""
            own = list(given.get(key, [{}]))
            made_up = {name: t for name, t in entry.inputs.items() if name not in own[0]}
            if given and made_up:
                sequence.notes.append(f"Inputs {list(made_up)}{of} were not given, and are random.")
            # One given step is repeated only if the repeats differ, by random inputs or by state.
            repeats = len(own) == 1 and (made_up or steps > _SAMPLES)
            count = steps if repeats else len(own)
            if len(own) == 1 and attention_masks(model.subgraphs[entry.subgraph], made_up):
                count = max(count, len(PADDINGS))
            fixed = [own[step % len(own)] for step in range(count)]
            is_unmarked = entry.subgraph in unmarked
            others = _other_sizes(made_up, is_unmarked) if resize and key not in given else []
            sizes = prober.sizes(entry, fixed, [(made_up, 0), *others])
            if others and len(sizes) < 2:
                sequence.notes.append(f"The original runs at only one of the sizes{of} tried.")
            for order, calls in enumerate(sizes):
                turns += [(order * count + step, call) for step, call in enumerate(calls)]
    sequence.calls = [call for _, call in sorted(turns, key=lambda turn: turn[0])]
    return sequence


def _other_sizes(inputs: Mapping[str, Tensor], is_unmarked: bool) -> list[_Size]:
    if not is_unmarked:
        is_resizable = any(tensor.is_resizable for tensor in inputs.values())
        return [(inputs, growth) for growth in _GROWTHS if is_resizable]
    sizes: dict[object, _Size] = {}
    for axes in _UNMARKED_AXES:
        marked = {name: _marked(tensor, axes) for name, tensor in inputs.items()}
        if any(tensor.is_resizable for tensor in marked.values()):
            signatures = tuple(tensor.shape_signature for tensor in marked.values())
            sizes.setdefault(signatures, (marked, _UNMARKED_GROWTH if axes.start else 1))
    return list(sizes.values())


def _marked(tensor: Tensor, axes: slice) -> Tensor:
    """Past the batch, a size of 1 is there to broadcast."""
    chosen = [axis for axis in range(tensor.rank)[axes] if not axis or tensor.shape[axis] > 1]
    signature = (-1 if axis in chosen else size for axis, size in enumerate(tensor.shape))
    return replace(tensor, shape_signature=tuple(signature))


class _Prober(Closing):
    def __init__(
        self, model: Model, load: Callable[[], LoadedModel], rng: np.random.Generator, for_gpu: bool
    ) -> None:
        self.model, self.load, self.rng, self.for_gpu = model, load, rng, for_gpu
        self.loaded: LoadedModel | None = load()

    def close(self) -> None:
        if self.loaded:
            self.loaded.close()
        self.loaded = None

    def sizes(
        self, entry: EntryPoint, fixed: Sequence[Arrays], sizes: Sequence[_Size]
    ) -> list[list[Call]]:
        """The calls at the stored size and at the first other size, as far as they run."""
        found: list[list[Call]] = []
        failures = []
        for made_up, growth in sizes:
            try:
                found.append(self._calls(entry, made_up, fixed, growth))
            except RuntimeFailure as failure:
                failures.append(failure)
                if failure.status == "hangs":
                    break
            else:
                if growth:
                    break
        if not found:
            raise failures[0]
        return found

    def _calls(
        self, entry: EntryPoint, made_up: Mapping[str, Tensor], fixed: Sequence[Arrays], growth: int
    ) -> list[Call]:
        """In the first style that gives finite outputs, else in the first that runs."""
        subgraph = self.model.subgraphs[entry.subgraph]
        runnable, failures = [], []
        for style in self._styles(entry) if made_up else STYLES[:1]:
            samples = [sample_inputs(subgraph, made_up, style, self.rng, growth) for _ in fixed]
            if len(samples) > 1 and style not in ("ones", "zeros"):
                # A flag may choose a branch, and chance alone would often leave one untried.
                flags = (name for name, tensor in made_up.items() if tensor.dtype == "BOOL")
                samples[1] |= {name: np.asarray(~samples[0][name]) for name in flags}
            for name in attention_masks(subgraph, made_up) if style == STYLES[0] else ():
                for step, sample in enumerate(samples):
                    sample[name] = padded(sample[name], step)
            calls = [
                Call(entry.key, inputs, _is_resized(entry, inputs))
                for inputs in map(dict.__or__, samples, fixed)
            ]
            try:
                if all([self._is_finite(call) for call in calls[:_SAMPLES]]):  # noqa: C419
                    return self._with_skewed(calls, made_up) if style == STYLES[0] else calls
                runnable.append(calls)
            except RuntimeFailure as failure:
                # A failed call may leave the model half prepared.
                self.close()
                failures.append(failure)
                if failure.status == "hangs":
                    break
            if runnable and style == "counts":
                break
        if not runnable:
            raise failures[-1] if failures[-1].status == "hangs" else failures[0]
        return runnable[0]

    def _with_skewed(self, calls: list[Call], made_up: Mapping[str, Tensor]) -> list[Call]:
        if not self.for_gpu or len(calls) < _SAMPLES:
            return calls
        inputs = dict(calls[-1].inputs)
        for name, tensor in made_up.items():
            if tensor.dtype.startswith("FLOAT"):
                inputs[name] = np.asarray(-abs(inputs[name]))
            elif tensor.dtype == "INT16" and tensor.is_quantized:
                inputs[name] = np.asarray(
                    inputs[name] >> self.rng.integers(12, size=inputs[name].shape), "i2"
                )
        last = replace(calls[-1], inputs=inputs)
        try:
            return [*calls[:-1], last] if self._is_finite(last) else calls
        except RuntimeFailure:
            self.close()
            return calls

    def _styles(self, entry: EntryPoint) -> Sequence[str]:
        """A loop whose bound or step is zero or negative does nothing, or never ends."""
        reached = (self.model.subgraphs[i] for i in self.model.reachable([entry.subgraph]))
        loops = any(op.type in LOOPS for subgraph in reached for op in subgraph.ops)
        return ("counts", "ones") if loops else STYLES

    def _is_finite(self, call: Call) -> bool:
        self.loaded = self.loaded or self.load()
        outputs = call.outputs(self.loaded).values()
        return all(np.isfinite(array).all() for array in outputs if array.dtype.kind in "fc")


def _is_resized(entry: EntryPoint, inputs: Arrays) -> bool:
    return any(inputs[name].shape != tensor.shape for name, tensor in entry.inputs.items())
