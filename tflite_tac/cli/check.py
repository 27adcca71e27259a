"""The `check` command."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import tflite_tac
from tflite_tac.cli import console
from tflite_tac.cli.options import (
    ConfigOption,
    format_by_suffix,
    refuse_to_overwrite,
    with_placement_options,
)
from tflite_tac.files import write_file
from tflite_tac.gate.formats import FORMATS
from tflite_tac.planning.config import find_config, read_config
from tflite_tac.report.formats import checked_format

_FAILED = 1
_UNREADABLE = 2


def _option(metavar: str, help: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=help, show_default=False)


@with_placement_options
def check(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help=".tflite files, or folders.", show_default=False),
    ],
    max_cpu_ops: Annotated[int | None, _option("N", "The most ops that may fall back.")] = None,
    min_gpu_share: Annotated[
        str | None, _option("SHARE", "The least of the CPU-only cost to leave the CPU: 0.9 or 90%.")
    ] = None,
    max_latency_ms: Annotated[
        float | None, _option("MS", "The longest that a signature may take, by estimate.")
    ] = None,
    allow_fallback: Annotated[
        list[str] | None,
        _option("OP", "Let this type fall back, and without --max-cpu-ops no other. Repeatable."),
    ] = None,
    waive: Annotated[
        list[str] | None,
        _option("NAME", "hazard, load-failure, unknown-op, stale-plan or a hazard. Repeatable."),
    ] = None,
    baseline: Annotated[
        str | None, _option("PATH", "An earlier JSON report or model, or a folder of them.")
    ] = None,
    tolerance: Annotated[
        str | None, _option("SHARE", "How much worse than the baseline may pass. [default: 2%]")
    ] = None,
    jobs: Annotated[int | None, _option("N", "Models to check at once.", "-j", "--jobs")] = None,
    format: Annotated[
        str | None,
        _option("FORMAT", "text, json, markdown, junit, html or model-explorer.", "--format"),
    ] = None,
    output: Annotated[
        str | None, _option("FILE", "Write that form here, and print text.", "-o", "--output")
    ] = None,
    config: ConfigOption = None,
    **planning: Any,
) -> None:
    """Fail if a stock runtime would run a model wrongly, or beyond a budget.

    Exit status: 0 if all pass, 1 if any fails, 2 if any is unreadable.
    """
    config = config or find_config()
    usual = read_config(config).values.get("format", "text")
    format = checked_format(format or format_by_suffix(output, FORMATS) or usual, FORMATS)
    if output is not None:
        refuse_to_overwrite(output)
    with _progress_bar() as progress:
        result = tflite_tac.check(
            models,
            max_cpu_ops=max_cpu_ops,
            min_gpu_share=min_gpu_share,
            max_latency_ms=max_latency_ms,
            allow_fallback=allow_fallback or None,
            waive=waive or None,
            baseline=baseline,
            tolerance=tolerance,
            config=config,
            jobs=jobs,
            progress=progress,
            **planning,
        )
    if config:
        console.note(f"using settings from {config}")
    console.warn(result.warnings)
    errors = [model.error for model in result.models if model.status == "error"]
    for error in errors:
        console.error(error)
    if output is not None:
        write_file(output, [result.render(format).encode(), b"\n"])
    console.out(result.render(format if output is None else "text"))
    if not result.passed:
        raise typer.Exit(_UNREADABLE if errors else _FAILED)


@contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Only on a terminal, and gone when the work is."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield None
        return
    width, shown = 30, ""

    def show(done: int, total: int) -> None:
        nonlocal shown
        shown = f"checking [{'#' * (width * done // total):.<{width}}] {done}/{total}"
        print(f"\r{shown}", end="", file=sys.stderr, flush=True)

    try:
        yield show
    finally:
        print(f"\r{' ' * len(shown)}\r", end="", file=sys.stderr, flush=True)
