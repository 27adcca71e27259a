"""Measure what docs/diagnose.md publishes. It needs LiteRT and a GPU driver.

python -m benchmarks.diagnose find [SEED [KIND...]]   # each hazard's example, buried
python -m benchmarks.diagnose mend [SEED [KIND...]]   # the same, through annotate --verify --gpu
python -m benchmarks.diagnose models MODEL...         # with NAME.npz as inputs, where there is one

`find` and `mend` run with the list of known hazards switched off.
"""

import sys
import time
from collections import Counter
from pathlib import Path

import tflite_tac
from tests.diagnosis.buried import DEPTHS, buried, hazards_off
from tests.hardware.litert.differential import observe
from tests.hardware.litert.hazard_examples import EXAMPLES
from tflite_tac.diagnosis.diagnose import diagnose_in
from tflite_tac.runtime import Runtime
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.verify import verify_in


def buried_examples(runtime, seed, kinds):
    """Each at the greatest depth at which it is still wrong, and its harmless neighbour is not."""
    for number, (kind, (harmful, harmless)) in enumerate(EXAMPLES.items()):
        if kinds and kind.partition(",")[0] not in kinds:
            continue
        for depth in DEPTHS:
            bad, good = (
                buried(c, depth=depth, seed=[int(seed), number]) for c in (harmful, harmless)
            )
            if not passes(runtime, bad.case) and passes(runtime, good.case):
                break
        report = tflite_tac.inspect(model_bytes(harmful.model), precision="float32")
        own = (h for h in report.hazards if h.kind == kind.partition(",")[0])
        yield kind, depth, bad.case, {bad.starts[0] + op for hazard in own for op in hazard.ops}


def passes(runtime, case):
    data = model_bytes(case.model)
    return verify_in(runtime, data, gpu=True, precision="float32", inputs=case.inputs).passed


def find(runtime, seed=0, *kinds):
    counts, depths, runs = Counter(), Counter(), []
    for kind, depth, case, culprits in buried_examples(runtime, seed, kinds):
        with hazards_off():
            found = diagnose_in(runtime, model_bytes(case.model), inputs=case.inputs)
        hits = [f for f in found.faults if culprits & {op.index for op in f.ops} and f.example]
        size = min((len(f.example.model.subgraphs[0].ops) for f in hits), default=0)
        verdict = "MISSED" if not hits else "found" if size <= 4 else "found, but LARGER than 4"
        others = [f"{f.cause}: {f.summary}" for f in found.findings if f not in hits]
        ops = len(case.model.subgraphs[0].ops)
        print(f"{kind} ({depth}, {ops} ops): {verdict}, {size}", *others, *found.problems, sep="; ")
        counts.update([verdict, *["with a further fault"] * (len(found.faults) > len(hits))])
        depths[depth] += 1
        runs.append(found.gpu_runs)
    print(dict(counts), dict(depths), f"median GPU runs: {sorted(runs)[len(runs) // 2]}")


def mend(runtime, seed=0, *kinds):
    """`greedy`, because the cheapest plan for so small a model would never use the GPU."""
    counts = Counter()
    flags = dict.fromkeys(["rewrite", "verify", "gpu", "enforce_plan"], True)
    for kind, depth, case, _ in buried_examples(runtime, seed, kinds):
        data = model_bytes(case.model)
        try:
            with hazards_off():
                result = tflite_tac.annotate(data, strategy="greedy", **flags)
        except tflite_tac.TacError as error:
            verdict, detail = "REFUSED", str(error)
        else:
            rules = sorted({each.rule or "the CPU" for each in result.repairs})
            share = result.report.forecast.by_device
            detail = (
                f"{', '.join(rules)}; {share['GPU'].ops} ops on the GPU, {share['CPU'].ops} not"
            )
            verdict = "by the CPU" if "the CPU" in rules else "by rules" if rules else "unrepaired"
            verdict = f"right, {verdict}" if is_right(runtime, case, result) else "WRONG"
        print(f"{kind} ({depth}): {verdict}: {detail[:300]}")
        counts[verdict] += 1
    print(dict(counts))


def is_right(runtime, case, result):
    """On the example's own inputs, which `annotate` has not seen, by the tests' own comparison."""
    written = type(case)("", read_model(result.to_bytes()).model, case.inputs)
    seen = observe(written, runtime, runtime)
    same = verify_in(runtime, model_bytes(case.model), result.to_bytes(), inputs=case.inputs)
    return same.passed and seen is not None and seen.loads and not seen.wrong


def models(runtime, *paths):
    for path in map(Path, paths):
        samples, start = path.with_suffix(".npz"), time.monotonic()
        found = diagnose_in(runtime, path, inputs=samples if samples.exists() else None)
        errors = ", ".join(f"{run.precision} {run.symptom or ''} {run.error}" for run in found.runs)
        print(f"{path.stem}: {errors}; {found.gpu_runs} runs, {time.monotonic() - start:.0f} s")
        for each in found.findings:
            print(f"  {each.cause}: {each.summary}", *(op.op for op in each.ops[:6]))
        for problem in found.problems:
            print(f"  {problem}")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with Runtime() as shared:
        {"find": find, "mend": mend, "models": models}[sys.argv[1]](shared, *sys.argv[2:])
