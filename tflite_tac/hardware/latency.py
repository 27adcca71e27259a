"""Latency in microseconds: a sum of amounts of work, each times a rate from the profile.

The sum is linear in the rates, which is what lets `calibrate` fit them to whole-model timings.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from tflite_tac.graph import Op
from tflite_tac.graph.work import OP_CLASSES, WEIGHTED_CLASSES, work
from tflite_tac.settings import Section

Rate = tuple[str, str]
"""A row and a column of the `rates` table, such as ("conv", "int8")."""

_PLAIN = ("float", "int8", "uint8", "int16")
_WEIGHTED = (*_PLAIN, "hybrid")
COLUMNS: dict[str, tuple[str, ...]] = {
    "overhead": ("kernel", "fusable", "generic"),
    "activations": _WEIGHTED,
    "weights": _WEIGHTED,
    **{name: _WEIGHTED if name in WEIGHTED_CLASSES else _PLAIN for name in OP_CLASSES},
    "generic": ("float",),
}
"""A column that a profile leaves out takes the value of the row's first."""

_OVERHEAD: dict[str, Rate] = {
    **dict.fromkeys(OP_CLASSES, ("overhead", "kernel")),
    # A GPU appends these to the kernel before them.
    **dict.fromkeys(("elementwise", "logic", "transcendental", "convert"), ("overhead", "fusable")),
    **dict.fromkeys(("recurrent", "generic"), ("overhead", "generic")),
}
_VALUE_BYTES = {"float": 4, "hybrid": 4, "int16": 2, "int8": 1, "uint8": 1}
_MEGA = 1e-6


@dataclass(frozen=True)
class LatencyCosts:
    rates: Mapping[Rate, float]
    in_float: bool
    """Whether it computes quantized ops in float, as the GPU delegates do."""

    def __call__(self, op: Op) -> float:
        rates, total = self.rates, 0.0
        for rate, amount in self.terms(op):
            total += rates[rate] * amount
        return total

    def terms(self, op: Op) -> list[tuple[Rate, float]]:
        """What each rate is multiplied by: ops, millions of FLOPs or values, and megabytes."""
        found = work(op)
        op_class, amount = found.op_class, found.amount * _MEGA
        precision = "float" if self.in_float else found.precision
        if channels := found.channels:
            # Kernels compute a whole vector of output channels, used or not.
            amount *= (channels + -channels % (4 if self.in_float else 8)) / channels
        terms = [(_OVERHEAD[op_class], 1.0), ((op_class, precision), amount)]
        if found.activations:
            moved = found.activations * _VALUE_BYTES[precision]
            terms.append((("activations", precision), moved * _MEGA))
            held = found.weight_count * 4 if self.in_float else found.weight_bytes
            terms.append((("weights", precision), held * _MEGA))
        return terms


def read_latency_costs(table: Section, advantage: float, *, in_float: bool) -> LatencyCosts:
    table.allow_only(COLUMNS)
    rates = {}
    for name, columns in COLUMNS.items():
        # One number stands for the whole row.
        if name in table and not isinstance(table.get(name), dict):
            values = [table.number(name)] * len(columns)
        else:
            values = _read_row(table.section(name), columns)
        rates.update({(name, c): v / advantage for c, v in zip(columns, values, strict=True)})
    return LatencyCosts(rates, in_float)


def _read_row(row: Section, columns: tuple[str, ...]) -> list[float]:
    row.allow_only(columns)
    if columns[0] not in row:
        raise row.error(columns[0], "is missing; leave out `costs` to start from the CPU's rates")
    return [row.number(column, row.number(columns[0])) for column in columns]
