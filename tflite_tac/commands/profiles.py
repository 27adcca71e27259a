"""List the built-in profiles, or look into one."""

import os
from typing import Any

from tflite_tac.hardware.profile import built_in_names, load_profile


def profiles(name: str | os.PathLike[str] | None = None) -> dict[str, dict[str, Any]]:
    """Each built-in profile's settings by name; or only those of `name`, which may be a file.

    The settings are the TOML content, with all that the profile extends merged in.
    """
    loaded = map(load_profile, built_in_names() if name is None else [name])
    return {profile.name: dict(profile.settings) for profile in loaded}
