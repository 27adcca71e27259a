"""Choose the trials on which a model and its rewrites are judged.

How many there are follows from an estimate of the model's work, never from the clock.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain, islice, zip_longest

import numpy as np

from tflite_tac.analysis.placeholders import at_real_sizes
from tflite_tac.analysis.resizing import unmarked_entries
from tflite_tac.analysis.work import work
from tflite_tac.emulation.variables import has_state
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.edit import replace_tensors
from tflite_tac.graph.model import EntryPoint, entry_points
from tflite_tac.graph.ops import MOVERS, group
from tflite_tac.report.wording import amount
from tflite_tac.verification.calls import Call, Prober, Recipe
from tflite_tac.verification.domains import PADDED_AT_START, PADDINGS, Kind, Span
from tflite_tac.verification.flow import descendants
from tflite_tac.verification.inputs import End, Given
from tflite_tac.verification.sequences import Sequences

# In FLOPs, with a value that is read or written and the call itself at their usual price.
_BUDGET, _PER_VALUE, _PER_OP, _PER_CALL = 6e9, 16, 1e4, 2e6
_LEAST_RUNGS, _MOST_RUNGS, _MOST_INPUTS_ALONE = 4, 72, 4
# With fewer values than this in a call, chance would decide what one call shows.
_FEW_VALUES, _CALLS_FOR_FEW = 64, 4
_LEAST_STEPS, _STREAMING_STEPS = 4, 64
# A count in float16 stalls at 2,048.
_COUNTING_STEPS = 3072
_DECODE_STEPS = 8
_LEAST_IMAGE = 16


class Role(StrEnum):
    FITS = "fits"
    """Samples, or the best guess. A model must be right there."""
    RUNG = "rung"
    """A scale or a padding that the file leaves open. A rewrite must not get worse there."""
    SIZE = "size"
    """A batch or an image to which an app may resize the model. It is run in float32 alone."""


@dataclass(frozen=True, eq=False)
class Trial:
    """Calls that are made in order on a fresh model, and judged together."""

    role: Role
    calls: Sequence[Call]
    spans: Mapping[End, tuple[float, float]] = field(default_factory=dict)
    """The range of each generated input that this trial is about."""
    sample: int | None = None
    """Which of the user's samples it holds, if it holds just one."""
    is_formula: bool = True
    """False if nothing but layers of a network read the inputs that a rung scales."""

    is_noise: bool = False
    """Whether random values stand in for a picture."""
    remark: str = ""

    @property
    def peak(self) -> float:
        return max((abs(end) for span in self.spans.values() for end in span), default=0.0)

    @property
    def fits(self) -> bool:
        return self.role == Role.FITS

    def __str__(self) -> str:
        """As the end of a sentence that begins "It is wrong on"."""
        if self.role == Role.SIZE:
            shapes = (f"{n!r} of shape {list(a.shape)}" for n, a in self.calls[0].inputs.items())
            return _some(list(shapes))
        if self.sample is not None:
            return f"sample {self.sample}"
        ranges = [
            f"{name!r} from {amount(low)} to {amount(high)}"
            for (_, name), (low, high) in self.spans.items()
        ]
        subject = _some(list(dict.fromkeys(ranges))) or "the samples"
        subject += f", {self.remark}" if self.remark else ""
        is_long = len(self.calls) > _STREAMING_STEPS
        return f"{subject}, over {len(self.calls):,} calls" if is_long else subject


def _some(texts: list[str]) -> str:
    return " and ".join(texts if len(texts) <= 3 else [*texts[:2], f"{len(texts) - 2} more"])


