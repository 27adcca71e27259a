"""Find the models in TFLITE_TAC_CORPUS, a folder with models/, cases/ and faults/."""

import os
from pathlib import Path

import pytest

ROOT = Path(os.environ["TFLITE_TAC_CORPUS"]) if os.environ.get("TFLITE_TAC_CORPUS") else None


def model(name):
    """The path of one corpus file, for a test that is marked `corpus`."""
    (path,) = ROOT.glob(f"*/{name}.tflite")
    return path


def each_model(*folders):
    """Run a test once for each file of these folders, passed as `path`."""
    paths = [p for f in folders for p in sorted((ROOT / f).glob("*.tflite"))] if ROOT else [None]
    cases = [pytest.param(p, id=p.stem if p else "none", marks=pytest.mark.corpus) for p in paths]
    return pytest.mark.parametrize("path", cases)
