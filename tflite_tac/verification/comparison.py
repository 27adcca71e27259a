"""Run two models in LiteRT, and compare their outputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_tac.analysis.decoder import decoder_of
from tflite_tac.analysis.masks import has_infinite_mask
from tflite_tac.emulation.reference import hybrid_layers, reference
from tflite_tac.errors import ModelError
from tflite_tac.graph import Model, Tensor
from tflite_tac.graph.model import entry_points
from tflite_tac.graph.ops import RANDOM
from tflite_tac.hardware.device import FLOAT16, FLOAT16_ACCUMULATE_32, FLOAT32
from tflite_tac.hardware.float16.survey import Survey
from tflite_tac.hardware.litert.cpu import wrong_on_the_cpu
from tflite_tac.placement.calls import call_count, unlogged_cpu_ops
from tflite_tac.placement.forecast import forecast_model
from tflite_tac.report.model import InputRange
from tflite_tac.rewrites.passes.flex import has_flex_ops, without_flex_ops
from tflite_tac.runtime import Backend, LoadedModel, Runtime, RuntimeFailure
from tflite_tac.runtime.session import NO_GPU
from tflite_tac.runtime.target import installed_target
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.provenance import history
from tflite_tac.serde.reader import ModelFile
from tflite_tac.verification import unfused
from tflite_tac.verification.adapting import adapted, changes_between, described
from tflite_tac.verification.assessor import Assessor
from tflite_tac.verification.calls import CallSequence, resized_signatures
from tflite_tac.verification.difference import (
    Difference,
    Ruler,
    Runs,
    difference,
    hardly_varies,
    has_nan,
    has_no_numbers,
    is_label,
    ruler_of,
    without_nan,
)
from tflite_tac.verification.expected import by_call
from tflite_tac.verification.generation import bundle_of, compare_generation
from tflite_tac.verification.inputs import Arrays, End
from tflite_tac.verification.judging import (
    FLOAT_TOLERANCE,
    LOOSE_TOLERANCE,
    dull_note,
    gpu_tolerance,
    is_quantized,
)
from tflite_tac.verification.logits import Logits, paired_logits, returning
from tflite_tac.verification.quantized import Run, is_quantized_form, lossy_layers, with_float_ends
from tflite_tac.verification.result import (
    EMULATED,
    EXPECTED,
    GpuRun,
    Layer,
    OutputComparison,
    TokenAgreement,
    Verification,
)

BUILTIN, XNNPACK, GPU, GPU_FLOAT16 = "CPU", "XNNPACK", "GPU", "GPU-float16"

Outputs = dict[tuple[str, str], Runs]
"""By signature and name."""


@dataclass
class Comparison:
    runtime: Runtime
    original: ModelFile
    other: ModelFile
    tolerance: float | None
    sequence: CallSequence = field(default_factory=CallSequence)
    expected: dict[str, list[Arrays]] = field(default_factory=dict)
    """The original's outputs of each call, by backend. The first backend is the judge."""
    outputs: list[OutputComparison] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gpu: GpuRun | None = None
    log: list[str] = field(default_factory=list)
    found: dict[str, Outputs] = field(default_factory=dict)
    """The other model's outputs, by backend."""
    working_range: list[InputRange] = field(default_factory=list)
    tokens: list[TokenAgreement] = field(default_factory=list)
    lossy_layers: list[Layer] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.entries = entry_points(self.original.model)
        self.is_alone = self.other is self.original
        self.quantizes = is_quantized_form(self.original.model, self.other.model)
        if self.quantizes:
            self.other = with_float_ends(self.other, self.original.model)
        self.changes = changes_between(self.original.model, self.other.model)
        self.notes += described(self.changes)
        self._original_name = "the model" if self.is_alone else "the original"
        self._needs_flex = has_flex_ops(self.original.model)
        self._other_name = "the model" if self.is_alone else "the other model"
        # The mark is inherited, so on both files it need not mean a loss between the two.
        before, after = history(self.original.model), history(self.other.model)
        is_new = not before.lossy or "allow_lossy" in after.options
        self.is_lossy = self.quantizes or (after.lossy and is_new and not self.is_alone)
        self.is_quantized = any(map(is_quantized, (self.original.model, self.other.model)))
        self._dequantizes = bool(after.npu_devices) and (
            hybrid_layers(self.original.model) > hybrid_layers(self.other.model)
        )
        if self._dequantizes:
            self.notes.append(
                "The other model's float layers no longer round their inputs to 8 bits on the CPU, "
                "so the original's were run without that too."
            )

    @property
    def _judge(self) -> str:
        return next(iter(self.expected))

    def result(self) -> Verification:
        return Verification(
            tuple(self.outputs),
            tuple(self.problems),
            tuple(dict.fromkeys([*self.sequence.notes, *self.notes])),
            len(self.sequence.calls),
            self.gpu,
            tuple(dict.fromkeys(self.log)),
            tuple(self.working_range),
            tuple(self.tokens),
            tuple(self.lossy_layers),
        )

    def _count_tokens(self, backend: str, expected: Outputs, found: Outputs) -> None:
        if decoder := decoder_of(self.original.model):
            end = decoder.decode.entry.key, str(decoder.decode.logits)
            pairs = zip(expected.get(end, ()), found.get(end, ()), strict=False)
            same = [np.argmax(want) == np.argmax(got) for want, got in pairs]
            self.tokens.append(TokenAgreement(backend, int(sum(same)), len(same)))

    def _could_not_run(self, what: str, failure: RuntimeFailure) -> None:
        self.problems.append(f"could not run {what}: {failure}")
        self.log += failure.error_lines

    def run_original(self, plan: Callable[[Callable[[], LoadedModel]], CallSequence]) -> None:
        """The builtin kernels come first, because no rewrite moves an op out of their hands."""
        failures = {}
        for backend in (BUILTIN, XNNPACK):
            load = partial(self._load, self.original, backend)
            try:
                self.sequence = self.sequence if self.expected else plan(load)
                self.expected[backend] = self.sequence.outputs(load())
            except RuntimeFailure as failure:
                failures[backend] = failure
                if failure.status == "hangs":
                    break
        if not self.expected:
            self.sequence = CallSequence()
            self._could_not_run(self._original_name, failures[BUILTIN])
            return
        if self._needs_flex:
            self.notes.append(
                f"LiteRT's wheel has no Flex ops, so {self._original_name} ran with builtin ops in "
                "their place; --expected holds those to the framework's outputs."
            )
        for backend, cause in failures.items():
            self.notes.append(
                f"Not compared on {backend}, where {self._original_name} fails: {cause}."
            )

    def compare_on_cpu(self) -> None:
        for backend, expected in self.expected.items():
            try:
                found = self.sequence.outputs(self._load(self.other, backend))
            except RuntimeFailure as failure:
                self._could_not_run(f"the other model on {backend}", failure)
                return
            self._compare(backend, self.sequence, expected, found)
        if self.quantizes:
            pair = self.original.model, self.other.model
            runs = list(map(Run, self.sequence.calls, expected, found))
            allowed = LOOSE_TOLERANCE if self.tolerance is None else self.tolerance
            try:
                self.lossy_layers = lossy_layers(self.runtime, *pair, runs, allowed)
            except (ModelError, RuntimeFailure) as error:
                self.notes.append(f"The layers that lose most could not be sought: {error}.")
                return
            if not self.lossy_layers:
                self.notes.append("No few layers stand out in what quantizing loses.")

    def compare_kernels(self) -> None:
        """For a model alone: XNNPACK, which apps get, against the builtin kernels."""
        self.found = {b: self._by_output(self.sequence, e) for b, e in self.expected.items()}
        if len(self.found) > 1:
            self._count_tokens(XNNPACK, self.found[BUILTIN], self.found[XNNPACK])
        for (key, name), got in self.found.get(XNNPACK, {}).items() if len(self.found) > 1 else ():
            tensor = self.entries[key].outputs[name]
            error, detail = difference(self.found[BUILTIN][key, name], got, tensor)
            allowed = self._between_libraries(tensor, FLOAT32, self.is_quantized)
            if self.is_quantized and self.tolerance is None and allowed < error < math.inf:
                self.notes.append(
                    f"Output {name!r} differs by {error:.2g} between the builtin kernels and "
                    "XNNPACK, which round quantized values differently; real inputs, with "
                    "--inputs, may be steadier."
                )
            else:
                self.outputs.append(OutputComparison(key, name, XNNPACK, error, allowed, detail))

    def compare_with(self, wanted: Mapping[End, NDArray[Any]], steps: Mapping[str, int]) -> None:
        """Hold every backend to a framework's outputs. `steps` counts each signature's samples."""
        weights = (t for each in self.other.model.subgraphs for t in each.tensors if t.is_constant)
        is_rough = self.is_quantized or history(self.other.model).lossy
        is_rough |= any(tensor.dtype == "FLOAT16" for tensor in weights)
        for backend, outputs in self.found.items():
            precision = FLOAT16 if backend == GPU_FLOAT16 else FLOAT32
            for (key, name), array in wanted.items():
                tensor, count = self.entries[key].outputs[name], steps.get(key, 1)
                if len(got := outputs.get((key, name), ())[:count]) < count:
                    self.notes.append(f"On {backend}, not all samples of {name!r} could be run.")
                    continue
                error, detail = difference(
                    by_call(array, got, count),
                    got,
                    tensor,
                    precision == FLOAT16,
                    self._ruler(backend, (key, name)),
                )
                allowed = self._between_libraries(tensor, precision, is_rough)
                self.outputs.append(
                    OutputComparison(key, name, backend, error, allowed, detail, EXPECTED)
                )
        ends = [(key, name) for key, entry in self.entries.items() for name in entry.outputs]
        if missing := [name for key, name in ends if (key, name) not in wanted]:
            self.notes.append(f"Outputs {missing} have no expected array.")

    def _between_libraries(self, tensor: Tensor, precision: str, is_rough: bool) -> float:
        """Two implementations of the same ops add in different orders, as the GPU does."""
        default = gpu_tolerance(tensor, precision, is_rough)
        if self.tolerance is None:
            return default
        # One that is given for both precisions was chosen for float32.
        is_second = precision == FLOAT16 and GPU in self.found
        return max(self.tolerance, default) if is_second else self.tolerance

    def compare_emulated(self, assessor: Assessor, is_strict: bool) -> None:
        """The other model as the GPU rounds it, and what it has lost against the original.

        With `is_strict`, a tolerance that was given may also tighten the limit.
        """
        original = assessor.original
        is_same = assessor.file is self.other
        forecast = original if is_same else forecast_model(self.other.model, original.target)
        found = assessor.assess(forecast, self.changes, lossy=self.is_lossy, file=self.other)
        if found.failure:
            self.notes.append(f"Nothing was emulated, since {found.failure}.")
            return
        for key, name, error, allowed, detail in found.errors:
            limit = self.tolerance if is_strict and self.tolerance is not None else allowed
            self.outputs.append(OutputComparison(key, name, EMULATED, error, limit, detail))
        self.notes += found.notes
        if struck := [each.hazard for each in forecast.hazards if each.strikes]:
            self.notes.append(
                f"`check` finds a fault that emulation can't show: {struck[0].message}."
            )
        if self.result().passed:
            self.problems += [
                f"on {each.trial}, where the original is right, {each.fault}"
                for each in found.lost[:1]
            ]
        self.working_range = found.input_ranges

    def compare_on_gpu(self, precisions: Sequence[str]) -> None:
        adapter = self.runtime.adapter()
        if adapter is None:
            self.problems.append(NO_GPU)
            return
        if adapter.is_software:
            self.notes.append("The GPU is a software driver: a real one may round differently.")
        if bundle := bundle_of(self.other):
            asked = precisions[0] if len(precisions) == 1 else None
            original = bundle_of(self.original) or bundle
            found = compare_generation(original, bundle, asked, self.runtime.time_limit_s)
            self.outputs += found.outputs
            self.problems += found.problems
            self.log += found.log
            self.tokens += found.tokens
            return
        if self._on_gpu is not self.other.model:
            self.notes.append(unfused.NOTE)
        # The accelerator compiles for the stored shapes. Those calls come first, state and all.
        kept = [index for index, call in enumerate(self.sequence.calls) if not call.is_resized]
        sequence = CallSequence([self.sequence.calls[index] for index in kept])
        expected = [self.expected[self._judge][index] for index in kept]
        self.problems += resized_signatures(self.sequence) if kept else ()
        if FLOAT16_ACCUMULATE_32 in precisions:
            self.notes.append(
                f"The real GPU ran in float32, since Python can't ask for {FLOAT16_ACCUMULATE_32}."
            )
        for precision in precisions:
            backend = GPU_FLOAT16 if precision == FLOAT16 else GPU
            try:
                if not kept:
                    raise RuntimeFailure("it takes only inputs of the stored shapes")
                loaded = self._load(self.other, backend)
                if self.gpu is None:
                    self.notes += loaded.notes
                    self._compare_counts(adapter.name, adapter.is_software, loaded)
                self._compare(backend, sequence, expected, sequence.outputs(loaded))
            except RuntimeFailure as failure:
                where = f"the GPU{' in float16' * (precision == FLOAT16)}"
                self._could_not_run(f"{self._other_name} on {where}", failure)
                if not kept or failure.status == "hangs":
                    return

    @cached_property
    def _on_gpu(self) -> Model:
        return unfused.unfused(self.other.model)

    def _load(self, file: ModelFile, backend: str) -> LoadedModel:
        if backend in (GPU, GPU_FLOAT16):
            precision = FLOAT32 if backend == GPU else FLOAT16
            loaded = self.runtime.load_edited(file, self._on_gpu, Backend(GPU, precision))
        else:
            # An app that runs the original links TensorFlow, whose kernels LiteRT's wheel lacks.
            model = without_flex_ops(file.model) if self._needs_flex else file.model
            model = reference(model) if self._dequantizes else model
            loaded = self.runtime.load_edited(file, model, Backend(xnnpack=backend == XNNPACK))
        return self._as_original(file, loaded)

    def _as_original(self, file: ModelFile, loaded: LoadedModel) -> LoadedModel:
        return adapted(loaded, file.model, self.changes if file is self.other else ())

    def _compare_counts(self, adapter: str, is_software: bool, loaded: LoadedModel) -> None:
        model = self._on_gpu
        left = loaded.accelerator.cpu_ops + unlogged_cpu_ops(model)
        predicted = forecast_model(model, installed_target()).cpu_ops
        ops = sum(len(subgraph.ops) for subgraph in model.subgraphs) - call_count(model)
        self.gpu = GpuRun(adapter, is_software, ops, left, predicted)
        if left > predicted:
            reasons = "; ".join(reason.strip() for reason in loaded.accelerator.reasons[:3])
            self.problems.append(
                f"the GPU left {left} ops on the CPU, but the forecast is {predicted}: {reasons}"
            )

    def _compare(
        self,
        backend: str,
        sequence: CallSequence,
        expected: Sequence[Arrays],
        found: Sequence[Arrays],
    ) -> None:
        try:
            got = self.found[backend] = self._by_output(sequence, found)
        except KeyError as missing:
            self.problems.append(f"on {backend}, the other model gave no output {missing}")
            return
        wanted = self._by_output(sequence, expected)
        self._count_tokens(backend, wanted, got)
        for (key, name), want in wanted.items():
            tensor = self.entries[key].outputs[name]
            error, detail = self._difference(backend, (key, name), want, got[key, name])
            allowed = self._tolerance(backend, tensor)
            is_in_doubt = error > allowed and backend != self._judge
            if is_in_doubt and (spread := self._spread(key, name)) > allowed / 2:
                detail += f"; the original's own CPU and XNNPACK results differ by {spread:.2g}"
                detail += " on these inputs; real ones, with --inputs, may be steadier"
                # An op may have moved in or out of XNNPACK, and the builtin kernels have judged.
                if backend == XNNPACK and self.tolerance is None:
                    allowed = max(allowed, 2 * spread)
            self.outputs.append(OutputComparison(key, name, backend, error, allowed, detail))

    def _difference(self, backend: str, end: tuple[str, str], want: Runs, got: Runs) -> Difference:
        """NaN that only XNNPACK gives is a fault, even if it gives the same for the original."""
        tensor = self.entries[end[0]].outputs[end[1]]
        right = None
        if backend == XNNPACK != self._judge:
            right = without_nan(want, self._by_output(self.sequence, self.expected[BUILTIN])[end])
        if right:
            fault = "NaN on XNNPACK where the builtin kernels give numbers"
            self.notes.append(f"The original's output {end[1]!r} has {fault}.")
        want = right or want
        if has_nan(want) and any(map(has_infinite_mask, self.original.model.subgraphs)):
            # Some softmaxes give NaN for a wholly masked row even there, until a rewrite mends it.
            want = without_nan(want, got) or want
        error, detail = difference(
            want, got, tensor, backend == GPU_FLOAT16, self._ruler(backend, end)
        )
        is_shared = bool(right) and has_nan(got)
        return Difference(error, detail + "; the original does so too" * is_shared)

    def _ruler(self, backend: str, end: End) -> Ruler:
        """On the CPU the tolerance is so tight that no part can hide behind another."""
        entry = self.entries[end[0]]
        ruler = ruler_of(self.original.model.subgraphs[entry.subgraph], entry.outputs[end[1]])
        return ruler if backend in (GPU, GPU_FLOAT16) else Ruler()

    def _tolerance(self, backend: str, tensor: Tensor) -> float:
        precision = FLOAT32 if backend == GPU else FLOAT16
        if backend in (GPU, GPU_FLOAT16):
            return self._between_libraries(tensor, precision, self.is_lossy or self.is_quantized)
        if self.tolerance is not None:
            return self.tolerance
        if self.is_lossy or self._rounds_anew or (self.is_quantized and backend != self._judge):
            return LOOSE_TOLERANCE
        if is_label(tensor) or not tensor.dtype.startswith(("FLOAT", "COMPLEX")):
            return 0.0
        return FLOAT_TOLERANCE

    @cached_property
    def _rounds_anew(self) -> bool:
        """Whether a LayerNorm has got its fused form, in a model that quantizes its result."""
        before, after = (
            [Survey(subgraph, None, fuses_layer_norm=True) for subgraph in file.model.subgraphs]
            for file in (self.original, self.other)
        )
        if not any(each.requantizes for each in before):
            return False
        return sum(len(each.fused) for each in after) > sum(len(each.fused) for each in before)

    def _spread(self, key: str, name: str) -> float:
        """How much an output of the original depends on the kernels alone."""
        if len(self.expected) < 2:
            return 0.0
        first, second = (
            self._by_output(self.sequence, e)[key, name] for e in self.expected.values()
        )
        error = difference(first, second, self.entries[key].outputs[name]).error
        return error if error < float("inf") else 0.0

    def _by_output(self, sequence: CallSequence, results: Sequence[Arrays]) -> Outputs:
        found: dict[tuple[str, str], list[Any]] = {}
        for call, arrays in zip(sequence.calls, results, strict=True):
            for name in self.entries[call.signature].outputs:
                if name not in call.carried:
                    found.setdefault((call.signature, name), []).append(arrays[name])
        return dict(found)

    def weigh_evidence(self) -> None:
        """Say where agreement shows little, and look deeper there."""
        outputs = self._by_output(self.sequence, self.expected[self._judge])
        if not outputs:
            self.notes.append("The models have no outputs, so this only shows that both run.")
        elif all(map(has_no_numbers, outputs.values())):
            self.problems.append(
                f"{self._original_name} gives only NaN and inf, which shows nothing"
            )
        elif dull := [end for end, runs in outputs.items() if hardly_varies(runs)]:
            self.notes.append(dull_note([name for _, name in dull]))
            if self.result().passed and not self.is_alone:
                self._compare_logits(dull)
        if spoiled := [name for (_, name), runs in outputs.items() if has_nan(runs)]:
            subject = self._original_name.capitalize()
            self.notes.append(f"{subject} itself gives NaN in {spoiled}, on {self._judge}.")
        ops = [op for subgraph in self.original.model.subgraphs for op in subgraph.ops]
        if hazards := wrong_on_the_cpu(self.original.model):
            self.notes.append(
                f"{self._original_name.capitalize()} is itself wrong on the CPU: "
                f"{hazards[0].message}. A model that mends this will differ from it; judge that "
                "one alone, with --expected."
            )
        if random := sorted(RANDOM.intersection(op.type for op in ops)):
            self.notes.append(f"Without a seed of its own, {random[0]} differs from run to run.")
        if self._rounds_anew and self.tolerance is None:
            self.notes.append(
                "The other model rounds its LayerNorms differently, and quantizing can make a "
                "whole step of that, so the tolerance is looser."
            )
        if self.quantizes:
            self.notes.append(
                "The other model is a quantized form, so it was compared in real numbers. "
                "Only real inputs show what it loses in an app."
            )
        elif self.is_lossy and self.tolerance is None:
            self.notes.append("A lossy rewrite made the other model, so the tolerance is looser.")

    def _compare_logits(self, dull: Sequence[tuple[str, str]]) -> None:
        ours, theirs = paired_logits(self.original.model, self.other.model)
        if not (ends := [end for end in dull if end in ours]):
            return
        try:
            want, got = self._logits(self.original, ours), self._logits(self.other, theirs)
        except (ModelError, RuntimeFailure) as error:
            self.notes.append(f"Their logits could not be compared: {error}.")
            return
        for end in ends:
            found = difference(want[end], got[end], ours[end])
            if not found.error <= self._tolerance(self._judge, ours[end]):
                self.problems.append(f"the logits of output {end[1]!r} differ: {found.detail}")

    def _logits(self, file: ModelFile, logits: Logits) -> Outputs:
        data = model_bytes(returning(file.model, logits))
        loaded = self._as_original(
            file, self.runtime.load_cpu(data, xnnpack=self._judge == XNNPACK)
        )
        return self._by_output(self.sequence, self.sequence.outputs(loaded))


def loadable(file: ModelFile) -> Path | memoryview:
    """By path, LiteRT maps a file instead of copying it. But a pipe can be read only once."""
    path = file.source.path
    return path if path and path.is_file() else file.data
