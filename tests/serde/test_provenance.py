"""The provenance entry, and the fingerprint in it."""

import json
from dataclasses import replace

import tflite_tac
from tflite_tac.graph import Metadata
from tflite_tac.graph.builder import GraphBuilder
from tflite_tac.serde.fingerprint import fingerprint
from tflite_tac.serde.new_model import model_bytes
from tflite_tac.serde.provenance import NAME, history
from tflite_tac.serde.reader import read_model


def test_a_model_with_both_resize_ops_keeps_the_digest_of_format_1():
    g = GraphBuilder()
    x = g.input([1, 2, 2, 1])
    for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"):
        x = g.op(op, [x, g.ints([4, 4])], [1, 4, 4, 1], half_pixel_centers=True)
    assert g.ops[0].options != g.ops[1].options
    digest = "d1a89fe9db80695074d5509fa4b62a63171f1e9f2a86c4a759006a1b0dd55eac"
    assert fingerprint(g.model(x)) == f"sha256:{digest}"


def test_fixed_shapes_are_remembered_when_a_model_is_annotated_again():
    g = GraphBuilder()
    x = g.input([-1, 8])
    zeros = g.op(
        "FILL", [g.op("SHAPE", [x], [2], dtype="INT32", out_type=2), g.constant(2)], [-1, 8], like=x
    )
    original = model_bytes(g.model(g.op("ADD", [x, zeros])))
    data = tflite_tac.annotate(original, rewrite=True, static_shapes=True).to_bytes()
    assert not read_model(data).model.subgraphs[0].inputs[0].is_resizable
    twice = tflite_tac.annotate(data).to_bytes()
    assert tflite_tac.annotate(twice).to_bytes() == twice
    assert tflite_tac.verify(original, twice).passed


def test_padding_after_the_entry_hides_nothing():
    g = GraphBuilder()
    entry = Metadata(NAME, json.dumps({"format": 1, "lossy": True}).encode() + bytes(7))
    assert history(replace(g.model(), metadata=(entry,))).lossy
