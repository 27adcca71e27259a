"""A made-up NPU, to show how a package adds hardware to tflite-tac. Costs are microseconds."""

from tflite_tac import Hardware, OpView

MACS_PER_US = 500_000
LAUNCH_US = 5.0
CONVOLUTIONS = {"CONV_2D", "DEPTHWISE_CONV_2D"}
SUPPORTED = CONVOLUTIONS | {"ADD", "ADD_N", "FULLY_CONNECTED", "MEAN", "RESHAPE"}


class AcmeNpu(Hardware):
    name = "ACME"
    startup_cost = 150.0

    def refusals(self, op: OpView) -> list[str]:
        if op.type not in SUPPORTED:
            return [f"it has no {op.type}"]
        reasons = []
        if any(tensor.is_resizable for tensor in op.outputs):
            reasons.append("its output is resizable")
        weights = op.inputs[1] if op.type in CONVOLUTIONS else None
        if weights and max(weights.shape[1:3]) > 3:
            reasons.append(f"its kernel is {weights.shape[1]}x{weights.shape[2]}; the limit is 3x3")
        return reasons

    def cost(self, op: OpView) -> float:
        output = op.outputs[0]
        weights = op.inputs[1] if op.type in CONVOLUTIONS | {"FULLY_CONNECTED"} else None
        macs_per_element = weights.elements / output.shape[-1] if weights else 1
        return LAUNCH_US + output.elements * macs_per_element / MACS_PER_US

    def upload_cost(self, nbytes: int) -> float:
        return 20 + nbytes / 8000

    def download_cost(self, nbytes: int) -> float:
        return 20 + nbytes / 8000
