"""For real models: the forecast and `optimize --devices NPU,CPU`, against Qualcomm's compiler.

    .venv/qualcomm/bin/python -m benchmarks.npu MODEL... [--forecast-only] [--after-only]

`make npu-sweep` makes that environment, under Qualcomm's licence. The command gets no samples.
Errors are those of the simulator against the original's float reference on the CPU, as shares of
each output's range, on NAME.npz beside the model or else on seeded inputs. Traffic is the
compiler's count of the bytes that the NPU moves to and from DRAM. It leaves out the ops on the CPU,
so `cpu_bytes` has the size of all that those read and write.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.hardware.litert.qualcomm import compiler, differential
from tflite_tac.emulation import reference
from tflite_tac.errors import ModelError
from tflite_tac.graph.model import entry_points
from tflite_tac.serde.fingerprint import fingerprint
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.calls import sample_inputs


def divided(path: Path) -> list[int] | None:
    """Its ops on the CPU and its partitions. None if the compiler gives up."""
    with tempfile.TemporaryDirectory() as work:
        try:
            found = compiler.divisions(path, Path(work)).values()
        except compiler.Fails:
            return None
    return [sum(each.cpu_ops for each in found), sum(each.partitions for each in found)]


def measured(path: Path, original: Path) -> dict[str, object]:
    found: dict[str, object] = {"divided": divided(path)}
    with tempfile.TemporaryDirectory() as work:
        try:
            found["traffic"] = compiler.compile_into(path, Path(work))
            found["cpu_bytes"] = cpu_bytes(Path(work, "compiled.tflite"))
            inputs, expected = compiler.isolated(on_the_cpu, original)
            outputs = compiler.isolated(compiler.simulated, Path(work), 0, inputs)
            found["error"] = float(f"{np.max([*map(error, outputs, expected)], initial=0):.2g}")
        except (compiler.Fails, ModelError) as failure:
            found["fails"] = str(failure)[:120]
    return found


def cpu_bytes(compiled: Path) -> int:
    ops = (op for subgraph in read_model(compiled).model.subgraphs for op in subgraph.ops)
    return sum(t.nbytes for op in ops if op.custom_code != "DISPATCH_OP" for t in op.tensors)


def on_the_cpu(path: Path) -> tuple[list[np.ndarray], list[np.ndarray]]:
    model, samples = read_model(path).model, path.with_suffix(".npz")
    entry = next(each for each in entry_points(model).values() if each.subgraph == 0)
    rng = np.random.default_rng(0)
    given = np.load(samples) if samples.exists() else sample_inputs(model, rng)
    by_tensor = {t: given[name].astype(t.dtype.lower()) for name, t in entry.inputs.items()}
    inputs = [by_tensor[tensor] for tensor in model.subgraphs[0].inputs]
    return inputs, compiler.on_cpu(model_bytes(reference(model)), inputs)


def error(found: np.ndarray, expected: np.ndarray) -> float:
    found, expected = found.astype("f8").ravel(), expected.astype("f8").ravel()
    return np.abs(found - expected).max() / (np.ptp(expected) or 1) if expected.size else 0.0


def cached(path: Path, original: Path, folder: Path) -> dict[str, object]:
    """A large model takes minutes, and `optimize` may leave its graph as it is."""
    key = hashlib.sha256(f"{original.resolve()} {fingerprint(read_model(path).model)}".encode())
    file = folder / f"{key.hexdigest()[:16]}.json"
    if not file.exists():
        file.write_text(json.dumps(measured(path, original)))
    return json.loads(file.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--forecast-only", action="store_true", help="compile nothing")
    parser.add_argument("--after-only", action="store_true", help="do not compile the original")
    parser.add_argument("--python", default=sys.executable, help="the one that runs `optimize`")
    parser.add_argument("--work", type=Path, default=Path("build/npu"))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for path in options.models:
        expected = differential.forecast(read_model(path).model)
        row = {"model": path.stem, "forecast": [expected.cpu_ops, expected.partitions]}
        if options.forecast_only:
            row |= {"compiler": divided(path), "compiles": expected.compiles}
        else:
            result = options.work / path.name
            command = ["-m", "tflite_tac", "optimize", path, "-o", result, "--devices", "NPU,CPU"]
            done = subprocess.run([options.python, *command], capture_output=True, text=True)
            result.with_suffix(".txt").write_text(done.stdout + done.stderr)
            if done.returncode:
                row["status"] = done.returncode
            if not options.after_only:
                row["before"] = cached(path, path, options.work)
            if not done.returncode:
                row["after"] = cached(result, path, options.work)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
