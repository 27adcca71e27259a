"""The table of planning options. It gives the flags, the TOML keys and the library's keywords."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, TypedDict, TypeVar

from tflite_tac.analysis.placeholders import has_placeholder
from tflite_tac.errors import UsageError, suggestion
from tflite_tac.files import given_files
from tflite_tac.graph import Model
from tflite_tac.graph.interface import named_ends
from tflite_tac.hardware.device import APP_PRECISIONS, CPU, FLOAT16, checked_precision
from tflite_tac.hardware.engines import hosting_of
from tflite_tac.hardware.profile import load_built_in
from tflite_tac.hardware.registry import DEFAULT_PROFILE
from tflite_tac.hardware.target import DEFAULT_DEVICES, Devices, Target, resolve_target
from tflite_tac.placement.pins import Filters
from tflite_tac.placement.plan import STRATEGIES
from tflite_tac.rewrites.options import ADAPTATIONS, RewriteOptions

T = TypeVar("T")
Texts = str | Sequence[str]
PinList = str | Sequence[str] | Mapping[str, str]
"""Each "SUBJECT=DEVICE", or a mapping from subject to device."""
Samples = str | os.PathLike[str] | Mapping[str, Any]
"""A .npz file, or arrays by the name of their input."""
InputRanges = str | Sequence[str] | Mapping[str, str | Sequence[float]]
"""Each "NAME=LOW,HIGH", or a mapping from an input's name to the two ends."""


@dataclass(frozen=True)
class Option:
    """How an option is typed on the command line and in a settings file."""

    help: str
    metavar: str = ""
    form: Any = str
    """The type of the flag: bool for a switch, list[str] for one that can be repeated."""
    rewrites: bool = False
    """Whether it only steers changes to the graph."""
    is_path: bool = False
    """In a settings file, it then counts from that file's folder."""
    aliases: tuple[str, ...] = ()
    read: Callable[[Any], Any] | None = None
    """Checks and converts a value from any source. It raises TypeError or ValueError."""
    wanted: str = ""
    """What `read` takes, in words."""


def table_of(keywords: type) -> dict[str, Option]:
    """The Option that each field of a class is annotated with."""
    return {name: hint.__metadata__[0] for name, hint in keywords.__annotations__.items()}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


_repeated = partial(Option, form=list[str])
_rewrite_switch = partial(Option, form=bool, rewrites=True)


class PlanningOptions(TypedDict, total=False):
    """An option that is None counts as not given."""

    devices: Annotated[
        Devices | None,
        Option("In order of preference. [default: GPU,CPU]", "LIST", aliases=("--device-specs",)),
    ]
    profile: Annotated[
        str | os.PathLike[str] | None,
        Option(
            f"One that `profiles` lists, or a TOML file. [default: {DEFAULT_PROFILE}]",
            "NAME|FILE",
            is_path=True,
        ),
    ]
    precision: Annotated[
        str | None,
        Option("On the GPU: float16, float16-accumulate-32 or float32. [default: float16]", "NAME"),
    ]
    inputs: Annotated[
        Samples | None,
        Option("A .npz file of samples, in place of generated inputs.", "FILE", is_path=True),
    ]
    input_range: Annotated[
        InputRanges | None,
        _repeated("What an input holds, if you have no samples.", "NAME=LOW,HIGH"),
    ]
    runtime_version: Annotated[
        str | float | None,
        Option("The oldest LiteRT that the app may run on.", "2.2|2.3|2.4", read=str),
    ]
    strategy: Annotated[
        str | None, Option("optimal, or greedy as the runtime is. [default: optimal]", "NAME")
    ]
    rewrite: Annotated[
        bool | None, _rewrite_switch("Let the graph change, so that fewer ops fall back.")
    ]
    allow_lossy: Annotated[
        bool | None, _rewrite_switch("Admit rewrites that change results beyond rounding.")
    ]
    rule: Annotated[
        Texts | None,
        _repeated("Apply this rule wherever it fits, gain or not.", "NAME", rewrites=True),
    ]
    skip_rule: Annotated[Texts | None, _repeated("Never apply this rule.", "NAME", rewrites=True)]
    static_shapes: Annotated[
        bool | None, _rewrite_switch("Let a rewrite fix resizable dimensions.")
    ]
    input_shape: Annotated[
        Texts | Mapping[str, str | Sequence[int]] | None,
        _repeated("Fix an input at this size.", "NAME=1,224,224,3", rewrites=True),
    ]
    adapt_io: Annotated[
        Texts | None,
        _repeated(
            "Let a rewrite change inputs and outputs: int64, rank, state or all.",
            "KIND",
            rewrites=True,
        ),
    ]
    enforce_plan: Annotated[
        bool | None, _rewrite_switch("Write the model so that a stock runtime follows the plan.")
    ]
    no_run: Annotated[
        bool | None, _rewrite_switch("Use the file alone, and make only changes that are safe so.")
    ]
    pin: Annotated[PinList | None, _repeated("Pin the ops whose name matches.", "REGEX=DEVICE")]
    pin_except: Annotated[
        PinList | None, _repeated("Pin the ops whose name does not match.", "REGEX=DEVICE")
    ]
    pin_type: Annotated[PinList | None, _repeated("Pin the ops of one type.", "OP=DEVICE")]
    skip_subgraph: Annotated[
        Texts | None, _repeated("Keep the matching subgraphs on the CPU.", "REGEX")
    ]
    include_subgraph: Annotated[
        Texts | None, _repeated("Exempt the matching subgraphs from --skip-subgraph.", "REGEX")
    ]


