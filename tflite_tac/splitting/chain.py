"""A split model's pieces, loaded in LiteRT and chained as its manifest says."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from tflite_tac.errors import ModelError, UsageError, suggestion
from tflite_tac.hardware.device import CPU, GPU
from tflite_tac.runtime import Runtime
from tflite_tac.serde.source import PathLike
from tflite_tac.splitting.manifest import NAME, SignatureEntry, read_manifest
from tflite_tac.splitting.stage import Stage, read_piece
from tflite_tac.verification.given_inputs import checked
from tflite_tac.verification.sample_inputs import Arrays


class LoadedChain:
    def __init__(self, runtime: Runtime, folder: PathLike, cpu_only: bool) -> None:
        path = _folder(folder)
        self.runtime = runtime
        self.manifest = read_manifest(path)
        self.notes: list[str] = []
        models = {piece: read_piece(path, piece) for piece in self.manifest.pieces}
        self.has_gpu = not cpu_only and GPU in self.manifest.devices and self._finds_gpu()
        for device in () if cpu_only else sorted({piece.device for piece in models} - {CPU, GPU}):
            self.notes.append(f"The {device} pieces run on the CPU: only a GPU can be driven here.")
        # Pieces load when first called, and by then the working directory may be another.
        path = path.absolute()
        self.stages = {
            piece: Stage(
                runtime, model, path / piece.file, gpu=self.has_gpu and piece.device == GPU
            )
            for piece, model in models.items()
        }

    def signature(self, key: str | None) -> SignatureEntry:
        known = {signature.key: signature for signature in self.manifest.signatures}
        if key is None and len(known) > 1:
            raise UsageError(f"choose a signature from {list(known)}")
        if key is not None and key not in known:
            hint = suggestion(str(key), known) or f"; it has {list(known)}"
            raise UsageError(f"the model has no signature {key!r}{hint}")
        return self.manifest.signatures[0] if key is None else known[key]

    def run(self, entry: SignatureEntry, inputs: Mapping[str, ArrayLike]) -> Arrays:
        """Every tensor that the manifest lists, by the name that it has there."""
        ports = entry.ports(entry.inputs)
        if inputs.keys() != ports.keys():
            raise UsageError(f"the model's inputs are {list(ports)}, not {list(inputs)}")
        values = {b.tensor: checked(b.name, inputs[b.name], ports[b.name]) for b in entry.inputs}
        for piece in entry.pieces:
            values |= self.stages[piece].run({name: values[name] for name in piece.inputs})
        return values

    def _finds_gpu(self) -> bool:
        adapter = self.runtime.adapter()
        if adapter is None:
            self.notes.append("LiteRT finds no GPU here, so every piece runs on the CPU.")
        elif adapter.is_software:
            self.notes.append(
                f"The GPU is a software driver, {adapter.name}: its results are real, "
                "but its times mean nothing."
            )
        return adapter is not None


def _folder(folder: PathLike) -> Path:
    try:
        path = Path(folder)
    except TypeError as error:
        raise UsageError(f"a split model is a folder, not {type(folder).__name__}") from error
    if path.name == NAME and path.is_file():
        return path.parent
    if path.is_file():
        raise ModelError(f"{path}: it is a file; give the folder that `split` wrote")
    return path
