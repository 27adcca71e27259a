"""The metadata entry that says how a plan was made, and what rewrites have ever done."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from tflite_tac.errors import ModelError
from tflite_tac.graph import Model
from tflite_tac.graph.interface import InterfaceChange
from tflite_tac.settings import typed

NAME = "TAC_PROVENANCE"
FORMAT = 1


@dataclass(frozen=True)
class Provenance:
    """It holds enough to show the plan where the user's profile and hardware are not at hand."""

    format: int = FORMAT
    profile: str = ""
    cost_unit: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    """Those of the last run."""
    slack: float | None = None
    fingerprint: str = ""
    lossy: bool = False
    """Whether any run has applied a lossy rule."""
    profile_settings: dict[str, Any] | None = None
    hardware: dict[str, Any] | None = None
    inherited_static_shapes: bool = False
    """Whether an earlier run had `static_shapes`, though the last one did not."""
    interface_changes: list[InterfaceChange] = field(default_factory=list)
    """Those of all runs, in order."""

    @property
    def may_have_fixed_shapes(self) -> bool:
        return bool(self.options.get("static_shapes")) or self.inherited_static_shapes

    @property
    def npu_devices(self) -> str | None:
        """As `--devices` spells them, if the last run planned for a built-in profile's NPU."""
        names = self.options.get("devices")
        is_built_in = self.profile_settings is None and not self.hardware
        is_listed = names in (["NPU", "CPU"], ["NPU", "GPU", "CPU"])
        return ",".join(map(str, names or ())) if is_built_in and is_listed else None

    def following(self, earlier: "Provenance") -> "Provenance":
        """With all that earlier runs did to the graph, because a rewrite is never undone."""
        inherits = earlier.may_have_fixed_shapes and not self.may_have_fixed_shapes
        return replace(
            self,
            lossy=self.lossy or earlier.lossy,
            inherited_static_shapes=inherits,
            interface_changes=[*earlier.interface_changes, *self.interface_changes],
        )

    def encode(self) -> bytes:
        fields = {key: value for key, value in vars(self).items() if value or key in _ALWAYS}
        return json.dumps(fields, separators=(",", ":"), default=vars).encode()


_ALWAYS = ("profile", "cost_unit", "slack")


def read_provenance(model: Model) -> Provenance | None:
    """None if there is no entry. Raises ModelError for one that can't be read."""
    if (text := model.find_metadata(NAME)) is None:
        return None
    try:
        # Some tools pad each buffer that they repack.
        return typed(json.loads(text.rstrip(b"\0")), Provenance)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{NAME}: {error}") from error


def history(model: Model) -> Provenance:
    """The provenance, or an empty one where there is none that can be read."""
    try:
        return read_provenance(model) or Provenance()
    except ModelError:
        return Provenance()
