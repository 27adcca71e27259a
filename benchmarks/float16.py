"""For real networks: the ops on the CPU and the error in float16, before and after --rewrite.

    python benchmarks/float16.py FOLDER [NAME ...]

FOLDER holds NAME.tflite and NAME.npz, from convert_networks.py. It needs the extra `runtime` and a
Vulkan driver. Errors are shares of the output's range, against the original on the builtin kernels.
"""

import argparse
import math
import tempfile
from pathlib import Path

import numpy as np

import tflite_tac
from tflite_tac.graph.model import entry_points
from tflite_tac.runtime import Runtime, RuntimeFailure
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.difference import difference

HEADER = (
    "Network | Ops on the CPU | Error | After `--rewrite`: ops on the CPU | Error | Risks left "
    "| Error with `--inputs` | GPU time of being safe"
)


def row(runtime, path, scratch):
    inputs = dict(np.load(path.with_suffix(".npz")))
    (entry,) = entry_points(read_model(path).model).values()
    with runtime.load_cpu(path, xnnpack=False) as judge:
        expected = judge.run(inputs)

    def on_gpu(model):
        try:
            with runtime.load_gpu(model, enforce_f32=False) as loaded:
                found, left = loaded.run(inputs), loaded.accelerator.cpu_ops
        except RuntimeFailure:
            return "", "fails"
        pairs = (([expected[name]], [found[name]], t) for name, t in entry.outputs.items())
        error = max(difference(*pair, is_narrow=True).error for pair in pairs)
        return left, "NaN" if math.isinf(error) else f"{error:.2g}"

    def rewritten(**options):
        result = tflite_tac.annotate(path, rewrite=True, **options)
        result.save(scratch)
        return result.report, on_gpu(scratch)

    report, after = rewritten()
    with_samples = rewritten(inputs=inputs)[1][1] if report.risks else ""
    unsafe = tflite_tac.annotate(path, rewrite=True, precision="float32", skip_rule="safe-mask")
    price = report.forecast.cost / unsafe.report.forecast.cost - 1
    return path.stem, *on_gpu(path), *after, len(report.risks), with_samples, f"{price:+.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    names = arguments.names or sorted(path.stem for path in arguments.folder.glob("*.tflite"))
    print(f"| {HEADER} |\n|---|{'--:|' * HEADER.count('|')}")
    for name in names:
        with Runtime(time_limit_s=1800) as runtime, tempfile.TemporaryDirectory() as folder:
            cells = row(runtime, arguments.folder / f"{name}.tflite", Path(folder, "out.tflite"))
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
