"""The devices and rule books that describe the LiteRT on this machine."""

from tflite_tac.errors import UsageError
from tflite_tac.hardware.device import CPU
from tflite_tac.hardware.engines import hosting_of
from tflite_tac.hardware.litert.releases import RELEASES, release_of
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import DEFAULT_DEVICES, Target, resolve_target
from tflite_tac.runtime.child import installed_version


def installed_target(model: object = None, devices: str | None = None) -> Target:
    """A release that has no rule book gets the nearest one, and an unnamed build the newest.

    If `model` lies in a bundle, it is set up as that bundle's engine does it.
    """
    try:
        release = release_of(installed_version() or RELEASES[0])
    except UsageError:
        release = RELEASES[-1]
    if hosting := hosting_of(model):
        target = resolve_target(hosting.profile, DEFAULT_DEVICES if hosting.on_gpu else CPU)
        return target.at_precision(hosting.precision)
    return resolve_target(DEFAULT_PROFILE, devices or DEFAULT_DEVICES).on_runtime(release)
