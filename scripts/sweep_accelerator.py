"""Compare the forecast with LiteRT's GPU accelerator on thousands of seeded models.

Run it from the repository's root, with a Vulkan driver: python -m scripts.sweep_accelerator
It judges the release that is installed, or with --classic the classic delegate.
It prints each difference under the case's name, which `--case NAME` runs again, and exits
with 1 if fewer than 99% of the placements agree.
"""

import argparse
import sys
from collections import Counter

from tests.graphs import sweep
from tests.hardware.litert import differential
from tests.hardware.litert.classic import delegate
from tests.hardware.litert.classic import differential as classic_differential
from tflite_tac.runtime import Runtime

REQUIRED_AGREEMENT = 0.99


def compare(
    names: list[str], cpu: Runtime, gpu: Runtime | delegate.ClassicDelegate
) -> Counter[str]:
    oracle = differential if isinstance(gpu, Runtime) else classic_differential
    counts: Counter[str] = Counter()
    for name in names:
        case = sweep.by_name(name)
        if (observed := oracle.observe(case, cpu, gpu)) is None:
            counts["invalid"] += 1
            continue
        expected = oracle.forecast(case.model)
        if not observed.same_placement(expected):
            result = "placement differs"
        elif observed.wrong is None:
            result = "not compared"
        elif observed.wrong:
            result = "wrong, reported" if expected.wrong else "wrong, missed"
        else:
            result = "right, reported" if expected.wrong else "right"
        counts[result] += 1
        if result in ("placement differs", "wrong, missed", "right, reported") or len(names) == 1:
            print(f"{name}: {result}\n  forecast {expected}\n  observed {observed}")
            print(*(f"    {op} {op.options}" for op in case.model.subgraphs[0].ops), sep="\n")
            sys.stdout.flush()
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="sweep")
    parser.add_argument("--each-op", type=int, default=14, help="cases for each op")
    parser.add_argument("--graphs", type=int, default=500)
    parser.add_argument("--case", metavar="NAME")
    parser.add_argument("--classic", action="store_true", help="needs TFLITE_TAC_CLASSIC")
    options = parser.parse_args()
    names = (
        [options.case]
        if options.case
        else sweep.names(options.seed, options.each_op, options.graphs)
    )
    with Runtime() as cpu, delegate.ClassicDelegate() if options.classic else Runtime() as gpu:
        if options.classic and (problem := gpu.problem()):
            sys.exit(problem)
        if not options.classic and gpu.adapter() is None:
            sys.exit("LiteRT finds no GPU; point VK_ICD_FILENAMES at a Vulkan driver")
        counts = compare(names, cpu, gpu)
    valid = len(names) - counts["invalid"]
    agreeing = valid - counts["placement differs"]
    print(
        f"\nplacement agrees on {agreeing} of {valid} valid cases ({agreeing / max(valid, 1):.2%})"
    )
    print(*(f"{count:6} {result}" for result, count in sorted(counts.items())), sep="\n")
    return int(agreeing < REQUIRED_AGREEMENT * valid)


if __name__ == "__main__":
    sys.exit(main())
