"""Plan a model for a command that may change its graph, or run it."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING

from tflite_tac.curing.cure import Curer, Placed
from tflite_tac.curing.evidence import Evidence
from tflite_tac.enforcing.advice import needs_split
from tflite_tac.enforcing.earlier_pins import freed_ops_warnings
from tflite_tac.enforcing.enforce import delegates_a_loop, enforced_plan, without_enforcement
from tflite_tac.errors import UsageError, needing_memory
from tflite_tac.placement.forecast import Forecast, forecast_model
from tflite_tac.placement.pins import resolve_pins
from tflite_tac.placement.plan import check_pins
from tflite_tac.placement.stored_plan import Stored
from tflite_tac.planning.advice import advised_flags, with_rewrites
from tflite_tac.planning.options import Planning
from tflite_tac.planning.pipeline import Planned, advised, on_enforcing, reported
from tflite_tac.process import Closing
from tflite_tac.report.model import Emulated
from tflite_tac.report.report import Report
from tflite_tac.rewrites.candidate import Candidate
from tflite_tac.rewrites.passes.static_shapes import REAL_SIZES, with_given_shapes
from tflite_tac.serde.reader import ModelFile

if TYPE_CHECKING:
    from tflite_tac.verification.assessor import Assessor


class Purpose(Enum):
    WRITE = auto()
    SPLIT = auto()
    """The pieces follow the plan by themselves, so nothing is enforced."""
    LOOK = auto()
    """Nothing is run unless the user has said what the inputs hold."""


class Planner(Closing):
    """Raises UsageError for samples or ranges that the model can't be run on."""

    def __init__(
        self,
        file: ModelFile,
        planning: Planning,
        purpose: Purpose,
        stored: Stored | None = None,
        progress: Callable[[str], object] | None = None,
    ) -> None:
        self._file, self._planning, self._purpose, self._stored = file, planning, purpose, stored
        self._progress = progress or (lambda text: None)
        self._stack, self._given_up = ExitStack(), list[str]()
        self._assessor: Assessor | None = None
        model = without_enforcement(file.model) if planning.enforce_plan else file.model
        self._pinned = resolve_pins(model, planning.target, planning.filters)
        forecast = forecast_model(model, planning.target)
        self._start = Candidate.unchanged(forecast, planning.strategy, self._pinned.pins)
        is_same = model is file.model
        self._original = forecast if is_same else forecast_model(file.model, planning.target)

    def close(self) -> None:
        self._stack.close()

    @needing_memory()
    def plan(self) -> Planned:
        planning, evidence = self._planning, self._evidence()
        start = replace(self._start, forecast=self._sampled(self._start))
        options, enforces = planning.rewriting, planning.enforce_plan
        curer = Curer(self._file, start, options, evidence, enforces, self._progress)
        placed, self._given_up = curer.cured(), curer.notes
        if self._purpose is Purpose.SPLIT or not (options.rewrite or enforces):
            # The plan keeps the ops at fault on the CPU, though a stock runtime will not.
            placed = Placed(placed.draft, placed.draft)
            self._given_up = curer.notes if options.rewrite else []
        return self._finished(placed)

    def replanned(self, draft: Candidate, earlier: Placed) -> Planned:
        """For a draft that has had further changes."""
        if earlier.plan is None:
            return self._finished(Placed(draft, draft))
        laid_out = replace(draft, strategy=earlier.final.strategy)
        return self._finished(Placed(draft, *enforced_plan(laid_out, self._file)))

    def _evidence(self) -> Evidence:
        planning, options = self._planning, self._planning.rewriting
        moves_ops = options.rewrite or planning.enforce_plan
        is_wanted = planning.tells_inputs or (moves_ops and self._purpose is not Purpose.LOOK)
        if not is_wanted or (planning.no_run and not options.rewrite):
            return Evidence()
        from tflite_tac.curing.file_alone import FileAlone

        # Neither engine resizes a model that it runs on the GPU, and no app a compiled one.
        is_fixed = planning.target.engine or planning.target.npu is not None
        resizes = not (options.static_shapes or options.input_shape or is_fixed)
        way_out = "Without --no-run, emulation settles that."
        if planning.no_run:
            return FileAlone(self._start, self._original, resizes, way_out)
        from tflite_tac.curing.emulated import Emulated
        from tflite_tac.verification.assessor import Assessor

        self._progress("running the original")
        sized = (
            with_given_shapes(self._start.model, options.input_shape)
            if options.input_shape
            else None
        )
        assessor = self._assessor = self._stack.enter_context(
            Assessor(
                self._file,
                self._original,
                planning.inputs,
                planning.input_range,
                shapes=sized.interface_changes if sized else (),
                resizes=resizes and moves_ops,
            )
        )
        if assessor.failure and planning.tells_inputs:
            raise UsageError(f"nothing can be checked on these inputs: {assessor.failure}")
        way_out = "With --precision float32, for an app that asks for it, they are free to move."
        way_out = (
            way_out if planning.target.npu is None else "Real inputs (--inputs) may free them."
        )
        file_alone = FileAlone(self._start, self._original, resizes, way_out)
        if assessor.failure:
            return file_alone if options.rewrite else Evidence()
        return Emulated(assessor, self._start, file_alone, self._progress)

    def _sampled(self, candidate: Candidate) -> Forecast:
        if self._assessor is None:
            return candidate.forecast
        from tflite_tac.verification.reporting import with_samples

        return with_samples(candidate.forecast, self._assessor, candidate.interface_changes)

    def _finished(self, placed: Placed) -> Planned:
        planning, start = self._planning, self._start
        draft, final = placed.draft, replace(placed.final, forecast=self._sampled(placed.final))
        check_pins(draft.forecast, draft.pins)
        chosen = replace(placed.plan or final.plan, lossy=draft.is_lossy)
        warnings = [*planning.warnings, *self._pinned.warnings, *final.warnings]
        warnings += freed_ops_warnings(self._file.model, start.model, final)
        planned = reported(self._file, final.forecast, chosen, warnings, self._stored)
        report = replace(planned.report, given_up=self._given_up)
        if planning.changes_graph:
            report = with_rewrites(report, start, draft, draft if planning.enforce_plan else final)
        if placed.plan:
            report = replace(report, needs_split=needs_split(final.forecast))
        planned = replace(planned, report=self._with_evidence(report, final), placed=placed)
        looks = self._purpose is Purpose.LOOK
        pins = replace(final, first_pins=start.first_pins).pins
        if looks and not placed.plan:
            planned = on_enforcing(planned, planning, pins)
        asks = planning.rewriting.rewrite or (looks and not (planning.changes_graph or placed.plan))
        if asks and any(step.rule == REAL_SIZES for step in draft.steps):
            # Only the original shows that the stored size is not the app's.
            flags = advised_flags(start, planning.rewriting)
            return replace(planned, report=replace(planned.report, advised_flags=flags))
        needs_plan = draft.forecast.loads is False or delegates_a_loop(draft.forecast)
        if asks and placed.plan and not planning.enforce_plan and needs_plan:
            # No flag changes an enforced plan, but with fixed sizes the draft may need none.
            flags = advised_flags(draft, planning.rewriting)
            return replace(planned, report=replace(planned.report, advised_flags=flags))
        return advised(planned, planning, pins) if asks else planned

    def _with_evidence(self, report: Report, final: Candidate) -> Report:
        if self._assessor is None:
            return report
        if self._assessor.failure:
            return replace(report, emulated=Emulated(None, self._assessor.failure))
        from tflite_tac.verification.reporting import with_assessment, with_errors, with_hazards

        self._progress("writing the report")
        changes, lossy = final.interface_changes, final.is_lossy
        report = with_assessment(report, self._assessor, final.forecast, changes, lossy=lossy)
        report = with_errors(report, self._assessor)
        return with_hazards(report) if self._planning.inputs is not None else report
