"""The one command that a report ends its verdict with."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import PurePath

from tflite_tac.hardware.device import FLOAT32
from tflite_tac.report.evidence import output_risks
from tflite_tac.report.model import ReportData
from tflite_tac.report.wording import printable
from tflite_tac.serde.bundles.reader import is_bundle_file

ONLY_OF_ANNOTATE = {
    *("--rule", "--strategy", "--pin", "--pin-except", "--pin-type"),
    *("--skip-subgraph", "--include-subgraph"),
}
"""The planning flags that `optimize` does not take."""


def next_command(report: ReportData) -> str:
    """What mends the model, if that is known; else what would tell more, or confirm the report."""
    given = report.invocation
    if report.advised_flags:
        return mending_command(given, report.advised_flags)
    if report.emulated and report.emulated.right is False:
        return mending_command(given, ["--rewrite"])
    if report.needs_split:
        path = _one_model(report, given[0])
        return command("split", path, "-o", f"{PurePath(path).stem}_pieces", *given[1:])
    strikes = any(hazard.strikes for hazard in report.hazards)
    if (strikes or report.blockers) and report.advised_flags is None:
        return command("inspect", *given)
    if any(hazard.strikes and hazard.device == "NPU" for hazard in report.hazards):
        # No rule mends it, but its op can be kept on the CPU.
        return mending_command(given, ["--rewrite"])
    if report.forecast.loads is False:
        return command("inspect", *given, "--ops")
    if strikes:
        return command("diagnose", _one_model(report, given[0]), *_running_flags(given))
    if output_risks(report):
        return settling_command(report, given)
    is_known = report.emulated is not None or report.precision == FLOAT32
    if is_known and "GPU" in report.accelerators and report.forecast.by_device["GPU"].ops:
        return verifying_command(given)
    return _checking_command(given)


def mending_command(given: Sequence[str], flags: Sequence[str]) -> str:
    """It writes beside the model, under another name. A model in a bundle gives a new bundle."""
    file = next(filter(is_bundle_file, map(str, PurePath(given[0]).parents)), given[0])
    suffix = PurePath(file).suffix
    device = "npu" if any(word.upper().startswith("NPU") for word in given[1:]) else "gpu"
    output = f"{file.removesuffix(suffix)}_{device}{suffix or '.tflite'}"
    words = [*given[1:], *flags]
    if "--rewrite" in words and ONLY_OF_ANNOTATE.isdisjoint(words):
        return command("optimize", given[0], "-o", output, *(w for w in words if w != "--rewrite"))
    return command("annotate", given[0], "-o", output, *words)


def settling_command(report: ReportData, given: Sequence[str]) -> str:
    """The next better evidence: emulation, samples, and at last the accelerator itself."""
    if report.emulated is None:
        return _checking_command(given)
    if report.emulated.right is None or any(r.source == "samples" for r in report.working_range):
        return verifying_command(given) if "GPU" in report.devices else _checking_command(given)
    return command("check", _one_model(report, given[0]), *given[1:], "--inputs", "SAMPLES.npz")


def _checking_command(given: Sequence[str]) -> str:
    return command("check", *(word for word in given if word != "--no-run"))


def verifying_command(given: Sequence[str]) -> str:
    return command("verify", given[0], "--gpu", *_running_flags(given))


def _running_flags(given: Sequence[str]) -> list[str]:
    """Those that say what the app feeds the model, and what it computes in."""
    kept = ("--inputs", "--input-range", "--precision")
    return [word for pair in pairwise(given[1:]) if pair[0] in kept for word in pair]


def _one_model(report: ReportData, path: str) -> str:
    """For the commands that take no whole bundle."""
    bundle, _, member = report.model.partition("/")
    return f"{path}/{member}" if member and PurePath(path).name == bundle else path


def command(name: str, path: str, *words: str) -> str:
    paths = [f"./{path}" if path.startswith("-") else path, *words]
    return printable(shlex.join(["tflite-tac", name, *paths]))
