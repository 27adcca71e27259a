"""Compare the forecast with Qualcomm's compiler and simulator on seeded models.

`make npu-sweep` installs those, under Qualcomm's licence, and runs this. It prints each difference
under the case's name, which `--case NAME` runs again, and exits with 1 if fewer than 95% of the
placements agree. With `--record`, it keeps the verdicts on the small graphs for the tests.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import tflite_tac
from tests.graphs import Case
from tests.hardware.litert.qualcomm import cases, differential

REQUIRED_AGREEMENT = 0.95
_AT_ONCE = 256


def drawn(names: list[str], optimizes: bool, counts: Counter[str]) -> Iterator[Case]:
    for case in filter(differential.is_valid, map(cases.by_name, names)):
        try:
            yield cases.optimized(case) if optimizes else case
        except tflite_tac.OptimizationError:
            counts["not partitioned, since optimize wrote nothing"] += 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="sweep")
    parser.add_argument("--each-op", type=int, default=5, help="cases of each kind for each op")
    parser.add_argument("--graphs", type=int, default=240)
    parser.add_argument("--sized", action="store_true", help="draw the sizes of real networks")
    parser.add_argument("--optimize", action="store_true", help="judge what `optimize` writes")
    parser.add_argument("--case", metavar="NAME")
    parser.add_argument("--record", action="store_true")
    options = parser.parse_args()
    if options.record and (options.sized or options.optimize or options.case):
        parser.error("--record keeps the small graphs, as they are drawn")
    if options.case:
        names = [options.case]
    elif options.sized:
        names = cases.sized_names(options.seed, options.each_op)
    else:
        names = cases.names(options.seed, options.each_op, options.graphs)
    counts, kept = Counter[str](), []
    waiting = drawn(names, options.optimize, counts)
    while some := list(islice(waiting, _AT_ONCE)):
        for case, observed in zip(some, differential.observe(some), strict=True):
            expected = differential.forecast(case.model)
            counts[result := differential.compared(expected, observed)] += 1
            kept += [(case, observed)] if options.record else []
            if options.case or any(word in result for word in ("differs", "missed", "falsely")):
                print(f"{case.name}: {result}\n  forecast {expected}\n  observed {observed}")
                print(*(f"    {op} {op.options}" for op in case.model.subgraphs[0].ops), sep="\n")
    if options.record:
        examples = list(cases.examples())
        differential.record([*kept, *zip(examples, differential.observe(examples), strict=True)])
    total = sum(count for result, count in counts.items() if "not partitioned" not in result)
    agreeing = total - counts["placement differs"]
    print(f"\nplacement agrees on {agreeing} of {total} cases ({agreeing / max(total, 1):.2%})")
    print(*(f"{count:6} {result}" for result, count in sorted(counts.items())), sep="\n")
    return int(agreeing < REQUIRED_AGREEMENT * total)


if __name__ == "__main__":
    sys.exit(main())
