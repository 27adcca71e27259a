"""Turn fits into a profile's settings, and those into TOML."""

from collections.abc import Mapping, Sequence
from typing import Any

import tomli_w

from tflite_tac.calibration.equations import STARTUP, TRANSFERS
from tflite_tac.calibration.judge import DeviceFit
from tflite_tac.hardware.latency import LatencyCosts, Rate
from tflite_tac.hardware.profile import FORMAT, Profile
from tflite_tac.settings import Section, merged, normal_key


def device_settings(constants: Mapping[Rate, float]) -> dict[str, Any]:
    """The constants as they stand in a device's table, to three digits."""
    settings: dict[str, Any] = {}
    for (row, column), exact in constants.items():
        value = float(f"{exact:.3g}")
        if (row, column) == STARTUP:
            settings[row] = value
        else:
            table = settings if row in TRANSFERS else settings.setdefault("rates", {})
            table.setdefault(row, {})[column] = value
    return settings


def fitted_settings(base: Profile, fits: Sequence[DeviceFit]) -> dict[str, Any]:
    """What the fits change in the profile that they started from."""
    hardware, records = {}, {}
    for found in fits:
        costs = base.devices[found.device].cost
        in_float = isinstance(costs, LatencyCosts) and costs.in_float
        # The fitted rates already include any advantage factor.
        own = {"costs": "latency-float" if in_float else "latency", "advantage": 1}
        hardware[found.device] = own | device_settings(found.constants)
        records[found.device] = {
            "hardware": found.hardware,
            "models": len(found.held_out),
            "held_out_median_error": round(found.median_error, 3),
            "held_out_worst_error": round(found.worst.error, 3),
            "held_out_worst_model": found.worst.model,
        }
    changes = {"calibration": records, "hardware": hardware}
    return {"reference": _reference(merged(base.settings, changes), base), **changes}


def profile_text(base: Profile, fits: Sequence[DeviceFit]) -> str:
    """It extends a built-in base. A file is copied whole instead, so the result may replace it."""
    settings = {"format": FORMAT, "description": "Fitted to timings by tflite-tac calibrate"}
    settings["extends"] = base.settings["extends"]
    if not base.is_built_in:
        own = ("name", *settings)
        settings |= {k: v for k, v in base.settings.items() if normal_key(k) not in own}
    text = tomli_w.dumps(merged(settings, fitted_settings(base, fits)))
    # A file name or an argument may hold bytes that are not UTF-8, and TOML may not.
    return text.encode(errors="replace").decode()


def _reference(settings: Mapping[str, Any], base: Profile) -> str:
    """Devices that were not timed together keep their own machine's name."""
    records = Section(settings, base.name).section("calibration")
    machines: dict[str, list[str]] = {}
    for name in base.devices:
        if isinstance(records.get(name), dict):
            machines.setdefault(records.section(name).text("hardware"), []).append(name)
    if len(machines) == 1:
        return next(iter(machines))
    return ", ".join(f"{machine} as {' and '.join(names)}" for machine, names in machines.items())