PLANNING = table_of(PlanningOptions)
PLACEMENT = {name: option for name, option in PLANNING.items() if not option.rewrites}
"""Those that leave the graph alone."""


@dataclass(frozen=True)
class Planning:
    """The options, checked and with defaults filled in."""

    target: Target
    strategy: str = STRATEGIES[0]
    filters: Filters = field(default_factory=Filters)
    rewriting: RewriteOptions = field(default_factory=RewriteOptions)
    warnings: tuple[str, ...] = ()
    enforce_plan: bool = False
    inputs: Samples | None = None
    input_range: tuple[str, ...] = ()
    no_run: bool = False

    @property
    def changes_graph(self) -> bool:
        return self.rewriting.changes_graph

    @property
    def tells_inputs(self) -> bool:
        return not self.no_run and (self.inputs is not None or bool(self.input_range))

    @property
    def is_plain(self) -> bool:
        """Whether the model is neither changed nor run."""
        return not (self.changes_graph or self.enforce_plan or self.tells_inputs)

    def for_model(self, model: Model) -> "Planning":
        """A model that is compiled for the NPU can't be resized, so a rewrite may fix its sizes,
        unless one is a converter's placeholder."""
        rewriting, ends = self.rewriting, named_ends(model)
        if self.target.npu is None or not rewriting.rewrite:
            return self
        needs_size = any(end == "input" and has_placeholder(tensor) for _, end, _, tensor in ends)
        if needs_size or "static-shapes" in rewriting.skip_rule:
            return self
        return replace(self, rewriting=replace(rewriting, static_shapes=True))


def given(options: PlanningOptions) -> dict[str, Any]:
    """Those that were really given. An unknown name is an error, as for any function."""
    for name in options:
        if name not in PLANNING:
            raise TypeError(f"unexpected keyword argument {name!r}{suggestion(name, PLANNING)}")
    return {
        name: value for name, value in options.items() if value is not None and value is not False
    }


def is_left_alone(model: object, options: Mapping[str, Any]) -> bool:
    """Whether it lies in a bundle whose engine keeps it on the CPU, and no devices are given."""
    hosting = hosting_of(model)
    return hosting is not None and not hosting.on_gpu and not options.get("devices")


