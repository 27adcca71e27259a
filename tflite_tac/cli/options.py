"""Flags that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

ModelArgument = Annotated[
    Path, typer.Argument(metavar="MODEL", help="A .tflite file.", show_default=False)
]
FormatOption = Annotated[
    str,
    typer.Option(
        "--format", metavar="FORMAT", help="text, json, markdown, html or model-explorer."
    ),
]
OpsOption = Annotated[bool, typer.Option("--ops", help="List every op.")]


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
    """Give a command the planning flags. They arrive in its `**planning`, None if not given."""
    signature = inspect.signature(command)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    shared = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind, option]
        )
        for name, (kind, option) in _PLANNING.items()
    ]

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name in _PLANNING:
            if arguments[name] in ([], False):
                arguments[name] = None
        command(**arguments)

    wrapper.__signature__ = signature.replace(parameters=own + shared)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {p.name: p.annotation for p in own + shared}
    return wrapper
