"""`verify`: whether one model can stand in for another."""

from functools import partial

import numpy as np

from tflite_tac.analysis.resizing import unmarked_inputs
from tflite_tac.graph.model import entry_points
from tflite_tac.hardware.device import APP_PRECISIONS, FLOAT16, FLOAT32, checked_precision
from tflite_tac.hardware.engines import ENGINE_PROFILES, hosting_of
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.runtime import Runtime
from tflite_tac.runtime.session import TIME_LIMIT_S
from tflite_tac.runtime.target import installed_target
from tflite_tac.serde.provenance import history
from tflite_tac.serde.reader import read_model
from tflite_tac.serde.source import ModelInput
from tflite_tac.settings import checked_number
from tflite_tac.verification.adapting import as_announced, at_fixed_sizes
from tflite_tac.verification.assessor import Assessor
from tflite_tac.verification.calls import CallSequence, choose_calls
from tflite_tac.verification.comparison import Comparison
from tflite_tac.verification.expected import expected_outputs
from tflite_tac.verification.inputs import InputRanges, Inputs, read_given
from tflite_tac.verification.interface import interface_changes
from tflite_tac.verification.result import Verification
from tflite_tac.verification.sequences import Sequences

GPU_NOT_CHECKED = "The real GPU was not checked; add --gpu for that."
NPU_NOT_RUN = "The model was made for the NPU, which is only emulated, and only in its float ops."
_DECODE_STEPS = 8


def verify(
    original: ModelInput,
    other: ModelInput | None = None,
    *,
    gpu: bool = False,
    precision: str | None = None,
    inputs: Inputs | None = None,
    input_range: InputRanges | None = None,
    expected: Inputs | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    time_limit: float = TIME_LIMIT_S,
) -> Verification:
    """Whether `other` can stand in for `original`. Each is a path or bytes.

    Without `other`, whether the one model gives the same outputs on each backend. One of those is
    the GPU, emulated in `precision`, which is float16 by default. With `gpu` the real one is tried
    too, in both precisions or in `precision` alone. `inputs`, and the outputs `expected` for them,
    are each a .npz file or a dict of arrays. `input_range` says what inputs without samples hold.
    `time_limit` is in seconds, for each load or call. A model that can't run fails.

    Raises ModelError for a file that is no model, and UsageError for a wrong option.
    """
    with Runtime(time_limit_s=time_limit) as runtime:
        return verify_in(
            runtime,
            original,
            other,
            gpu=gpu,
            precision=precision,
            inputs=inputs,
            input_range=input_range,
            expected=expected,
            tolerance=tolerance,
            seed=seed,
            emulates=True,
        )


def verify_in(
    runtime: Runtime,
    original: ModelInput,
    other: ModelInput | None = None,
    *,
    gpu: bool = False,
    precision: str | None = None,
    inputs: Inputs | None = None,
    input_range: InputRanges | None = None,
    expected: Inputs | None = None,
    tolerance: float | None = None,
    seed: int = 0,
    emulates: bool = False,
) -> Verification:
    """`verify` in a runtime that is already started. It only emulates if asked to."""
    checked_number("the tolerance", 0 if tolerance is None else tolerance)
    checked_number("the seed", seed, whole=True)
    precisions = [FLOAT32, FLOAT16]
    if precision is not None:
        precisions = [checked_precision(precision, APP_PRECISIONS)]
    first = read_model(original)
    check = Comparison(runtime, first, first if other is None else read_model(other), tolerance)
    after, adapted = check.other.model, check.changes
    announced = as_announced(check.original.model, after, adapted)
    before = at_fixed_sizes(check.original.model, adapted)
    given = read_given(before, inputs, input_range)
    entries = entry_points(before)
    wanted = {} if expected is None else expected_outputs(expected, entries, given.steps)
    is_static = history(after).may_have_fixed_shapes
    if changes := list(interface_changes(announced, after, may_fix_shapes=is_static)):
        return Verification(problems=tuple(f"the interface changed: {c}" for c in changes))
    resize = any(t.is_resizable for e in entry_points(after).values() for t in e.inputs.values())
    in_engine = history(after).profile in ENGINE_PROFILES
    resize |= not in_engine and bool(unmarked_inputs(after if is_static else before))
    if sequences := Sequences.of(before, given):
        each = sequences.each(_DECODE_STEPS, np.random.default_rng(int(seed)))
        sequence = CallSequence([call for calls, _ in each for call in calls])
        check.run_original(lambda load: sequence)
    else:
        # Quantized inputs tell their range.
        guide, resize = (after, False) if check.quantizes else (before, resize)
        check.run_original(
            partial(choose_calls, guide, given=given, seed=int(seed), resize=resize, for_gpu=gpu)
        )
    if check.expected:
        if check.is_alone:
            check.compare_kernels()
        else:
            check.compare_on_cpu()
        check.weigh_evidence()
        if emulates:
            target = installed_target(check.other.source, history(after).npu_devices)
            target = target if precision is None else target.at_precision(precisions[-1])
            # What quantizing loses has been judged, so float16 is held to the quantized model.
            trusted = check.other if check.quantizes else first
            shapes = [each for each in adapted if each.kind == "shape"]
            assessor = Assessor(
                trusted,
                forecast_model(trusted.model, target),
                inputs,
                input_range,
                shapes=shapes,
                resizes=not (is_static or in_engine or check.is_alone),
                seed=int(seed),
                tolerance=tolerance or 0.0,
                runtime=runtime,
            )
            check.compare_emulated(assessor, is_strict=len(precisions) == 1)
        if gpu and (hosting := hosting_of(check.other.source)) and not hosting.on_gpu:
            check.notes.append(f"{hosting.engine} keeps this model on the CPU.")
        elif gpu:
            check.compare_on_gpu(precisions)
        elif history(after).npu_devices:
            check.notes.append(NPU_NOT_RUN)
        elif check.is_alone:
            check.notes.append(GPU_NOT_CHECKED)
        if wanted:
            check.compare_with(wanted, {key: len(steps) for key, steps in given.steps.items()})
    return check.result()
