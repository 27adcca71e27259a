"""What `run` measured, as data, text and JSON."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from tflite_tac.report.text import plain_table
from tflite_tac.report.wording import cost, counted, printable
from tflite_tac.verification.sample_inputs import Arrays

FORMAT = 1


@dataclass(frozen=True)
class Timed:
    name: str
    device: str
    """Where it ran."""
    estimate: float | None
    """In the profile's unit. None for a piece that did not run on its planned device."""
    measured_us: float | None
    """The median. None if it could not run."""


@dataclass(frozen=True)
class SignatureTiming:
    key: str
    pieces: tuple[Timed, ...]
    unsplit: tuple[Timed, ...]
    error: float
    """Of the chain's worst output against the unsplit model's on the CPU, as `verify` has it."""
    outputs: Arrays = field(repr=False, compare=False)

    @property
    def total(self) -> Timed:
        estimates = [piece.estimate for piece in self.pieces if piece.estimate is not None]
        estimate = sum(estimates) if len(estimates) == len(self.pieces) else None
        return Timed("all pieces", "", estimate, sum(p.measured_us or 0.0 for p in self.pieces))


@dataclass(frozen=True)
class Timings:
    profile: str
    cost_unit: str
    runs: int
    signatures: tuple[SignatureTiming, ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [line for signature in self.signatures for line in self._lines(signature)]
        lines.append(
            f"Measured: the median of {counted(self.runs, 'run')} on this machine. "
            f"Estimated: for the devices of profile {printable(self.profile)}."
        )
        return "\n".join([*lines, *(f"Note: {printable(note)}" for note in self.notes)])

    def to_json(self) -> str:
        signatures = [
            {
                "key": each.key,
                "pieces": list(map(asdict, each.pieces)),
                "unsplit": list(map(asdict, each.unsplit)),
                "error": each.error if math.isfinite(each.error) else None,
            }
            for each in self.signatures
        ]
        return json.dumps({"format": FORMAT, **vars(self), "signatures": signatures}, indent=2)

    def _lines(self, signature: SignatureTiming) -> Iterator[str]:
        yield f"Signature {printable(signature.key)}\n" if signature.key else "Model\n"
        rows = [
            (
                timed.name,
                timed.device,
                "-" if timed.measured_us is None else cost(timed.measured_us, "us"),
                "-" if timed.estimate is None else cost(timed.estimate, self.cost_unit),
            )
            for timed in (*signature.pieces, signature.total, *signature.unsplit)
        ]
        yield from plain_table(("", "ran on", "measured", "estimated"), "llrr", rows)
        yield f"\nOutput error against the unsplit model on the CPU: {signature.error:.2g}\n"
