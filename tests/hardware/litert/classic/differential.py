"""Compare the forecast of profile tflite-classic with what the classic delegate does."""

from tests.hardware.litert import differential
from tests.hardware.litert.differential import Outcome, differ
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.new_model import model_bytes

# MediaPipe lets the delegate compute in float16. This widens the tolerance to about 2%.
_ROUNDING_STEPS = 0.4


def forecast(model):
    return differential.forecast(model, profile="tflite-classic", precision="float32")


def observe(case, cpu, delegate):
    """None if the delegate can't judge the case. OpenGL's own failures count as loading."""
    data = model_bytes(case.model)
    loading = delegate.load(data)
    if not loading.judged:
        return None
    if not loading.reads:
        return Outcome(False, remarks=loading.remarks)
    found = delegate.run(data, case.inputs) if loading.loads and not loading.cpu_ops else None
    wrong = found and _is_wrong(case, found, cpu)
    return Outcome(True, loading.cpu_ops, wrong, loading.opengl_error or loading.remarks)


def _is_wrong(case, found, cpu):
    try:
        with cpu.load_cpu(model_bytes(case.model), xnnpack=False) as loaded:
            expected = loaded.run(case.inputs)
    except RuntimeFailure:
        return None
    main = case.model.subgraphs[0]
    steps = sum(any(tensor.is_quantized for tensor in op.tensors) for op in main.ops)
    return any(
        differ(found[tensor.name], expected[tensor.name], tensor, steps + _ROUNDING_STEPS)
        for tensor in main.outputs
    )
