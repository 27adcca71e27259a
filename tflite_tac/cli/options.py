"""Flags that several commands share, declared once."""

import functools
import inspect
import os
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from tflite_tac.cli import console
from tflite_tac.errors import UsageError
from tflite_tac.planning.config import REWRITE_KEYS, find_config, read_config

_FORMAT_OF_SUFFIX = {".json": "json", ".md": "markdown", ".html": "html", ".xml": "junit"}

FORMAT_HELP = "text, json, markdown, html, or model-explorer[:forecast|reason|cost]."

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file.", show_default=False)
]
FormatOption = Annotated[str, typer.Option("--format", metavar="FORMAT", help=FORMAT_HELP)]
OpsOption = Annotated[bool, typer.Option("--ops", help="List every op.")]
ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Settings, in place of pyproject.toml's [tool.tflite-tac]."
    ),
]


def _text(metavar: str, help: str, *flags: str) -> tuple[Any, Any]:
    return str | None, typer.Option(*flags, metavar=metavar, help=help)


def _texts(metavar: str, help: str) -> tuple[Any, Any]:
    return list[str] | None, typer.Option(metavar=metavar, help=f"{help} Repeatable.")


def _switch(flag: str, help: str) -> tuple[Any, Any]:
    return bool | None, typer.Option(flag, help=help)


_PLANNING = {
    "devices": _text(
        "LIST", "In order of preference. [default: GPU,CPU]", "--devices", "--device-specs"
    ),
    "profile": _text("NAME|FILE", "litert, tflite-classic, tac or a TOML file. [default: litert]"),
    "strategy": _text("NAME", "optimal, or greedy as the runtime is. [default: optimal]"),
    "rewrite": _switch("--rewrite", "Let the graph change, so that fewer ops fall back."),
    "allow_lossy": _switch("--allow-lossy", "Admit rewrites that change results beyond rounding."),
    "rule": _texts("NAME", "Apply this rule wherever it fits, gain or not."),
    "skip_rule": _texts("NAME", "Never apply this rule."),
    "static_shapes": _switch("--static-shapes", "Let a rewrite fix resizable dimensions."),
    "pin": _texts("REGEX=DEVICE", "Pin the ops whose name matches."),
    "pin_except": _texts("REGEX=DEVICE", "Pin the ops whose name does not match."),
    "pin_type": _texts("OP=DEVICE", "Pin the ops of one type."),
    "skip_subgraph": _texts("REGEX", "Keep the matching subgraphs on the CPU."),
    "include_subgraph": _texts("REGEX", "Exempt the matching subgraphs from --skip-subgraph."),
}


def with_planning_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command of one `model` the planning flags and `--config`.

    They arrive in its `**planning`, from a flag or else from the settings, or as None.
    """

    @functools.wraps(command)
    def configured(config: Path | None, **arguments: Any) -> None:
        # Only annotate writes the model that rewrites make. The others take a file as it is.
        _apply_config(config, arguments, takes_as_it_is=command.__name__ != "annotate")
        command(**arguments)

    return _with_flags(configured, _flags(_PLANNING) | {"config": ConfigOption})


def with_placement_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the planning flags that leave the graph alone."""
    return _with_flags(command, _flags(name for name in _PLANNING if name not in REWRITE_KEYS))


def _flags(names: Iterable[str]) -> dict[str, Any]:
    return {name: Annotated[_PLANNING[name]] for name in names}


def _with_flags(command: Callable[..., None], flags: dict[str, Any]) -> Callable[..., None]:
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name in flags:
            if arguments[name] in ([], False):
                arguments[name] = None
        command(**arguments)

    wrapper.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in own + shared}
    return wrapper


def _apply_config(path: Path | None, arguments: dict[str, Any], takes_as_it_is: bool) -> None:
    config, model = read_config(path or find_config()), arguments["model"]
    values = {
        name: value
        for name, value in config.values_for(model).items()
        if name in _PLANNING and arguments[name] is None
        if not (takes_as_it_is and name in REWRITE_KEYS)
    }
    # It takes a flag to set a stored plan aside; standing settings do not.
    has_flags = any(arguments[name] is not None for name in _PLANNING)
    if values and (has_flags or not takes_as_it_is or not _holds_plan(model)):
        arguments |= values
        console.note(f"using {', '.join(values).replace('_', '-')} from {config.path}")


def _holds_plan(model: Path) -> bool:
    from tflite_tac.placement.stored_plan import read_stored
    from tflite_tac.serde.reader import read_model

    # A pipe can only be read once.
    return os.path.isfile(model) and read_stored(read_model(model).model).state == "current"


def format_by_suffix(output: str | None, known: Container[str]) -> str | None:
    """What a file's name asks for when no flag says."""
    form = _FORMAT_OF_SUFFIX.get(os.path.splitext(output or "")[1].lower(), "")
    return form if form in known else None


def refuse_to_overwrite(output: str) -> None:
    """A report must never take the place of a model."""
    with suppress(OSError):
        if os.path.isfile(output):
            with open(output, "rb") as file:
                if file.read(8)[4:] == b"TFL3":
                    raise UsageError(f"{output}: the report would overwrite a model")
