"""The devices that one run plans for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tflite_tac.errors import UsageError
from tflite_tac.graph import Tensor
from tflite_tac.hardware.device import (
    CPU,
    FLOAT16,
    FLOAT16_ACCUMULATE_32,
    GPU,
    QUALCOMM_NPU,
    Device,
    device_names,
)
from tflite_tac.hardware.plugins import as_device, installed_hardware, load_installed
from tflite_tac.hardware.profile import Profile, load_profile
from tflite_tac.hardware.protocol import Hardware

DEFAULT_DEVICES = (GPU, CPU)
# The stored plan has one byte for a device's index.
_MAX_DEVICES = 256

Devices = str | Hardware | Sequence[str | Hardware]


@dataclass(frozen=True, eq=False)
class Target:
    """A profile's devices in order of preference. Placement calls them by their index here."""

    profile: Profile
    devices: tuple[Device, ...]
    precision: str = FLOAT16
    """What the app lets its accelerators compute in."""
    runtime_version: str | None = None
    """The oldest release of LiteRT that the app may run on, if the user has named it."""

    @property
    def names(self) -> list[str]:
        return [device.name for device in self.devices]

    @property
    def reference(self) -> str:
        """The machine that the costs describe. A phone's profile may borrow a device's costs."""
        profile, own = self.profile, self.profile.reference
        records = profile.settings.get("calibration", {}) if profile.is_built_in else {}
        machines = {name: records[name]["hardware"] for name in self.names if name in records}
        borrowed = [
            f"{machine} as {name}"
            for name, machine in machines.items()
            if name != CPU and not own.startswith(machine)
        ]
        return ", ".join([own, *borrowed])

    @cached_property
    def cpu(self) -> int:
        return self.names.index(CPU)

    @property
    def accelerators(self) -> range:
        """The devices that a stock runtime tries before the CPU, in that order."""
        return range(self.cpu)

    @cached_property
    def gpu(self) -> int | None:
        """The accelerator that is one of LiteRT's GPU delegates. Of several, the one named GPU."""
        found = [i for i in self.accelerators if self.devices[i].support.is_gpu_delegate]
        return min(found, key=lambda index: self.devices[index].name != GPU, default=None)

    @cached_property
    def npu(self) -> int | None:
        """The accelerator that a compiler plugin of LiteRT serves. It comes first."""
        return 0 if self.cpu and self.devices[0].support.name == QUALCOMM_NPU else None

    @property
    def engine(self) -> str:
        """The one that drives the GPU and allows no op on the CPU, if there is any."""
        return "" if self.gpu is None else self.devices[self.gpu].support.engine

    @property
    def max_rank(self) -> int:
        """The highest rank that every accelerator takes."""
        return min(device.support.max_rank for device in self.devices[: self.cpu + 1])

    def at_precision(self, precision: str) -> "Target":
        if precision == self.precision:
            return self
        if precision == FLOAT16_ACCUMULATE_32:
            return replace(self.configured(wide_totals=True), precision=precision)
        return replace(self.configured(precision=precision), precision=precision)

    def on_runtime(self, version: object) -> "Target":
        """With the rule books of a release of LiteRT, such as 2.3. None changes nothing."""
        if version is None:
            return self
        # Other profiles need not wait for the import of LiteRT's rules.
        from tflite_tac.hardware.litert.releases import in_release, named_release

        release = named_release(version)
        devices = (replace(d, support=in_release(d.support, release)) for d in self.devices)
        return replace(self, devices=tuple(devices), runtime_version=release)

    def configured(self, **settings: object) -> "Target":
        """With these fields set in each device's rule book."""
        devices = (replace(d, support=d.support.configured(**settings)) for d in self.devices)
        return replace(self, devices=tuple(devices))

    def moved_bytes(self, tensor: Tensor) -> int:
        return tensor.nbytes if self.profile.prices_stored_shapes or not tensor.is_resizable else 0


def resolve_target(profile: str | os.PathLike[str] | Profile, devices: Devices) -> Target:
    """Names may be in any letter case and joined by commas. CPU is appended when missing."""
    loaded = profile if isinstance(profile, Profile) else load_profile(profile)
    wanted: list[str | Hardware] = []
    for item in (
        [devices] if isinstance(devices, str) or not hasattr(devices, "__iter__") else devices
    ):
        wanted += device_names(item) if isinstance(item, str) else [item]
    if not wanted:
        raise UsageError(f"no device is listed; known devices: {_known(loaded)}")
    chosen: dict[str, Device] = {}
    for item in [*wanted, CPU]:
        if not isinstance(item, str):
            device = as_device(item, loaded)
            if chosen.setdefault(device.name, device) is not device:
                raise UsageError(f"two devices are named {device.name}")
        elif item not in chosen:
            chosen[item] = _named(item, loaded)
    if len(chosen) > _MAX_DEVICES:
        raise UsageError(f"{len(chosen)} devices are listed; the limit is {_MAX_DEVICES}")
    target = Target(loaded, tuple(chosen.values()))
    for late in target.devices[1 : target.cpu]:
        if late.support.name == QUALCOMM_NPU:
            raise UsageError(f"list {late.name} first: LiteRT compiles for it before any delegate")
    return target


def _named(name: str, profile: Profile) -> Device:
    found = profile.devices.get(name)
    # Users' packages are likelier to use this name than any other.
    is_shadowing = found and found.support.name == QUALCOMM_NPU and name in installed_hardware()
    if found and not is_shadowing:
        return found
    if load := installed_hardware().get(name):
        return load_installed(name, load, profile)
    raise UsageError(f"unknown device {name!r}; known devices: {_known(profile)}")


def _known(profile: Profile) -> str:
    return ", ".join(dict.fromkeys([*profile.devices, *installed_hardware()]))
