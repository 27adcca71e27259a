"""Every public model that LiteRT runs can be split, and its pieces give its outputs."""

from collections import Counter

import pytest

import tflite_tac
from tests import corpus
from tests.splitting.chaining import chain_error, devices, split_into
from tflite_tac.runtime import RuntimeFailure
from tflite_tac.serde.reader import read_model


def across_both_devices(folder, path):
    """If the GPU takes everything, the ops of one rare type are pinned to the CPU."""
    result, pieces = split_into(folder, path)
    types = Counter(op.label for op in read_model(path).model.subgraphs[0].ops)
    del types["DEQUANTIZE"]
    if set(devices(result)) == {"GPU"} and len(types) > 1:
        rare = min(types, key=lambda name: (types[name] < 2, types[name]))
        result, pieces = split_into(folder, path, pin_type={rare: "CPU"})
        assert set(devices(result)) == {"GPU", "CPU"}
    return result, pieces


def loads(runtime, path, xnnpack):
    try:
        runtime.load_cpu(path, xnnpack=xnnpack).close()
    except RuntimeFailure:
        return False
    return True


@corpus.each_model("models", "cases")
def test_chained_pieces_match_on_the_cpu(runtime, tmp_path, path):
    kernels = [xnnpack for xnnpack in (False, True) if loads(runtime, path, xnnpack)]
    try:
        result, folder = across_both_devices(tmp_path, path)
    except tflite_tac.ModelError as error:
        assert not kernels
        assert "precompiled for an NPU" in str(error)
        return
    for signature in result.manifest.signatures:
        sizes = [(folder / piece.file).stat().st_size for piece in signature.pieces]
        # Weights that two pieces read, such as a tied embedding, are in both.
        assert sum(sizes) <= 1.25 * path.stat().st_size + 1024 * len(sizes)
    for xnnpack in kernels:
        assert chain_error(runtime, path, folder, xnnpack=xnnpack) <= (1e-5 if xnnpack else 0)


@pytest.mark.accelerator
@corpus.each_model("models", "cases")
def test_gpu_pieces_compile_for_the_gpu_alone(runtime, tmp_path, path):
    if any(loads(runtime, path, xnnpack) for xnnpack in (False, True)):
        result, folder = across_both_devices(tmp_path, path)
        for piece in result.manifest.pieces:
            if piece.device == "GPU":
                with runtime.load_gpu(folder / piece.file, cpu_fallback=False) as loaded:
                    assert loaded.accelerator.cpu_ops == 0


@pytest.mark.corpus
@pytest.mark.accelerator
def test_conformer_runs_135_of_138_ops_on_the_gpu(runtime, tmp_path):
    path = corpus.model("conformer_f32")
    result, folder = split_into(tmp_path, path)
    assert [(p.device, p.ops) for p in result.manifest.pieces] == [
        ("GPU", 35),
        ("CPU", 3),
        ("GPU", 100),
    ]
    assert chain_error(runtime, path, folder, gpu=True, calls=1) < 1e-3
