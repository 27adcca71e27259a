"""The support rules and cost models that a profile can name."""

import importlib
from collections.abc import Callable
from functools import partial

from tflite_tac.hardware.device import CostModel, Support
from tflite_tac.hardware.latency import read_latency_costs
from tflite_tac.hardware.tac import TacCosts, TacGpuSupport
from tflite_tac.settings import Section

DEFAULT_PROFILE = "litert"


def _runtime_support(name: str) -> Support:
    """The rules are many, and other profiles need not wait for their import."""
    support: Support = getattr(importlib.import_module("tflite_tac.hardware.gpu"), name)()
    return support


SUPPORT: dict[str, Callable[[], Support]] = {
    "all": Support,
    "litert-cpu": partial(_runtime_support, "RuntimeCpuSupport"),
    "litert-gpu": partial(_runtime_support, "LitertGpuSupport"),
    "classic-gpu": partial(_runtime_support, "ClassicGpuSupport"),
    "tac-gpu": TacGpuSupport,
}

# Each is made from the device's `rates` table and its advantage factor.
COSTS: dict[str, Callable[[Section, float], CostModel]] = {
    "latency": partial(read_latency_costs, in_float=False),
    "latency-float": partial(read_latency_costs, in_float=True),
    "tac-cpu": lambda rates, advantage: TacCosts(on_gpu=False, advantage=advantage),
    "tac-gpu": lambda rates, advantage: TacCosts(on_gpu=True, advantage=advantage),
}
