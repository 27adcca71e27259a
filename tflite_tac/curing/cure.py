"""Rewrite a model, look at what the evidence holds against the result, and cure that.

The mildest cures come first: forms that are safe, then smaller scales, then exact splits. What is
still wrong after those stays on the CPU.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from tflite_tac.curing.evidence import Evidence, Sizes
from tflite_tac.enforcing.arrangement import AS_GOOD
from tflite_tac.enforcing.enforce import (
    delegates_a_loop,
    enforced_plan,
    shuts_out_mediapipe,
    uses_gpu,
)
from tflite_tac.errors import TacError
from tflite_tac.placement.plan import Plan
from tflite_tac.report.wording import counted, some
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.engine.result import Site
from tflite_tac.rewrites.judge import Gain, Judge, Shown
from tflite_tac.rewrites.options import RewriteOptions
from tflite_tac.rewrites.passes.float16.safe_forms import SafeForms
from tflite_tac.rewrites.passes.open_sizes import OpenSizes
from tflite_tac.rewrites.pipeline import KEEP_ON_CPU, PASS_NAMES, select_rules
from tflite_tac.rewrites.rewrite import rewrite
from tflite_tac.rewrites.rules import RULES
from tflite_tac.rewrites.run import Cures
from tflite_tac.rewrites.search import Doubt, Search
from tflite_tac.serde.fingerprint import fingerprint
from tflite_tac.serde.reader import ModelFile

# Each cure makes new neighbours and new edges, where another fault may appear.
_ROUNDS = 6
# What a file keeps off the GPU loses XNNPACK, so the estimate must fall by a clear factor.
_LOOP_GAIN = 2


class Form(Enum):
    """A cure that leaves every op where it is."""

    SPLITS = auto()
    MEASURED = auto()
    CAREFUL = auto()


class Skip(NamedTuple):
    """A rule or a pass to leave out."""

    name: str


class Spare(NamedTuple):
    """Ops to leave as they are."""

    sources: frozenset[Site]


Cure = Form | Skip | Spare | Sizes


class Placed(NamedTuple):
    draft: Candidate
    """Its pins hold the ops that must stay on the CPU."""
    final: Candidate
    """The same model, or the one in which a stock runtime obeys those pins."""
    plan: Plan | None = None
    """None unless it was enforced."""


class Curer:
    """Serves one run. With `enforces`, every result is enforced, whether it needs that or not."""

    def __init__(
        self,
        file: ModelFile,
        start: Candidate,
        options: RewriteOptions,
        evidence: Evidence,
        enforces: bool,
        progress: Callable[[str], object],
    ) -> None:
        self.notes: list[str] = []
        """What was given up, and what would free it."""
        self._file, self._start, self._options, self._evidence = file, start, options, evidence
        self._enforces, self._progress = enforces, progress
        self._rules = select_rules(start.forecast.target, options)
        formulas = SafeForms(self._rules.passes if options.rewrite else ()).as_placed
        self._judge = Judge(formulas, shown=evidence.shown)
        self._search = Search()
        self._built: dict[frozenset[Cure], Candidate] = {}

    def cured(self) -> Placed:
        """The best model that was found. It is never worse than the one that was asked for."""
        best = self._right()
        with suppress(TacError):
            if self._options.rewrite and self._may_pin and not self._enforces:
                return self._with_loops_on_cpu(best)
        return best

    @property
    def _may_pin(self) -> bool:
        return KEEP_ON_CPU not in self._rules.skipped and not self._start.forecast.target.engine

    def _with_loops_on_cpu(self, placed: Placed) -> Placed:
        """A stock runtime gives the GPU a loop's body, and then waits for it on every trip.

        A model with a loop has subgraphs and needs the CPU anyway, so no app is shut out.
        """
        if not delegates_a_loop(placed.final.forecast):
            return placed
        final, plan = enforced_plan(placed.draft, self._file)
        if _LOOP_GAIN * final.cost > placed.final.cost or delegates_a_loop(final.forecast):
            return placed
        if self._judge.faults(final) > self._judge.faults(placed.final):
            return placed
        self.notes.append(
            "Loops stay on the CPU, since each trip would wait for the GPU. For an app that turns "
            "the GPU off, --devices CPU gives a faster file."
        )
        return Placed(placed.draft, final, plan)

    def _right(self) -> Placed:
        cures = frozenset[Cure]()
        if self._options.rewrite:
            cures = self._with_results_kept(frozenset(self._evidence.precautions()))
            cures = self._in_safe_forms(cures)
        first = self._placed(self._build(cures))
        if self._is_sound(first.final) or not self._evidence.is_wanted:
            return first
        shown = self._evidence.shown(first.final)
        if first.final.forecast.target.engine and not (shown.lost or shown.changed):
            return first
        best = first
        for other, worth in self._on_the_cpu(cures, first):
            if self._judge.gain(other.final, best.final) >= worth:
                best = other
        self._note_cpu_ops(first.final, best.final)
        return best

    def _note_cpu_ops(self, wanted: Candidate, chosen: Candidate) -> None:
        if (more := chosen.forecast.cpu_ops - wanted.forecast.cpu_ops) > 0:
            stay = f"{counted(more, 'op')} stay{'s' if more == 1 else ''} on the CPU"
            self.notes.append(self._evidence.reason(wanted, stay))

    def _with_results_kept(self, cures: frozenset[Cure]) -> frozenset[Cure]:
        """What it takes for the CPU to give the same results, at every size at which it did."""
        judge = Judge(shown=lambda each: Shown(self._evidence.shown(each).changed))
        first = self._build(cures)
        if not judge.shown(first).changed:
            return cures
        cures |= frozenset(self._evidence.lost_sizes(first))
        skips: dict[Skip, None] = {}
        for _ in range(_ROUNDS):
            if not judge.shown(changed := self._build(cures.union(skips))).changed:
                break
            used = (step.rule for step in changed.steps if step.rule not in self._asked_names)
            skips |= {Skip(name): None for name in used if name in RULES or name in PASS_NAMES}
        # The later steps are the first to come back, since they only build on the earlier ones.
        kept = self._needed(cures, list(reversed(skips)), judge)
        if names := [each.name for each in skips if each in kept]:
            left_out = f"{some(names, 3)} {'is' if len(names) == 1 else 'are'} left out"
            self.notes.append(self._evidence.reason(self._build(cures), left_out))
        else:
            self._note_cpu_ops(first, self._build(kept))
        return kept

    @property
    def _asked_names(self) -> Collection[str]:
        return {"input-shape", *self._rules.forced}

    def _in_safe_forms(self, cures: frozenset[Cure]) -> frozenset[Cure]:
        """A wider range of inputs is worth an exact split too, since that loses nothing."""
        forms: list[Cure] = []
        for form in Form if self._evidence.is_measured else ():
            so_far = self._build(cures.union(forms))
            shown = self._evidence.shown(so_far)
            is_wanted = shown.wrong or shown.lost or (shown.narrow and form is Form.SPLITS)
            if is_wanted and (cured := self._build(cures.union(forms, [form]))) is not so_far:
                forms += [form, *self._evidence.lost_sizes(cured)]
        return self._needed(cures, forms, self._judge)

    def _needed(
        self, cures: frozenset[Cure], offered: Sequence[Cure], judge: Judge
    ) -> frozenset[Cure]:
        """`cures`, and those of the `offered` ones without which there would be more faults."""
        every = cures.union(offered)
        doubts = [Doubt([[each] for each in offered], Gain.FEWER_FAULTS)]
        found = self._search.best(
            self._build(cures), lambda undone: self._build(every - undone), lambda _: doubts, judge
        )
        return every - found.undone

    def _on_the_cpu(self, cures: frozenset[Cure], first: Placed) -> Iterator[tuple[Placed, Gain]]:
        """Models that leave more to the CPU, each with what it must gain over those before it."""
        self._progress("seeking the ops at fault")
        shown, culprits = self._evidence.shown(first.final), self._culprits(first.final)
        rival = None
        is_harmed = self._options.rewrite and (shown.lost or shown.changed)
        for each in self._nearer_the_original(cures, culprits) if is_harmed else ():
            yield each, Gain.FASTER
            if self._is_sound(each.final):
                rival = each.final
                break
        with suppress(TacError):
            if self._may_pin:
                # An estimate of speed alone does not justify calls to subgraphs.
                yield self._pinned(first, culprits, rival), Gain.FEWER_CPU_OPS

    def _nearer_the_original(self, cures: frozenset[Cure], culprits: set[Site]) -> Iterator[Placed]:
        """What kept some ops on the CPU in the original may keep them there again."""
        for spared in (_cpu_region(self._start, culprits), _all(self._start)):
            yield self._placed(self._build(cures | {Spare(spared)}))
        asked = replace(self._options, rewrite=False)
        yield self._placed(rewrite(self._start, asked, self._cures(())))

    def _pinned(self, first: Placed, culprits: set[Site], rival: Candidate | None) -> Placed:
        """It gives up, with `first`, once a sound `rival` is as good. Raises TacError if the file
        can't keep ops off the device."""
        for round in range(_ROUNDS + 1):
            placed = self._enforced(first.draft.with_cpu_pins(culprits))
            final = placed.final
            if rival and (
                AS_GOOD * final.cost > rival.cost or shuts_out_mediapipe(rival.model, final.model)
            ):
                return first
            if self._is_sound(final) or culprits == _all(self._start):
                break
            more = self._culprits(final) - culprits if round + 1 < _ROUNDS else set()
            culprits = culprits | (more or _all(self._start))
        return placed

    def _culprits(self, candidate: Candidate) -> set[Site]:
        return {candidate.sources[index][op] for index, op in self._evidence.culprits(candidate)}

    def _is_sound(self, candidate: Candidate) -> bool:
        shown = self._evidence.shown(candidate)
        has_hazards = any(each.strikes for each in candidate.forecast.hazards)
        return not (shown.changed or shown.wrong or shown.lost or has_hazards)

    def _placed(self, draft: Candidate) -> Placed:
        return self._enforced(draft) if self._enforces else Placed(draft, draft)

    def _enforced(self, draft: Candidate) -> Placed:
        """Unasked, it leaves the GPU its work even where the CPU alone would be faster."""
        final, plan = enforced_plan(draft, self._file)
        if not (self._enforces or uses_gpu(final.forecast) or final.forecast.compiled_partitions):
            final, plan = enforced_plan(replace(draft, strategy="greedy"), self._file)
        return Placed(draft, final, plan)

    def _build(self, cures: frozenset[Cure]) -> Candidate:
        """Cures that lead to equal models give the same object, which is run only once."""
        if cures not in self._built:
            self._progress("rewriting")
            skipped = (*self._options.skip_rule, *(c.name for c in cures if isinstance(c, Skip)))
            sizes = OpenSizes(self._start, [c.shapes for c in cures if isinstance(c, Sizes)])
            options = replace(self._options, skip_rule=skipped)
            found = sizes.opened
            if options.changes_graph:
                found = sizes.closed(rewrite(found, options, self._cures(cures)))
            alike = (each for each in self._built.values() if each.steps == found.steps)
            equal = (e for e in alike if fingerprint(e.model) == fingerprint(found.model))
            self._built[cures] = next(equal, found)
        return self._built[cures]

    def _cures(self, cures: Collection[Cure]) -> Cures:
        evidence, start = self._evidence, self._start.forecast
        # The NPU fuses no safe form, so each costs memory traffic, and must be seen to be needed.
        is_frugal = evidence.is_measured and start.compiled_partitions > 0
        trusts = evidence.has_samples or is_frugal
        return Cures(
            splits=Form.SPLITS in cures,
            careful=Form.CAREFUL in cures or (evidence.is_wanted and not evidence.is_measured),
            measure=evidence.measured if Form.MEASURED in cures or trusts else None,
            trusts_measured=trusts and Form.MEASURED not in cures,
            spared=frozenset().union(*(c.sources for c in cures if isinstance(c, Spare))),
        )


def _all(start: Candidate) -> frozenset[Site]:
    return frozenset(source for own in start.sources for source in own)


def _cpu_region(start: Candidate, sources: Iterable[Site]) -> frozenset[Site]:
    """The ops that a stock runtime leaves on the CPU, and that are connected to one of these."""
    forecast, found, waiting = start.forecast, set[Site](), list(sources)
    while waiting:
        index, op = site = waiting.pop()
        if site not in found and forecast.assignments[index][op] == forecast.target.cpu:
            found.add(site)
            subgraph = start.model.subgraphs[index]
            readers = (at for t in subgraph.ops[op].outputs for at in subgraph.readers.get(t, ()))
            waiting += [(index, at) for at in (*forecast.tables[index].predecessors[op], *readers)]
    return frozenset(found)
