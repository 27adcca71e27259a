"""Plan a model, and write the plan into it."""

import gc
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Unpack

from tflite_tac.errors import ModelError, UsageError, needing_memory
from tflite_tac.files import Chunk, GivenFiles, given_files, keeping_given_files, replacing
from tflite_tac.placement.stored_plan import metadata_entries
from tflite_tac.planning.options import Planning, PlanningOptions, given, planning_from
from tflite_tac.planning.pipeline import Planned, plan_file, with_warnings
from tflite_tac.report.model import RewriteEffect
from tflite_tac.report.report import Report
from tflite_tac.report.wording import cost, size
from tflite_tac.serde import runtime_metadata
from tflite_tac.serde.bundles.reader import is_bundle_file
from tflite_tac.serde.edit import EditedFile, edit_file, is_external_file
from tflite_tac.serde.reader import ModelFile, read_model
from tflite_tac.serde.source import ModelInput, PathLike, Source

if TYPE_CHECKING:
    from tflite_tac.diagnosis.repairs import Repair
    from tflite_tac.verification.result import Verification

_NOTABLE_GROWTH = 1.1
# The plan alone adds a tenth to a tiny file.
_FREE_BYTES = 4096


class Annotated:
    """A model with its plan. Nothing is written until `save`."""

    _is_bundle = False

    def __init__(
        self, report: Report, edited: EditedFile, plan_bytes: bytes, external_files: list[str]
    ) -> None:
        self.report = report
        self.verification: Verification | None = None
        """What `verify=True` found."""
        self.repairs: list[Repair] = []
        """What `gpu=True` changed to make it pass."""
        self._edited = edited
        self._plan_bytes = plan_bytes
        self._external_files = external_files
        self._given = given_files()

    @needing_memory()
    def to_bytes(self) -> bytes:
        return b"".join(self._edited.chunks())

    def save(self, path: PathLike, *, export_runtime_metadata: bool = False) -> None:
        """Write the whole model or nothing. `path` may be the model's own, but no other input's.

        `export_runtime_metadata` also writes the plan alone, as out.rtmeta for out.tflite.
        """
        source = self._edited.source
        if self._external_files and is_external_file(path, self._external_files, source):
            raise UsageError(f"{path}: the model's external weights are in that file")
        if _is_packed(path) and not self._is_bundle:
            raise UsageError(
                f"{path}: one model would replace this whole bundle; to change a model in it, "
                f"annotate {path}/NAME"
            )
        replaces_input = source.is_at(path)
        saved = False
        try:
            with ExitStack() as stack:
                if export_runtime_metadata:
                    sidecar = stack.enter_context(replacing(_sidecar(path), self._given))
                    sidecar.write(self._plan_bytes)
                    sidecar.flush()
                with replacing(path, GivenFiles() if replaces_input else self._given) as file:
                    file.writelines(self._edited.chunks())
                    if replaces_input:
                        # This will be the only copy, so it must outlast a power cut too.
                        file.flush()
                        os.fsync(file.fileno())
                        source.close()
                        # Graphs that are garbage may still map it.
                        gc.collect()
                saved = True
        finally:
            if source.is_closed:
                if saved:
                    self._edited = EditedFile(Source(path))
                else:
                    source.open()


