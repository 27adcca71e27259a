"""How close are calibrated CPU estimates to the time that real models take on this machine?

    python benchmarks/cpu_estimates.py FOLDER

Calibrates on the built-in suite alone, times each model of the folder, and prints a Markdown table.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

from tflite_tac.analysis.work import WEIGHTED_CLASSES, work
from tflite_tac.calibration.calibrate import calibrate
from tflite_tac.calibration.equations import constants_of, sample_of
from tflite_tac.calibration.measure import fastest_runs_us, load_each
from tflite_tac.calibration.suite import suite
from tflite_tac.hardware.profile import load_profile
from tflite_tac.runtime import Runtime
from tflite_tac.serde.reader import read_model

SHORTEST_US = 1000
# The baseline's one rate comes from the cases that are mostly arithmetic, which favours it.
BASELINE_MIN_FLOPS = 10**7


def flops(model, subgraph=0):
    ops = (op for index in model.reachable([subgraph]) for op in model.subgraphs[index].ops)
    return sum(found.amount for found in map(work, ops) if found.op_class in WEIGHTED_CLASSES)


def baseline_us_per_flop(fit):
    cases = suite()
    pairs = [(case.measured_us, flops(cases[case.model].model())) for case in fit.held_out]
    return statistics.median(us / count for us, count in pairs if count >= BASELINE_MIN_FLOPS)


def measure(paths, threads, seconds):
    """For each model that runs: the time of its first signature, and that signature's key."""
    with Runtime(time_limit_s=20) as runtime:
        loaders = {str(path): partial(runtime.load_cpu, path, threads=threads) for path in paths}
        loaded, failures = load_each(loaders, 600, lambda done: None)
        for path, reason in failures.items():
            print(f"not run: {Path(path).name}: {reason[:80]}", file=sys.stderr)
        times = fastest_runs_us(loaded, seconds, lambda done: None)
        return {path: (times[path], next(iter(loaded[path].signatures))) for path in times}


def estimates(path, key, profile, us_per_flop):
    model = read_model(path).model
    subgraph = next((s.subgraph for s in model.signatures if s.key == key), 0)
    sample = sample_of(path, model, 0.0, profile, "CPU", subgraph)
    return sample.estimate_us(constants_of(profile, "CPU")), us_per_flop * flops(model, subgraph)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=30, help="for the suite, and the models")
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.tflite"))
    if not paths:
        parser.error(f"{options.folder} holds no .tflite file")

    result = calibrate(devices="CPU", threads=options.threads, seconds=options.seconds)
    (fit,) = result.fits
    with tempfile.TemporaryDirectory() as folder:
        result.save(Path(folder) / "here.toml")
        profile = load_profile(Path(folder) / "here.toml")
    us_per_flop = baseline_us_per_flop(fit)

    print(f"{fit.hardware}. Suite models left out of the fit: median {fit.median_error:.0%}.\n")
    print("| Model | Measured, ms | Estimate | FLOPs only |\n|---|--:|--:|--:|")
    errors = []
    for path, (measured, key) in measure(paths, options.threads, options.seconds).items():
        if measured >= SHORTEST_US:
            both = estimates(path, key, profile, us_per_flop)
            errors.append([abs(us / measured - 1) for us in both])
            cells = " | ".join(f"{us / 1000:.2f} ({us / measured - 1:+.0%})" for us in both)
            print(f"| {Path(path).stem} | {measured / 1000:.2f} | {cells} |")
    if errors:
        medians = " | ".join(f"**{statistics.median(e):.0%}**" for e in zip(*errors, strict=True))
        print(f"| **Median error of {len(errors)}** | | {medians} |")


if __name__ == "__main__":
    main()
