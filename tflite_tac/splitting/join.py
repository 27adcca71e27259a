"""Put a signature's pieces together again, so that a folder needs no copy of the whole model."""

from collections.abc import Sequence
from dataclasses import replace

from tflite_tac.graph import Model, Op, Signature, Subgraph
from tflite_tac.splitting.manifest import SignatureEntry
from tflite_tac.splitting.pieces import SIGNATURE
from tflite_tac.splitting.rewire import rewired


def joined(signature: SignatureEntry, pieces: Sequence[Model]) -> Model:
    """The same ops as the model that was split, in the pieces' order, under the app's names."""
    known = {entry.name: entry.tensor() for entry in signature.tensors}
    for piece in reversed(pieces):
        # The manifest does not hold a constant's values, nor all of a quantization.
        known |= dict(piece.signatures[0].inputs + piece.signatures[0].outputs)
    ops: list[Op] = []
    callees: list[Subgraph] = []
    for piece in pieces:
        ports = {tensor: known[name] for name, tensor in piece.signatures[0].inputs}
        numbers = {index: index + len(callees) for index in range(len(piece.subgraphs))}
        main, *called = (rewired(subgraph, ports, numbers) for subgraph in piece.subgraphs)
        ops += main.ops
        callees += [replace(subgraph, control_edges=None) for subgraph in called]
    inputs, outputs = (
        tuple((binding.name, known[binding.tensor]) for binding in bindings)
        for bindings in (signature.inputs, signature.outputs)
    )
    ends = (tuple(dict.fromkeys(tensor for _, tensor in named)) for named in (inputs, outputs))
    main = Subgraph("main", next(ends), next(ends), tuple(ops))
    return Model((main, *callees), (Signature(SIGNATURE, 0, inputs, outputs),))
