"""The support rules and cost models that a profile can name."""

from collections.abc import Callable
from functools import partial

from tflite_tac.hardware.device import CostModel, Support
from tflite_tac.hardware.latency import read_latency_costs
from tflite_tac.hardware.tac import TacCosts, TacGpuSupport
from tflite_tac.settings import Section

DEFAULT_PROFILE = "litert"

SUPPORT: dict[str, Callable[[], Support]] = {
    "all": Support,
    "tac-gpu": TacGpuSupport,
}

# Each is made from the device's `rates` table and its advantage factor.
COSTS: dict[str, Callable[[Section, float], CostModel]] = {
    "latency": partial(read_latency_costs, in_float=False),
    "latency-float": partial(read_latency_costs, in_float=True),
    "tac-cpu": lambda rates, advantage: TacCosts(on_gpu=False, advantage=advantage),
    "tac-gpu": lambda rates, advantage: TacCosts(on_gpu=True, advantage=advantage),
}
