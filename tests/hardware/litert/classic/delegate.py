"""Ask the classic GPU delegate about a model. TFLITE_TAC_CLASSIC names the folder of MediaPipe.

MediaPipe has the delegate's OpenGL back end only. It shares with OpenCL the choice of ops and the
reader, which builds the GPU's graph from them. What fails after that is OpenGL's own.
"""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.graphs import one
from tflite_tac.hardware.node import is_fp16_weight
from tflite_tac.process import ChildDied, ChildProcess, Closing
from tflite_tac.runtime.session import read_accelerator_log
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model

FOLDER = os.environ.get("TFLITE_TAC_CLASSIC")
OPENGL_STOPPED = "OpenGL failed before every subgraph was divided"

_TIME_LIMIT_S = 300
_DELEGATE_ERROR = re.compile(r"TfLiteGpuDelegate \w+: (.+)")
_NO_CPU_KERNEL = re.compile(r"Didn't find op.*|Node number \d+ \((?!DELEGATE|TfLiteGpu).*")
# The reader begins its errors with the op's name.
_READER_ERROR = re.compile(r"(?<=TfLiteGpuDelegate Prepare: )(?:[A-Z][A-Z_\d]+: |Tensor .*dims).*")
_NOT_READ = "Conversion from TfLite model failed"


@dataclass(frozen=True)
class Loading:
    judged: bool
    """False if the model never reaches the delegate, as when MediaPipe's CPU kernels lack an op."""
    reads: bool = False
    """Whether the reader builds a graph from the ops that the delegate chose."""
    cpu_ops: int | None = None
    opengl_error: str = ""
    """Why OpenGL can't run a model that was read."""
    remarks: str = ""

    @property
    def loads(self):
        return self.reads and not self.opengl_error


class ClassicDelegate(Closing):
    """The delegate in a child process, which starts again after a crash."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory()
        self._path = Path(self._folder.name, "model.tflite")
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._child = None

    def close(self):
        if self._child:
            self._child.close()
        self._log.close()
        self._folder.cleanup()

    def problem(self):
        """Why this machine can't run the delegate, or None."""
        if not FOLDER or not Path(FOLDER, "mediapipe").is_dir():
            return "set TFLITE_TAC_CLASSIC to a folder that holds MediaPipe 0.10.21 and NumPy 1"
        loading = self.load(model_bytes(one("ABS", ["f 1x4"]).model))
        return None if loading.loads else "MediaPipe finds no EGL driver; Mesa's llvmpipe will do"

    def load(self, data):
        """MediaPipe has two ways in. The plain one gives its reasons, but takes no quantized op."""
        self._path.write_bytes(data)
        model = read_model(data).model
        plain = None if _is_quantized(model) else self._load_plainly(model)
        return plain or self.load_as_an_app(data)

    def _load_plainly(self, model):
        error, _, log = self._ask("load", str(self._path), False)
        if error.startswith("crashed") or "doesn't specify dim" in error:
            return None
        # After a failure of the delegate, the CPU may fail to take the ops back.
        if found := _NO_CPU_KERNEL.search(log.partition("TfLiteGpuDelegate Prepare")[0]):
            return Loading(False, remarks=found[0])
        if found := _READER_ERROR.search(log):
            return Loading(True, remarks=found[0])
        found, reasons = read_accelerator_log(log), _DELEGATE_ERROR.findall(log)
        if "ModifyGraphWithDelegate" in error and not reasons:
            return Loading(True, remarks="the Interpreter refuses it, as for a dynamic tensor")
        opengl_error = error and (reasons or [error])[0]
        if opengl_error and len(model.subgraphs) > 1:
            return Loading(False, remarks=OPENGL_STOPPED)
        return Loading(True, True, found.cpu_ops, opengl_error, "; ".join(found.reasons))

    def load_as_an_app(self, data):
        """The other way has quantized ops, and the OpenGL back end that apps fall back to.

        It lays out the model's own inputs and outputs, whichever ops the GPU takes.
        """
        self._path.write_bytes(data)
        main, *others = read_model(data).model.subgraphs
        if others or any(not 1 <= tensor.rank <= 4 for tensor in (*main.inputs, *main.outputs)):
            return Loading(False, remarks="MediaPipe can't hand this model to the delegate")
        error, _, log = self._ask("load", str(self._path), True)
        if found := _NO_CPU_KERNEL.search(log):
            return Loading(False, remarks=found[0])
        if _NOT_READ in error or error.startswith("crashed"):
            return Loading(_NOT_READ in error, remarks=error[-60:])
        # It reads the model again for each back end.
        found = read_accelerator_log("".join(log.split("Following operations")[1:2]))
        opengl_error = error.rpartition("failed: ")[2]
        return Loading(True, True, found.cpu_ops, opengl_error, "; ".join(found.reasons))

    def run(self, data, inputs):
        """The outputs by name, or None unless the delegate runs the whole model.

        MediaPipe passes only FLOAT32 tensors whose first axis is 1.
        """
        subgraph = read_model(data).model.subgraphs[0]
        ends = (*subgraph.inputs, *subgraph.outputs)
        if not subgraph.inputs or any(t.dtype != "FLOAT32" or t.shape[:1] != (1,) for t in ends):
            return None
        self._path.write_bytes(data)
        fed = [np.asarray(inputs[t.name], np.float32).tobytes() for t in subgraph.inputs]
        error, outputs, log = self._ask("run", str(self._path), fed, len(subgraph.outputs))
        if error or read_accelerator_log(log).cpu_ops:
            return None
        return {
            tensor.name: np.frombuffer(values, np.float32)
            for tensor, values in zip(subgraph.outputs, outputs, strict=True)
        }

    def _ask(self, *request):
        """An error's text or "", the result, and what the child printed."""
        if self._child is None or not self._child.alive:
            self._child = ChildProcess(str(Path(__file__).with_name("worker.py")), self._log)
            error, _ = self._child.call("start", FOLDER)
            assert error is None, f"MediaPipe does not start from {FOLDER}: {error}"
        try:
            error, result = self._child.call(*request, limit_s=_TIME_LIMIT_S)
        except ChildDied as how:
            error, result = f"crashed ({how})", None
        self._log.seek(0)
        log = self._log.read()
        self._log.truncate(self._log.seek(0))
        return error or "", result, log


def _is_quantized(model):
    return any(
        (op.type in ("QUANTIZE", "DEQUANTIZE") and not is_fp16_weight(op))
        or any(t.dtype in ("INT8", "UINT8") and not t.is_constant for t in op.tensors)
        for subgraph in model.subgraphs
        for op in subgraph.ops
    )
