"""Count the GPU's kernels before and after `optimize`, and print a Markdown table.

    python -m benchmarks.rewrite_speed [--converter PYTHON] FOLDER MODEL...

The results go to FOLDER, where one that exists is used again. `--converter` names a Python that has
`litert-converter`, whose optimizer then gets a column. The counts are the forecast's, which
`benchmarks.count_kernels` holds against the profiler. CPU time is measured as in `rewrite_harm`.
"""

import argparse
import subprocess
from pathlib import Path

import tflite_tac
from benchmarks.rewrite_harm import cpu_seconds

CONVERTER = """
import sys
from litert_converter.tools import model_utils as mu

module, context = mu.read_flatbuffer(sys.argv[1])
with context:
    for each in (mu.passes.tfl.OptimizePass, mu.passes.CanonicalizePass, mu.passes.CsePass) * 2:
        each()(module)
    mu.write_flatbuffer(module, sys.argv[2])
"""


def kernels(path: Path) -> str:
    forecast = tflite_tac.annotate(path).report.forecast
    return f"{forecast.kernels}" + (f" + {forecast.cpu_ops}" if forecast.cpu_ops else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--converter", metavar="PYTHON")
    arguments = parser.parse_args()
    print("| Network | Original | `litert-converter` | `optimize` | CPU time | Size |")
    print("|---|--:|--:|--:|--:|--:|")
    for path in arguments.models:
        ours, theirs = (arguments.folder / f"{path.stem}{e}.tflite" for e in ("", ".converter"))
        if not ours.exists():
            tflite_tac.optimize(path).save(ours)
        if arguments.converter and not theirs.exists():
            subprocess.run([arguments.converter, "-c", CONVERTER, path, theirs], check=True)
        counts = [kernels(each) if each.exists() else "" for each in (path, theirs, ours)]
        before, after = cpu_seconds(path, ours)
        ratios = after / before, ours.stat().st_size / path.stat().st_size
        cells = [path.stem, *counts, *(f"{each:.2f}" for each in ratios)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
