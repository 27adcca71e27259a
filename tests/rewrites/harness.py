"""Apply a rule as a user would, and let LiteRT judge the result."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tflite_tac
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.reader import read_model
from tflite_tac.verification.verify import verify_in

FREE_GPU = Path(__file__).with_name("free_gpu.toml")
"""A profile for tiny models that keep an op on the CPU, where a change must lower the estimate."""


@dataclass
class Rewritten:
    before: bytes
    after: bytes
    report: tflite_tac.Report

    @property
    def rules(self):
        return {rewrite.rule for rewrite in self.report.rewrites}

    @property
    def subgraph(self):
        return read_model(self.after).model.subgraphs[0]

    @property
    def op_types(self):
        return [op.type for op in self.subgraph.ops]

    def verify(self, runtime, **options):
        """Takes the options of `verify`: gpu, inputs, tolerance."""
        verification = verify_in(runtime, self.before, self.after, **options)
        assert verification.passed, f"{verification}\n{self.subgraph.ops}"


def rewritten(model, **options):
    before = model if isinstance(model, bytes) else model_bytes(model)
    result = tflite_tac.annotate(before, **options)
    assert not [each for each in result.report.warnings if "bug in tflite-tac" in each]
    return Rewritten(before, result.to_bytes(), result.report)


def assert_fires(runtime, model, rule, *, inputs=None, tolerance=None, **options):
    """The rule, forced, changes the model, and LiteRT's outputs stay the same."""
    result = rewritten(model, rule=rule, **options)
    assert rule in result.rules, result.report.warnings
    result.verify(runtime, inputs=inputs, tolerance=tolerance)
    return result


def assert_declines(model, rule, reason, **options):
    """The rule leaves the model alone, and the warning gives this reason."""
    result = rewritten(model, rule=rule, **options)
    assert not result.rules
    assert any(reason in warning for warning in result.report.warnings), result.report.warnings


def assert_reaches_gpu(runtime, model, *, inputs=None, tolerance=None, **options):
    """After --rewrite, the real accelerator runs every op and gives the right output."""
    result = rewritten(model, **options | {"rewrite": True})
    assert result.report.forecast.cpu_ops == 0, result.report.render(ops=True)
    assert not result.report.hazards
    result.verify(runtime, gpu=True, inputs=inputs, tolerance=tolerance)
    return result


def seeded(count):
    """Random generators for the cases of a property test."""
    return [np.random.default_rng(seed) for seed in range(count)]
