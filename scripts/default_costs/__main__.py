"""Write the fitted constants into litert.toml, and their errors into docs/costs.md."""

import re
from typing import Any

from scripts.default_costs import fitting
from scripts.default_costs.fitting import DEVICES, HERE, Row
from tflite_tac.hardware.profile import load_profile

PROFILE = HERE.parents[1] / "tflite_tac/hardware/profiles/litert.toml"
PAGE = HERE.parents[1] / "docs/costs.md"

_GENERATED = re.compile(r"(?<=<!-- begin scripts.default_costs -->\n).*(?=<!-- end -->)", re.DOTALL)


def updated_profile(rows: list[Row]) -> str:
    """Only the lines that hold fitted constants change."""
    tables, lines = fitting.fitted_tables(rows), []
    table: dict[str, Any] = {}
    for line in PROFILE.read_text("utf-8").splitlines():
        if line.startswith("["):
            table = tables.get(line.strip("[]"), {})
        key = line.partition(" = ")[0]
        lines.append(f"{key} = {_value(table[key])}" if key in table else line)
    return "\n".join(lines) + "\n"


def updated_page(rows: list[Row]) -> str:
    profile = load_profile("litert")
    estimates = {row: row.estimate_ms(profile) for row in rows}
    lines = []
    for title, held_out in (("Held out", True), ("Fitted", False)):
        chosen = {row: ms for row, ms in estimates.items() if row.held_out == held_out}
        right = fitting.faster_named(chosen)
        lines += [
            f"**{title}:** {len(chosen)} rows, median error {fitting.median_error(chosen):.0%}. "
            f"The faster of CPU and GPU is named correctly for {sum(right.values())} of the "
            f"{len(right)} networks where they differ by more than a fifth.\n",
            *_table(chosen),
        ]
    lines += ["| Device | Constants that make up a tenth or more of a fitted row |", "|---|---|"]
    for device in DEVICES:
        names = fitting.telling_constants(rows, profile, device)
        lines.append(f"| {device} | {', '.join(f'`{name}`' for name in names)} |")
    return _GENERATED.sub(lambda _: "\n".join(lines) + "\n", PAGE.read_text("utf-8"))


def _value(value: float | dict[str, float]) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {each:g}" for key, each in value.items()) + " }"
    return f"{value:g}"


def _table(estimates_ms: dict[Row, float]) -> list[str]:
    cells = {
        (
            row.name,
            row.device,
        ): f"{row.milliseconds:g} / {ms:.3g} ({ms / row.milliseconds - 1:+.0%})"
        for row, ms in estimates_ms.items()
    }
    lines = [f"| Network, input size, precision | {' | '.join(DEVICES)} |", "|---|--:|--:|--:|"]
    for name in dict.fromkeys(row.name for row in estimates_ms):
        lines.append(f"| {name} | {' | '.join(cells.get((name, d), '') for d in DEVICES)} |")
    return [*lines, ""]


if __name__ == "__main__":
    published = fitting.read_rows()
    PROFILE.write_text(updated_profile(published), "utf-8", newline="\n")
    PAGE.write_text(updated_page(published), "utf-8", newline="\n")
