"""Hold the forecast's count of GPU kernels against LiteRT's profiler, and print a Markdown table.

    python -m benchmarks.count_kernels [--rewrite] [--random N] [MODEL...]

It needs a GPU or a software driver, and LiteRT 2.4. Each count is of the first signature.
`--random` adds that many generated graphs, in one row. It exits with 1 if a MODEL is missed by
more than 5%.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import tflite_tac
from tests.graphs.whole import whole_graph
from tflite_tac.runtime import Runtime, RuntimeFailure
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.calls import sample_inputs

TOLERANCE = 0.05


def counts(runtime: Runtime, data: bytes) -> tuple[int, int | None]:
    """The forecast's and the profiler's. The latter is None if the model does not run."""
    report = tflite_tac.annotate(data).report
    forecast = (report.signatures[0] if report.signatures else report.forecast).kernels or 0
    inputs = sample_inputs(read_model(data).model, np.random.default_rng(0))
    try:
        with runtime.load_gpu(data, enforce_f32=False) as loaded:
            return forecast, len(loaded.kernel_times([(inputs, None)])[0])
    except RuntimeFailure:
        return forecast, None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--rewrite", action="store_true", help="count after --rewrite --no-run")
    parser.add_argument("--random", type=int, default=0, metavar="N")
    arguments, missed = parser.parse_args(), False

    def prepared(data: bytes) -> bytes:
        return (
            tflite_tac.annotate(data, rewrite=True, no_run=True).to_bytes()
            if arguments.rewrite
            else data
        )

    print("| Model | Forecast | Profiler |\n|---|--:|--:|")
    with Runtime(time_limit_s=600) as runtime:
        for path in arguments.models:
            forecast, real = counts(runtime, prepared(path.read_bytes()))
            missed |= real is not None and abs(forecast - real) > TOLERANCE * real
            print(f"| {path.stem} | {forecast} | {'fails' if real is None else real} |", flush=True)
        graphs = (model_bytes(whole_graph(seed).model) for seed in range(arguments.random))
        found = [counts(runtime, prepared(data)) for data in graphs]
    if pairs := [(forecast, real) for forecast, real in found if real is not None]:
        exact = sum(forecast == real for forecast, real in pairs)
        totals = " | ".join(str(sum(column)) for column in zip(*pairs, strict=True))
        print(f"| {len(pairs)} random graphs, {exact} of them exact | {totals} |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
