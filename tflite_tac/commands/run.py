"""Run a split model in LiteRT, each piece on its device."""

import statistics
from collections.abc import Iterator, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Self

from numpy.typing import ArrayLike

from tflite_tac.commands.timing import SignatureTiming, Timed, Timings
from tflite_tac.commands.verify import TIME_LIMIT_S, limited_runtime
from tflite_tac.errors import ModelError, UsageError, suggestion
from tflite_tac.hardware.device import CPU
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.runtime.difference import difference
from tflite_tac.runtime.given_inputs import Inputs, checked, given_steps
from tflite_tac.runtime.sample_inputs import Arrays
from tflite_tac.runtime.trial import plan_trial
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.source import PathLike
from tflite_tac.splitting import manifest as m
from tflite_tac.splitting.join import joined
from tflite_tac.splitting.pieces import SIGNATURE
from tflite_tac.splitting.stage import Stage, read_piece

GPU = "GPU"
DEFAULT_RUNS = 10


class SplitModel:
    """The pieces in a folder that `split` wrote, called as one model.

    LiteRT runs in a child process, which `close` or a `with` block ends. State lasts from one
    call to the next. `notes` says when a piece is not on its own device.
    """

    def __init__(
        self, folder: PathLike, *, cpu_only: bool = False, time_limit: float = TIME_LIMIT_S
    ) -> None:
        path = _folder(folder)
        self.manifest = m.read_manifest(path)
        self.notes: list[str] = []
        models = {piece.file: read_piece(path, piece) for piece in self.manifest.pieces}
        self._runtime = limited_runtime(time_limit)
        devices = set() if cpu_only else {piece.device for piece in self.manifest.pieces}
        self._uses_gpu = GPU in devices and self._finds_gpu()
        for device in sorted(devices - {CPU, GPU}):
            self.notes.append(f"The {device} pieces run on the CPU: only a GPU can be driven here.")
        self._stages = {
            p.file: Stage(self._runtime, models[p.file], path / p.file, gpu=self._on_gpu(p))
            for p in self.manifest.pieces
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._runtime.close()
        self.reset()

    def reset(self) -> None:
        """Forget all state. Also the way to go on after LiteRT has crashed or hung."""
        for stage in self._stages.values():
            stage.close()

    def __call__(self, inputs: Mapping[str, ArrayLike], *, signature: str | None = None) -> Arrays:
        """Inputs and outputs go by the original model's names.

        `signature` may be left out if there is only one. Raises UsageError for wrong inputs.
        """
        entry = self._signature(signature)
        values = self._pass_through(entry, inputs)
        return {binding.name: values[binding.tensor].copy() for binding in entry.outputs}

    def _finds_gpu(self) -> bool:
        adapter = self._runtime.adapter()
        if adapter is None:
            self.notes.append(
                "LiteRT finds no GPU on this machine, so every piece runs on the CPU."
            )
        elif adapter.is_software:
            self.notes.append(
                f"The GPU is a software driver ({adapter.name}): its results are real, "
                "but its times mean nothing."
            )
        return adapter is not None

    def _on_gpu(self, piece: m.PieceEntry) -> bool:
        return self._uses_gpu and piece.device == GPU

    def _signature(self, key: str | None) -> m.SignatureEntry:
        known = {signature.key: signature for signature in self.manifest.signatures}
        if key is None and len(known) > 1:
            raise UsageError(f"choose a signature from {list(known)}")
        if key is not None and key not in known:
            hint = suggestion(key, known) or f"; it has {list(known)}"
            raise UsageError(f"the model has no signature {key!r}{hint}")
        return self.manifest.signatures[0] if key is None else known[key]

    def _pass_through(self, entry: m.SignatureEntry, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Every tensor of the manifest, by name."""
        ports = entry.ports(entry.inputs)
        if not isinstance(inputs, Mapping) or inputs.keys() != ports.keys():
            found = list(inputs) if isinstance(inputs, Mapping) else f"one {type(inputs).__name__}"
            raise UsageError(f"the inputs must be a dict with the keys {list(ports)}, not {found}")
        values = {b.tensor: checked(b.name, inputs[b.name], ports[b.name]) for b in entry.inputs}
        for piece in entry.pieces:
            values |= self._stages[piece.file].run({name: values[name] for name in piece.inputs})
        return values

    def _timed(self, entry: m.SignatureEntry, given: Arrays, runs: int) -> SignatureTiming:
        whole = joined(entry, [self._stages[piece.file].model for piece in entry.pieces])
        inputs = given
        if len(given) < len(entry.inputs):
            load = partial(self._runtime.load_cpu, model_bytes(whole))
            inputs = plan_trial(whole, load, {SIGNATURE: [given]}).calls[0].inputs
        values = self._pass_through(entry, inputs)
        pieces = tuple(self._timed_pieces(entry, values, runs))
        with closing(Stage(self._runtime, whole)) as stage:
            expected = stage.run(inputs)
            unsplit = [
                Timed("unsplit", CPU, entry.estimates.cpu_only, _median(stage, inputs, runs))
            ]
        if self._uses_gpu:
            with closing(Stage(self._runtime, whole, gpu=True, cpu_fallback=True)) as stage:
                measured = self._try_median(stage, inputs, runs)
            unsplit.append(Timed("unsplit", f"{GPU}+{CPU}", entry.estimates.forecast, measured))
        outputs = {binding.name: values[binding.tensor] for binding in entry.outputs}
        errors = [
            difference([expected[name]], [outputs[name]], tensor).error
            for name, tensor in entry.ports(entry.outputs).items()
        ]
        return SignatureTiming(entry.key, pieces, tuple(unsplit), max(errors, default=0.0), outputs)

    def _timed_pieces(self, entry: m.SignatureEntry, values: Arrays, runs: int) -> Iterator[Timed]:
        for piece in entry.pieces:
            device = GPU if self._on_gpu(piece) else CPU
            measured = _median(self._stages[piece.file], {n: values[n] for n in piece.inputs}, runs)
            # The estimate is for the planned device alone.
            yield Timed(
                piece.file, device, piece.estimate if device == piece.device else None, measured
            )

    def _try_median(self, stage: Stage, inputs: Arrays, runs: int) -> float | None:
        """That a stock runtime fails on the whole model is one reason to split it."""
        try:
            stage.run(inputs)
            return _median(stage, inputs, runs)
        except RuntimeFailure as failure:
            self.notes.append(f"The unsplit model does not run with the GPU: {failure}.")
            return None


def run(
    folder: PathLike,
    *,
    inputs: Inputs | None = None,
    signature: str | None = None,
    runs: int = DEFAULT_RUNS,
    cpu_only: bool = False,
    time_limit: float = TIME_LIMIT_S,
) -> Timings:
    """Time each piece of a split model, and the unsplit model, beside their estimates.

    `inputs` is a .npz file or a dict of arrays; those left out are random. Every signature is
    run unless one is named.
    """
    if not (isinstance(runs, int) and 1 <= runs <= 10**6):
        raise UsageError(f"runs must be from 1 to a million, not {runs!r}")
    with SplitModel(folder, cpu_only=cpu_only, time_limit=time_limit) as model:
        manifest = model.manifest
        entries = manifest.signatures if signature is None else [model._signature(signature)]
        ends = {entry.key: entry.ports(entry.inputs) for entry in manifest.signatures}
        given = {} if inputs is None else given_steps(inputs, ends)
        if any(len(steps) > 1 for steps in given.values()):
            model.notes.append("Only the first step of the inputs is used.")
        timed = tuple(model._timed(e, given.get(e.key, [{}])[0], runs) for e in entries)
        return Timings(manifest.profile, manifest.cost_unit, runs, timed, tuple(model.notes))


def _median(stage: Stage, inputs: Arrays, runs: int) -> float:
    """Of a stage that has run once, and so is warm."""
    return statistics.median(stage.time_us(inputs, runs))


def _folder(folder: PathLike) -> Path:
    try:
        path = Path(folder)
    except TypeError as error:
        raise UsageError(f"a split model is a folder, not {type(folder).__name__}") from error
    if path.name == m.NAME and path.is_file():
        return path.parent
    if path.is_file():
        raise ModelError(f"{path}: it is a file; give the folder that `split` wrote")
    return path
