"""Plan, forecast and improve where the ops of a TensorFlow Lite / LiteRT model run.

The names in `__all__` are the public API. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tflite_tac.errors import ModelError, OutputError, TacError, UsageError
from tflite_tac.version import __version__

if TYPE_CHECKING:
    from tflite_tac.commands.annotate import Annotated, annotate, run_tac
    from tflite_tac.commands.calibrate import calibrate
    from tflite_tac.commands.check import check
    from tflite_tac.commands.inspect import inspect, read_metadata
    from tflite_tac.commands.profiles import profiles
    from tflite_tac.commands.run import SplitModel, run
    from tflite_tac.commands.split import split
    from tflite_tac.commands.verification import VerificationError
    from tflite_tac.commands.verify import verify
    from tflite_tac.hardware.protocol import Hardware, OpView, TensorView
    from tflite_tac.report.model import Report
    from tflite_tac.serde.runtime_metadata import RuntimeMetadata

__all__ = [
    "Annotated",
    "Hardware",
    "ModelError",
    "OpView",
    "OutputError",
    "Report",
    "RuntimeMetadata",
    "SplitModel",
    "TacError",
    "TensorView",
    "UsageError",
    "VerificationError",
    "__version__",
    "annotate",
    "calibrate",
    "check",
    "inspect",
    "profiles",
    "read_metadata",
    "run",
    "run_tac",
    "split",
    "verify",
]

# Each is imported on first use, so that a command pays only for what it needs.
_MODULES = {
    "commands.annotate": ("Annotated", "annotate", "run_tac"),
    "commands.calibrate": ("calibrate",),
    "commands.check": ("check",),
    "commands.inspect": ("inspect", "read_metadata"),
    "commands.profiles": ("profiles",),
    "commands.run": ("SplitModel", "run"),
    "commands.split": ("split",),
    "commands.verification": ("VerificationError",),
    "commands.verify": ("verify",),
    "hardware.protocol": ("Hardware", "OpView", "TensorView"),
    "report.model": ("Report",),
    "serde.runtime_metadata": ("RuntimeMetadata",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