@keeping_given_files()
def annotate(
    model: ModelInput,
    *,
    verify: bool = False,
    gpu: bool = False,
    progress: Callable[[str], object] | None = None,
    **options: Unpack[PlanningOptions],
) -> Annotated:
    """Assign each op of `model`, a path or bytes, to a device, and add that plan to its metadata.

    Raises ModelError for a file that is no model or can't be preserved, and UsageError for a
    wrong option. With `verify`, raises VerificationError unless the result passes `verify`. With
    `gpu` too, it must pass on the GPU, and what goes wrong there is diagnosed and mended as far
    as the options allow. `progress` is then called with a line of text at each step.
    """
    planning = planning_from(options, model)
    if gpu and not verify:
        raise UsageError("--gpu needs --verify; to plan for the GPU, list it in --devices")
    file = read_model(model)
    planning = planning.for_model(file.model)
    if planning.is_plain and not verify:
        return _annotated(file, planning, plan_file(file, planning))
    # Here, so that a plain `annotate` does not pay for the imports.
    from tflite_tac.planning.planner import Planner, Purpose

    with Planner(file, planning, Purpose.WRITE, progress=None if verify else progress) as planner:
        planned = planner.plan()
        if not verify:
            return _annotated(file, planning, planned)
        from tflite_tac.planning.checking import Checks, checked

        def contents(each: Planned) -> Iterable[Chunk]:
            return _annotated(file, planning, each)._edited.chunks()

        precision = given(options).get("precision")
        checks = Checks(gpu, precision, planning.inputs, progress or (lambda line: None))
        planned, verification, repairs = checked(file, planning, planner, planned, contents, checks)
    result = _annotated(file, planning, planned)
    result.verification, result.repairs = verification, repairs
    return result


def _annotated(file: ModelFile, planning: Planning, planned: Planned) -> Annotated:
    recorded = vars(planning.rewriting) | vars(planning.filters)
    recorded["enforce_plan"] = planning.enforce_plan
    entries = metadata_entries(
        planned.forecast, planned.plan, recorded, planned.report.interface_changes
    )
    report = planned.report
    if any(tensor.external_buffer for tensors in file.tensors for tensor in tensors):
        report = with_warnings(report, "some weights are in other files; keep those beside it")
    edited = edit_file(file, planned.forecast.model, entries)
    report = _with_sizes(with_warnings(report, *edited.warnings), file.source.size, edited.size)
    return Annotated(report, edited, entries[runtime_metadata.NAME], file.external_files)


def sized_report(file: ModelFile, planning: Planning, planned: Planned) -> Report:
    """The report that `annotate` would give, if it could write the model."""
    try:
        return _annotated(file, planning, planned).report
    except ModelError:
        return planned.report


def _with_sizes(report: Report, old_bytes: int, new_bytes: int) -> Report:
    """The effect of rewriting gains the files' sizes, and a warning for what has grown much."""
    if (effect := report.rewrite_effect) is None:
        return report
    old, new = (
        replace(effect.before, file_bytes=old_bytes),
        replace(effect.after, file_bytes=new_bytes),
    )
    warnings = []
    if report.rewrites and new_bytes > max(_NOTABLE_GROWTH * old_bytes, old_bytes + _FREE_BYTES):
        warnings.append(f"the file grows from {size(old_bytes)} to {size(new_bytes)}")
    # An enforced plan has a warning of its own.
    if not report.enforcement and new.cpu_only_cost > _NOTABLE_GROWTH * old.cpu_only_cost:
        first, second = (cost(each.cpu_only_cost, report.cost_unit) for each in (old, new))
        warnings.append(f"the estimate for the CPU alone grows from {first} to {second}")
    return with_warnings(replace(report, rewrite_effect=RewriteEffect(old, new)), *warnings)


def run_tac(model_path: PathLike, targets: Sequence[str], output_path: PathLike) -> bool:
    """TensorFlow's entry point: annotate under profile `tac`, with the .rtmeta file beside.

    Returns True. Any failure raises, so that its cause is not lost; an empty argument raises
    a ValueError.
    """
    arguments = {"model_path": model_path, "targets": targets, "output_path": output_path}
    for name, value in arguments.items():
        if not value:
            raise UsageError(f"{name} is empty")
    result = annotate(model_path, devices=targets, profile="tac")
    result.save(output_path, export_runtime_metadata=True)
    return True


def _is_packed(path: PathLike) -> bool:
    return str(path).lower().endswith((".task", ".litertlm")) and is_bundle_file(path)


def _sidecar(path: PathLike) -> str:
    return re.sub(r"(?i)\.(tflite|lite)$", "", os.fspath(path)) + ".rtmeta"
