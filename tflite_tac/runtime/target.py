"""The devices and rule books that describe the LiteRT on this machine."""

from tflite_tac.errors import UsageError
from tflite_tac.hardware.litert.releases import RELEASES, release_of
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import DEFAULT_DEVICES, Target, resolve_target
from tflite_tac.runtime.child import installed_version


def installed_target() -> Target:
    """A release that has no rule book gets the nearest one, and an unnamed build the newest."""
    try:
        release = release_of(installed_version() or RELEASES[0])
    except UsageError:
        release = RELEASES[-1]
    return resolve_target(DEFAULT_PROFILE, DEFAULT_DEVICES).on_runtime(release)
