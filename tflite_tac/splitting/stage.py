"""One piece, loaded in LiteRT on its device."""

from dataclasses import replace
from pathlib import Path

from tflite_tac.errors import ModelError
from tflite_tac.graph import Model
from tflite_tac.runtime import LoadedModel, Runtime, RuntimeFailure
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.splitting.folder import file_sha256
from tflite_tac.splitting.manifest import NAME, PieceEntry
from tflite_tac.splitting.rewire import rewired
from tflite_tac.verification.sample_inputs import Arrays

Shapes = dict[str, tuple[int, ...]]


def read_piece(folder: Path, entry: PieceEntry) -> Model:
    """Raises ModelError unless the file is the one that the manifest describes."""
    path = folder / entry.file
    model = read_model(path).model
    if entry.sha256 and file_sha256(path) != entry.sha256.lower():
        raise ModelError(
            f"{path}: it is not the file that was split; if that is on purpose, "
            f'set its sha256 in {NAME} to ""'
        )
    found = [(s.subgraph, set(dict(s.inputs)), set(dict(s.outputs))) for s in model.signatures]
    if found != [(0, set(entry.inputs), set(entry.outputs))]:
        raise ModelError(f"{path}: its inputs and outputs are not those in {NAME}")
    return model


class Stage:
    """Loads a model with one signature when it is first called, for the shapes that it is given."""

    def __init__(
        self,
        runtime: Runtime,
        model: Model,
        path: Path | None = None,
        *,
        gpu: bool = False,
        cpu_fallback: bool = False,
    ) -> None:
        self.runtime, self.model, self.path = runtime, model, path
        self.gpu, self.cpu_fallback = gpu, cpu_fallback
        self._loaded: LoadedModel | None = None
        self._shapes: Shapes = {}
        self._xnnpack = True

    def run(self, inputs: Arrays) -> Arrays:
        is_first = self._loaded is None
        try:
            return self._loaded_for(inputs).run(inputs)
        except RuntimeFailure as failure:
            if is_first and self._xnnpack and not self.gpu and failure.status == "fails":
                # XNNPACK fails on some dynamic shapes that the builtin kernels take.
                self.close()
                return self._run_on_builtin_kernels(inputs)
            if self.path is None:
                raise
            message = f"{self.path} on the {'GPU' if self.gpu else 'CPU'}: {failure}"
            raise RuntimeFailure(message, failure.status, failure.log) from failure

    def _run_on_builtin_kernels(self, inputs: Arrays) -> Arrays:
        self._xnnpack = False
        try:
            return self.run(inputs)
        except RuntimeFailure:
            # XNNPACK was not to blame, so one bad input must not slow every later call.
            self.close()
            self._xnnpack = True
            raise

    def time_us(self, inputs: Arrays) -> float:
        return self._loaded_for(inputs).time_us(inputs)[0]

    def close(self) -> None:
        """Its state starts afresh with the next call."""
        if self._loaded:
            self._loaded.close()
        self._loaded = None

    def _loaded_for(self, inputs: Arrays) -> LoadedModel:
        shapes = {name: array.shape for name, array in inputs.items()}
        # The GPU compiles for fixed shapes. The CPU resizes, and keeps its state.
        if self.gpu and shapes != self._shapes:
            self.close()
        if self._loaded is None:
            self._loaded, self._shapes = self._load(inputs, shapes), shapes
        return self._loaded

    def _load(self, inputs: Arrays, shapes: Shapes) -> LoadedModel:
        stored = {name: tensor.shape for name, tensor in self.model.signatures[0].inputs}
        source: Path | bytes
        if shapes == stored:
            source = self.path or model_bytes(self.model)
        else:
            source = model_bytes(_with_shapes(self.model, shapes))
        if not self.gpu:
            return self.runtime.load_cpu(source, xnnpack=self._xnnpack)
        if shapes != stored:
            # Output buffers are made from the stored shapes, which only a run can tell.
            with self.runtime.load_cpu(source) as probe:
                results = {name: array.shape for name, array in probe.run(inputs).items()}
            source = model_bytes(_with_shapes(self.model, shapes | results))
        return self.runtime.load_gpu(source, cpu_fallback=self.cpu_fallback)


def _with_shapes(model: Model, shapes: Shapes) -> Model:
    (signature,) = model.signatures
    new = {
        tensor: replace(tensor, shape=shapes[name])
        for name, tensor in signature.inputs + signature.outputs
        if name in shapes
    }
    main = rewired(model.subgraphs[0], new)
    inputs, outputs = (
        tuple((name, new.get(tensor, tensor)) for name, tensor in named)
        for named in (signature.inputs, signature.outputs)
    )
    return replace(
        model,
        subgraphs=(main, *model.subgraphs[1:]),
        signatures=(replace(signature, inputs=inputs, outputs=outputs),),
    )
