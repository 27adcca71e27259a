"""Run seeded whole graphs on LiteRT's GPU accelerator, before and after --rewrite.

Run it from the repository's root, with a Vulkan driver: python -m scripts.sweep_graphs
It prints each graph that is wrong or has a hazard, under the seed that `--graph SEED` runs again.
It exits with 1 if more than 0.2% of the graphs pass `check` after --rewrite and are not right in
float32.
"""

import argparse
import sys
from collections import Counter
from itertools import count, islice

from tests.graphs.whole import whole_graph
from tests.hardware.litert.whole_graphs import PRECISIONS, RIGHT, STAGES, Trial, trials
from tflite_tac.runtime import Runtime

MOST_MISSED = 0.002


def verdict(trial: Trial) -> str:
    if trial.result == RIGHT:
        return "false hazard" if trial.hazards else "right"
    if trial.hazards:
        return "reported"
    return f"missed, {trial.result}{', with a risk' * trial.has_risk}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", default="sweep")
    parser.add_argument("--graphs", type=int, default=1000, help="how many valid graphs to run")
    parser.add_argument("--graph", metavar="SEED", help="run this one alone")
    parser.add_argument("--stage", choices=STAGES, action="append")
    parser.add_argument("--precision", choices=PRECISIONS, action="append")
    options = parser.parse_args()
    seeds = [options.graph] if options.graph else (f"{options.seed}-{n}" for n in count())
    settings = options.stage or STAGES, options.precision or PRECISIONS
    counts: Counter[tuple[str, str, str]] = Counter()
    with Runtime() as cpu, Runtime() as gpu:
        if gpu.adapter() is None:
            sys.exit("LiteRT finds no GPU; point VK_ICD_FILENAMES at a Vulkan driver")
        tried = ((seed, trials(whole_graph(seed), cpu, gpu, *settings)) for seed in seeds)
        valid = islice((each for each in tried if each[1]), options.graphs)
        for done, (seed, found) in enumerate(valid, 1):
            for trial in found:
                counts[trial.stage, trial.precision, verdict(trial)] += 1
                if options.graph or trial.hazards or trial.result != RIGHT:
                    where = f"{seed} {trial.stage} {trial.precision}"
                    print(f"{where}: {verdict(trial)} {sorted(trial.hazards)} {trial.details:.150}")
            if done % 50 == 0:
                print(f"{done} graphs done")
            sys.stdout.flush()
    print(*(f"{n:6} {' '.join(key)}" for key, n in sorted(counts.items())), sep="\n")
    after = Counter({key[2]: n for key, n in counts.items() if key[:2] == ("after", "float32")})
    missed = sum(n for name, n in after.items() if name.startswith("missed"))
    return int(missed > MOST_MISSED * after.total())


if __name__ == "__main__":
    sys.exit(main())
