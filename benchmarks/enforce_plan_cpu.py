"""Compare enforced models with their originals in an old Interpreter, on the CPU alone.

    python benchmarks/enforce_plan_cpu.py ENFORCED_FOLDER ORIGINALS_FOLDER

It needs only numpy and tflite-runtime, which can't share an environment with this package.
"""

import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from tflite_runtime.interpreter import Interpreter, OpResolverType

KERNELS = (OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES, OpResolverType.AUTO)


def outputs(path, kernels):
    """Of the second call, so that state shows."""
    interpreter = Interpreter(str(path), experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    rng = np.random.default_rng(0)
    for _ in range(2):
        for each in interpreter.get_input_details():
            values = rng.uniform(0, 100 if each["quantization"][0] else 1, each["shape"])
            is_index = np.dtype(each["dtype"]).kind == "i" and not each["quantization"][0]
            interpreter.set_tensor(each["index"], np.array(values + is_index, each["dtype"]))
        interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def on_each(path):
    """In a process of its own, because some models crash the runtime."""
    with ProcessPoolExecutor(1) as pool:
        return list(pool.map(outputs, [path] * len(KERNELS), KERNELS))


def outcome(enforced, original):
    try:
        expected, _ = on_each(original)
    except (ValueError, RuntimeError):
        return "the original does not run"
    try:
        found, _ = on_each(enforced)
    except (ValueError, RuntimeError) as error:
        return f"FAILS: {error}"
    is_same = all(a.tobytes() == b.tobytes() for a, b in zip(expected, found, strict=True))
    return "runs, and is bit-identical on the builtin kernels" if is_same else "DIFFERS"


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    counts = Counter()
    for path in sorted(Path(sys.argv[1]).glob("*.tflite")):
        verdict = outcome(path, Path(sys.argv[2], path.name))
        print(f"{path.stem}: {verdict}", flush=True)
        counts[verdict] += 1
    print(dict(counts))
