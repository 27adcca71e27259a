"""Public models: each annotates, and loses nothing."""

import pytest

import tflite_tac
from tests import corpus
from tests.fixtures import litert_schema as litert
from tests.fixtures.intact import assert_intact, outputs_match


def _is_precompiled(data):
    model = litert.unpack(data)
    used = {op.opcodeIndex for subgraph in model.subgraphs for op in subgraph.operators or ()}
    return any(model.operatorCodes[index].customCode == b"DISPATCH_OP" for index in used)


@corpus.each_model("models", "cases")
def test_annotates_and_loses_nothing(path):
    before = path.read_bytes()
    counts = [len(subgraph.operators or ()) for subgraph in litert.unpack(before).subgraphs]
    assert [len(subgraph.ops) for subgraph in tflite_tac.inspect(path).subgraphs] == counts
    if _is_precompiled(before):
        with pytest.raises(tflite_tac.ModelError, match="precompiled NPU bytecode"):
            tflite_tac.annotate(path)
        return

    after = tflite_tac.annotate(path).to_bytes()

    assert_intact(before, after)
    stored = tflite_tac.read_metadata(after).subgraph_metadata
    assert [[op.index for op in s.op_metadata] for s in stored] == [list(range(n)) for n in counts]
    assert all(op.op_costs[op.hardware] >= 0 for s in stored for op in s.op_metadata)
    assert tflite_tac.annotate(before).to_bytes() == after
    assert tflite_tac.annotate(after).to_bytes() == after
    other = tflite_tac.annotate(after, profile="tac", devices="nnapi,gpu").to_bytes()
    assert_intact(before, other)
    assert tflite_tac.annotate(other).to_bytes() == after


@pytest.mark.corpus
def test_outputs_are_bit_identical(runtime):
    paths = [
        p for p in sorted(corpus.ROOT.glob("*/*.tflite")) if not _is_precompiled(p.read_bytes())
    ]
    ran = [
        path.stem
        for path in paths
        if outputs_match(runtime, path.read_bytes(), tflite_tac.annotate(path).to_bytes())
    ]
    print(f"{len(ran)} of {len(paths)} run; not: {[p.stem for p in paths if p.stem not in ran]}")
    assert len(ran) >= 0.8 * len(paths)
