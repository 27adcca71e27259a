"""Time `tflite-tac annotate` as a whole process, beside a bare read and write, and beside `cp`.

    python benchmarks/speed.py [--runs N] [--folder DIR]

It builds its inputs, needs about 4 GB of disk and a POSIX system, and prints Markdown tables.
Commands take turns, and each figure is the median of its runs.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "tflite_tac"
INPUTS = Path(__file__).with_name("speed_inputs.py")
BASELINE = (
    "import sys; from ai_edge_litert.tools import flatbuffer_utils as utils;"
    "utils.write_model(utils.read_model(sys.argv[1]), sys.argv[2])"
)
TARGETS = {"140 ops": "2.00", "20,000 ops": "0.33", "1 GiB": "0.50"}
PAIRS = [("2,000 ops", "20,000 ops"), ("0.1 GiB", "1 GiB")]
VARIANTS = [
    [],
    ["--rewrite"],
    ["--devices", "GPU,NNAPI,CPU"],
    ["--rewrite", "--devices", "GPU,NNAPI,CPU"],
    ["--ops"],
    *(["--format", name] for name in ("json", "markdown", "html", "model-explorer")),
]


def measure(command: list[str | Path], output: Path) -> tuple[float, float]:
    """Seconds, and peak resident MiB."""
    output.unlink(missing_ok=True)
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"failed: {command}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def side_by_side(commands: list[list[str | Path]], output: Path, runs: int) -> list[list[float]]:
    rounds = [[measure(command, output) for command in commands] for _ in range(runs)]
    return [
        [statistics.median(figures) for figures in zip(*results, strict=True)]
        for results in zip(*rounds, strict=True)
    ]


def report(folder: Path, runs: int) -> None:
    out = folder / "out.tflite"

    def annotate(name: str, *flags: str) -> list[str | Path]:
        return [sys.executable, "-m", "tflite_tac", "annotate", folder / name, "-o", out, *flags]

    print("| Input | `cp` | Baseline | `annotate` | Ratio to the baseline | Target |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, target in TARGETS.items():
        baseline = [sys.executable, "-c", BASELINE, folder / name, out]
        commands = [["cp", folder / name, out], baseline, annotate(name)]
        copy, theirs, ours = side_by_side(commands, out, runs * (4 if name == "140 ops" else 1))
        cells = [f"{seconds:.2f} s, {memory:,.0f} MiB" for seconds, memory in (theirs, ours)]
        ratio = ours[0] / theirs[0]
        print(f"| {name} | {copy[0]:.2f} s | {' | '.join(cells)} | {ratio:.2f} | {target} |")

    print("\n| Flags | " + " | ".join(f"{large} over {small}" for small, large in PAIRS) + " |")
    print("|---|--:|--:|")
    for flags in VARIANTS:
        cells = []
        for pair in PAIRS:
            small, large = side_by_side([annotate(name, *flags) for name in pair], out, runs)
            cells.append(f"{large[0] / small[0]:.1f} ({large[0]:.2f} s)")
        label = f"`{' '.join(flags)}`" if flags else "none"
        print(f"| {label} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="where to put the temporary files")
    arguments = parser.parse_args()
    # pip does this for an installed package, and has done it for the baseline.
    compileall.compile_dir(PACKAGE, quiet=1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        # In a process of its own, because a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, INPUTS, folder], check=True)
        report(Path(folder), arguments.runs)


if __name__ == "__main__":
    main()