class TrialMaker:
    """Raises RuntimeFailure if a signature runs on none of the inputs that are tried."""

    def __init__(
        self, model: Model, entries: Mapping[str, EntryPoint], given: Given, prober: Prober
    ) -> None:
        """The ends that `entries` leave out are state, which the app carries between calls."""
        self._state = {
            tensor
            for key, whole in entry_points(model).items()
            for name, tensor in (*whole.inputs.items(), *whole.outputs.items())
            if name not in entries[key].inputs and name not in entries[key].outputs
        }
        self._model, self._rng = model, prober.rng
        real = at_real_sizes(model)
        self._sequences = None if self._state else Sequences.of(model, given)
        self.recipes = (
            self._sequences.recipes
            if self._sequences
            else {
                key: _settled(Recipe.of(model, entry, given), real, prober)
                for key, entry in entries.items()
            }
        )
        model = replace_tensors(model, real)
        whole = model.reachable(entry.subgraph for entry in entries.values())
        ops = [op for index in whole for op in model.subgraphs[index].ops]
        values = sum(tensor.elements for op in ops for tensor in op.outputs)
        flops = sum(work(op).amount for op in ops)
        self._affordable = int(
            _BUDGET / (flops + _PER_VALUE * values + _PER_OP * len(ops) + _PER_CALL)
        )
        """How many calls of every signature the budget pays for."""

    def trials(self, resizes: bool) -> list[Trial]:
        if self._sequences:
            return list(self._decoding(self._sequences))
        recipes = list(self.recipes.values())
        if self._state or has_state(self._model):
            found = [*self._streams(recipes), *self._rungs(recipes, _LEAST_STEPS)]
        else:
            found = [trial for recipe in recipes for trial in self._fitting(recipe)]
            found += [t for each in recipes for t in self._rungs([each], self._calls_for(each))]
        return found + [t for each in recipes if resizes for t in self._sizes(each)]

    def _fitting(self, recipe: Recipe) -> Iterator[Trial]:
        """Each sample and each padding is a trial of its own, so that none hides another."""
        count = max(len(recipe.samples), 1)
        if count == 1 and recipe.made_up:
            is_padded = any(each.padding is not None for each in recipe.domains.values())
            count = 3 if is_padded or self._affordable >= 3 else 2
        repeats = self._calls_for(recipe) if recipe.made_up and len(recipe.samples) == 1 else 1
        for step in range(count):
            # Steps that are 12 apart have the same padding.
            calls = recipe.calls(range(step, step + 12 * repeats, 12), self._rng)
            sample = step % len(recipe.samples) if recipe.samples[0] else None
            trial = Trial(Role.FITS, calls, _spans([recipe]), sample, is_noise=_is_noise([recipe]))
            masks = {n: each for n, each in recipe.domains.items() if each.kind == Kind.MASK}
            if masks and step % len(PADDINGS) == PADDED_AT_START:
                trial = replace(trial, remark="padded at the start")
                if sample is None and not any(each.pads_start for each in masks.values()):
                    spans = {end: span for end, span in trial.spans.items() if end[1] in masks}
                    trial = replace(trial, role=Role.RUNG, spans=spans)
            yield trial

    def _calls_for(self, recipe: Recipe) -> int:
        scaled = [recipe.made_up[n] for n, each in recipe.domains.items() if each.kind != Kind.MASK]
        has_few = any(t.elements < _FEW_VALUES for t in (*scaled, *recipe.entry.outputs.values()))
        is_small = all(tensor.elements < _FEW_VALUES**2 for tensor in scaled)
        return min(max(self._affordable // 3, 1), _CALLS_FOR_FEW) if has_few and is_small else 1

    def _decoding(self, sequences: Sequences) -> Iterator[Trial]:
        steps, decode = min(max(self._affordable, 2), _DECODE_STEPS), sequences.decoder.decode
        for calls, positions in sequences.each(steps, self._rng):
            spans = {(decode.entry.key, decode.positions): (positions[0], positions[-1])}
            yield Trial(Role.FITS, calls, spans)

    def _streams(self, recipes: Sequence[Recipe]) -> Iterator[Trial]:
        """Samples in their order, and then over and over for as long as the state may drift."""
        wanted = _COUNTING_STEPS if _accumulates(self._model, self._state) else _STREAMING_STEPS
        steps = max(min(wanted, self._affordable), _LEAST_STEPS)
        given = max(len(recipe.samples) for recipe in recipes)
        for count in (given, steps) if 1 < given < steps else (max(given, steps),):
            calls = self._in_turns(recipes, count)
            # NaN would stay in the state, and hide every later step.
            clean = [call for call in calls if not any(map(_has_nan, call.inputs.values()))]
            yield Trial(Role.FITS, clean or calls, _spans(recipes), is_noise=_is_noise(recipes))

    def _in_turns(self, recipes: Sequence[Recipe], count: int) -> list[Call]:
        steps = [12 * (at // 3) + at % 3 for at in range(count)]
        each = (r.calls(range(count) if len(r.samples) > 1 else steps, self._rng) for r in recipes)
        return list(chain.from_iterable(zip(*each, strict=True)))

    def _rungs(self, recipes: Sequence[Recipe], count: int) -> Iterator[Trial]:
        """All inputs climb together, and each alone if there are few."""
        ladders = {
            (recipe.entry.key, name): domain.ladder
            for recipe in recipes
            for name, domain in recipe.domains.items()
            if domain.ladder
        }
        choices: list[dict[End, Span]] = []
        for rungs in zip_longest(*ladders.values()):
            spans = {end: span for end, span in zip(ladders, rungs, strict=True) if span}
            choices.append(spans)
            if 1 < len(spans) <= _MOST_INPUTS_ALONE and self._affordable > 4 * _LEAST_RUNGS:
                choices += [{end: span} for end, span in spans.items()]
        most = min(max(self._affordable // count, _LEAST_RUNGS), _MOST_RUNGS)
        for spans in islice(choices, most):
            scaled = [
                recipe.within({n: span for (k, n), span in spans.items() if k == recipe.entry.key})
                for recipe in recipes
            ]
            is_formula = any(self.recipes[key].domains[name].is_formula for key, name in spans)
            ends = {end: span.ends for end, span in spans.items()}
            yield Trial(Role.RUNG, self._in_turns(scaled, count), ends, is_formula=is_formula)

    def _sizes(self, recipe: Recipe) -> Iterator[Trial]:
        """Apps resize a model whether or not its file says that they may."""
        if len(recipe.made_up) < len(recipe.entry.inputs):
            recipe = Recipe.of(self._model, recipe.entry, Given())
        shapes = [tensor.shape for tensor in recipe.made_up.values() if tensor.rank]
        resized = recipe.grown()[:2] if not recipe.growth else []
        has_batch = len({shape[0] for shape in shapes}) == 1 and max(map(len, shapes)) > 1
        # A larger batch would be broadcast into a variable, which corrupts LiteRT's heap.
        subgraph = self._model.subgraphs[recipe.entry.subgraph]
        if has_batch and not subgraph.positions_of({"ASSIGN_VARIABLE"}):
            resized += recipe.grown_along(slice(0, 1))
        is_unmarked = recipe.entry.subgraph in unmarked_entries(self._model)
        for first in (1, 2):
            images = (
                s for s in shapes if len(s) == 4 and min(s[first : first + 2]) >= _LEAST_IMAGE
            )
            if any(images):
                resized += recipe.grown_along(slice(first, first + 2))
                break
        else:
            resized += recipe.grown_along(slice(1, -1)) if is_unmarked else []
        for each in resized:
            yield Trial(Role.SIZE, each.calls([0], self._rng))


def _settled(recipe: Recipe, real: Mapping[Tensor, Tensor], prober: Prober) -> Recipe:
    """At the stored size, unless that is only a placeholder."""
    sizes = [*recipe.sized(real), recipe, *recipe.grown()]
    return prober.sizes(sizes, 1, most=1)[0][0] if recipe.made_up else recipe


def _spans(recipes: Sequence[Recipe]) -> dict[End, tuple[float, float]]:
    return {(r.entry.key, name): each.ends for r in recipes for name, each in r.domains.items()}


def _is_noise(recipes: Sequence[Recipe]) -> bool:
    return any(each.image_axes for recipe in recipes for each in recipe.domains.values())


def _has_nan(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" and bool(np.isnan(array).any())


def _accumulates(model: Model, state: set[Tensor]) -> bool:
    """Whether some state is a sum of floats to which each call adds, as a count or a mean is."""
    linear = group(MOVERS, "ADD SUB")
    for subgraph in model.subgraphs:
        reads = [t for op in subgraph.ops if op.type == "READ_VARIABLE" for t in op.outputs]
        writes = {op.input(1) for op in subgraph.ops if op.type == "ASSIGN_VARIABLE"}
        kept = descendants(subgraph, [*reads, *state.intersection(subgraph.inputs)], linear)
        sums = [t for t in kept if (op := subgraph.producer(t)) and op.type in ("ADD", "SUB")]
        results = descendants(subgraph, (t for t in sums if t.dtype == "FLOAT32"), linear)
        if not results.isdisjoint(writes | state):
            return True
    return False
