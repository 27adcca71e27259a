"""manifest.json: which pieces a split model has, and what passes between them."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, astuple, dataclass
from pathlib import Path

from tflite_tac.errors import ModelError, cannot, suggestion
from tflite_tac.graph import Quantization, Tensor
from tflite_tac.graph.builtin import TYPE_CODES
from tflite_tac.settings import read_json, typed

NAME = "manifest.json"
KIND = "tflite-tac split"
FORMAT = 1

# No folder and no dot in front, so that a manifest can't point outside its own folder.
_FILE_NAME = re.compile(r"\w[\w.-]*\.tflite")


@dataclass(frozen=True)
class TensorEntry:
    name: str
    """Unique in its signature. Every piece calls the tensor this, in its signature too."""
    dtype: str
    shape: tuple[int, ...]
    shape_signature: tuple[int, ...]
    scale: tuple[float, ...]
    zero_point: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorEntry":
        quantization = tensor.quantization or Quantization()
        # JSON has no NaN.
        scale = tuple(each if math.isfinite(each) else 0.0 for each in quantization.scale)
        is_usable = len(tensor.shape_signature) == tensor.rank
        signature = tensor.shape_signature if is_usable else tensor.shape
        return cls(
            tensor.name, tensor.dtype, tensor.shape, signature, scale, quantization.zero_point
        )

    def tensor(self) -> Tensor:
        quantization = Quantization(self.scale, self.zero_point) if self.scale else None
        return Tensor(self.name, self.dtype, self.shape, self.shape_signature, quantization)


@dataclass(frozen=True)
class Binding:
    name: str
    """What the original model calls this input or output."""
    tensor: str


@dataclass(frozen=True)
class PieceEntry:
    file: str
    device: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    ops: int
    stateful: bool
    estimate: float
    sha256: str
    """Empty for a file that is not to be checked."""


@dataclass(frozen=True)
class Estimates:
    split: float
    plan: float
    forecast: float
    cpu_only: float


@dataclass(frozen=True)
class SignatureEntry:
    key: str
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    pieces: tuple[PieceEntry, ...]
    """In running order."""
    tensors: tuple[TensorEntry, ...]
    estimates: Estimates

    def ports(self, bindings: Iterable[Binding]) -> dict[str, Tensor]:
        by_name = {entry.name: entry for entry in self.tensors}
        return {binding.name: by_name[binding.tensor].tensor() for binding in bindings}


@dataclass(frozen=True)
class Manifest:
    profile: str
    cost_unit: str
    devices: tuple[str, ...]
    signatures: tuple[SignatureEntry, ...]

    @property
    def pieces(self) -> list[PieceEntry]:
        return [piece for signature in self.signatures for piece in signature.pieces]

    def to_json(self) -> str:
        return json.dumps({"kind": KIND, "format": FORMAT, **asdict(self)}, indent=2)


def read_manifest(folder: Path) -> Manifest:
    """Raises ModelError unless the pieces can be chained as it says. Unknown keys are ignored."""
    path = folder / NAME
    try:
        values = read_json(path)
        if not isinstance(values, dict) or values.get("kind") != KIND:
            raise ValueError("it is not the manifest of a split model")
        if (version := values.get("format")) != FORMAT:
            raise ValueError(f"it has format {version!r}; this tflite-tac reads format {FORMAT}")
        manifest = typed(values, Manifest)
        _check(manifest)
    except OSError as error:
        raise ModelError(cannot("read", path, error)) from error
    except ValueError as error:
        raise ModelError(f"{path}: {error}") from error
    return manifest


def _check(manifest: Manifest) -> None:
    if not manifest.signatures:
        raise ValueError("it lists no signature")
    _check_unique("signature", (signature.key for signature in manifest.signatures))
    _check_unique("file", (piece.file.lower() for piece in manifest.pieces))
    for piece in manifest.pieces:
        if piece.device not in manifest.devices:
            raise ValueError(f"{piece.file}: {piece.device!r} is not among the devices")
        if not _FILE_NAME.fullmatch(piece.file):
            raise ValueError(f"{piece.file!r} is not the name of a .tflite file in its folder")
    for signature in manifest.signatures:
        _check_values(signature)
        _check_flow(signature)


def _check_values(signature: SignatureEntry) -> None:
    numbers = [*astuple(signature.estimates), *(piece.estimate for piece in signature.pieces)]
    for tensor in signature.tensors:
        numbers += tensor.scale
        if tensor.dtype not in TYPE_CODES and not re.fullmatch(r"TYPE_\d+", tensor.dtype):
            hint = suggestion(tensor.dtype, TYPE_CODES)
            raise ValueError(f"tensor {tensor.name!r} has the unknown dtype {tensor.dtype!r}{hint}")
        if tensor.shape_signature and len(tensor.shape_signature) != len(tensor.shape):
            raise ValueError(f"the two shapes of tensor {tensor.name!r} differ in rank")
    if not all(map(math.isfinite, numbers)):
        raise ValueError("an estimate or a scale is not finite")


def _check_flow(signature: SignatureEntry) -> None:
    _check_unique("tensor", (tensor.name for tensor in signature.tensors))
    _check_unique("input", (binding.name for binding in signature.inputs))
    _check_unique("output", (binding.name for binding in signature.outputs))
    known = {binding.tensor for binding in signature.inputs}
    # A signature that only hands its inputs back needs no piece.
    if not signature.pieces and any(binding.tensor not in known for binding in signature.outputs):
        raise ValueError(f"signature {signature.key!r} lists no pieces to compute its outputs")
    steps = [(piece.file, piece.inputs, piece.outputs) for piece in signature.pieces]
    for reader, inputs, outputs in (
        *steps,
        ("the model", [b.tensor for b in signature.outputs], ()),
    ):
        for name in inputs:
            if name not in known:
                raise ValueError(f"{reader} needs tensor {name!r}, which nothing gives before it")
        known.update(outputs)
    if unlisted := known - {tensor.name for tensor in signature.tensors}:
        raise ValueError(f"tensor {min(unlisted)!r} is not among its signature's tensors")


def _check_unique(what: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{what} {name!r} is listed twice")
        seen.add(name)