def planning_from(options: PlanningOptions, model: object = None) -> Planning:
    """If `model` lies in a bundle, what is not given is as the bundle's engine has it."""
    values = given(options)
    if hosting := hosting_of(model):
        values = {"profile": hosting.profile, "precision": hosting.precision} | values
    if is_left_alone(model, values):
        values = {"profile": values["profile"], "devices": CPU}
    if isinstance(values.get("inputs"), str | os.PathLike):
        # They may be read in another process, or not be needed at all.
        given_files().add(values["inputs"])
    strategy = str(values.get("strategy", STRATEGIES[0])).strip().lower()
    if strategy not in STRATEGIES:
        raise UsageError(f"unknown strategy {strategy!r}; choose from {', '.join(STRATEGIES)}")
    target = resolve_target(
        values.get("profile", DEFAULT_PROFILE), values.get("devices", DEFAULT_DEVICES)
    ).at_precision(checked_precision(values.get("precision", FLOAT16), APP_PRECISIONS))
    target = target.on_runtime(values.get("runtime_version"))
    if (ranges := _texts(values, "input_range")) and not values.get("no_run"):
        from tflite_tac.verification.inputs import parsed_ranges

        target = target.configured(input_ranges=parsed_ranges(ranges))
    values["adapt_io"] = _adaptations(_texts(values, "adapt_io"))
    filters, rewriting = _filled(Filters, values), _filled(RewriteOptions, values)
    warnings, enforces = tuple(_warnings(values, target)), bool(values.get("enforce_plan"))
    if hosting and target.gpu is not None and target.engine != hosting.engine:
        warnings += (
            f"{hosting.engine} runs this bundle, and profile {target.profile.name} does not "
            f"describe that; use or extend profile {hosting.profile}",
        )
    return Planning(
        target,
        strategy,
        filters,
        rewriting,
        warnings,
        enforce_plan=enforces,
        inputs=values.get("inputs"),
        input_range=ranges,
        no_run=bool(values.get("no_run")),
    )


def _adaptations(texts: Sequence[str]) -> list[str]:
    words = " ".join(texts).lower().replace(",", " ").split()
    for word in words:
        if word not in (known := (*ADAPTATIONS, "all")):
            hint = suggestion(word, known) or f"; choose from {', '.join(known)}"
            raise UsageError(f"--adapt-io: unknown kind {word!r}{hint}")
    return [kind for kind in ADAPTATIONS if kind in words or "all" in words]


def _filled(kind: type[T], values: dict[str, Any]) -> T:
    """A dataclass whose fields are named like options."""
    names = [name for name in kind.__annotations__ if name in values]
    return kind(
        **{n: bool(values[n]) if PLANNING[n].form is bool else _texts(values, n) for n in names}
    )


def _texts(values: dict[str, Any], name: str) -> tuple[str, ...]:
    value = values.get(name, ())
    if isinstance(value, Mapping):
        return tuple(
            f"{key}={','.join(map(str, each)) if isinstance(each, list | tuple) else each}"
            for key, each in value.items()
        )
    items = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} takes a string or a list of strings, not {value!r}")
    return items


def _warnings(values: dict[str, Any], target: Target) -> Iterable[str]:
    if not values.get("rewrite") and not values.get("rule"):
        for name, option in PLANNING.items():
            stands_alone = name in ("enforce_plan", "input_shape", "no_run")
            if option.rewrites and values.get(name) and not stands_alone:
                yield f"{flag_of(name)} does nothing without --rewrite or --rule"
    if values.get("no_run") and ("inputs" in values or values.get("input_range")):
        yield "--inputs and --input-range do nothing with --no-run"
    if target.precision != FLOAT16 and target.npu is not None:
        yield "--precision applies to the GPU; the NPU computes floats in 16 bits in any case"
    if target.runtime_version and not any(device.support.name for device in target.devices):
        yield f"--runtime-version selects no rules in profile {target.profile.name}"
    if "devices" not in values and not target.profile.is_built_in:
        # Whoever adds a device to a profile means to use it.
        stock = load_built_in(target.profile.settings["extends"]).devices
        for name in sorted(target.profile.devices.keys() - {*target.names, *stock}):
            yield f"the profile's {name} is not used; list it, as in --devices {name},GPU,CPU"
