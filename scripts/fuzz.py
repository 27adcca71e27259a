"""Fuzz the reader and all of `annotate --rewrite` with atheris, from the project's own fixtures.

    pip install atheris
    python -m scripts.fuzz FOLDER -max_total_time=1200

FOLDER keeps the growing corpus and any finding; further arguments go to libFuzzer. To see a
finding again, pass its bytes to `tests.fuzzing.mutations.exercise`.
"""

import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tflite_tac"]):
    from tests.fuzzing.mutations import exercise, mutate_bytes, mutate_graph, seed_files

    SEEDS = seed_files(4)
    # The package imports most of itself on first use, and that must happen in this block.
    for each in SEEDS:
        exercise(each)

LIMITS = ["-rss_limit_mb=2048", "-malloc_limit_mb=1024", "-timeout=20", "-max_len=32768"]


def mutate(data: bytes, max_size: int, seed: int) -> bytes:
    rng = random.Random(seed)
    kind = rng.choice([mutate_graph, mutate_graph, mutate_bytes, None])
    return (kind(data, rng) if kind else atheris.Mutate(data, max_size))[:max_size]


def main(folder: Path, arguments: list[str]) -> None:
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for index, data in enumerate(SEEDS):
        (corpus / f"seed-{index}").write_bytes(data)
    flags = [*LIMITS, f"-artifact_prefix={folder}/", *arguments, str(corpus)]
    atheris.Setup([sys.argv[0], *flags], exercise, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
