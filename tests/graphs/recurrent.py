"""Models with loops, fused recurrent ops and variables."""

from dataclasses import replace

import numpy as np

from tests.graphs import RandomGraph
from tflite_tac.graph import Activation
from tflite_tac.graph.builder import GraphBuilder, signature_of


def counted_loop(g, steps, carried, step, shapes=None):
    """A WHILE. `step` takes the body, its counter and the carried tensors, and returns those."""
    shapes = shapes or [tensor.shape for tensor in carried]
    condition, body = GraphBuilder("condition"), RandomGraph(g.rng)
    counter = condition.input([], "INT32")
    for shape in shapes:
        condition.input(shape)
    goes_on = condition.op("LESS", [counter, condition.ints(steps)], dtype="BOOL")
    counter = body.input([], "INT32")
    results = step(body, counter, *(body.input(shape) for shape in shapes))
    following = body.op("ADD", [counter, body.ints(1)])
    g.callees += [*body.callees, condition.subgraph(goes_on), body.subgraph(following, *results)]
    outputs = [g.tensor([], "INT32"), *map(g.tensor, shapes)]
    last = len(g.callees)
    g.add(
        "WHILE",
        [g.ints(0), *carried],
        outputs,
        cond_subgraph_index=last - 1,
        body_subgraph_index=last,
    )
    return outputs[1:]


def set_item(body, items, counter, item, how):
    """As Keras's converter writes it, or the newer one."""
    at = body.op("RESHAPE", [counter, body.ints([1])], [1])

    def vector(first, rest):
        return body.op("CONCATENATION", [first, body.ints([rest] * 2)], [3], axis=0)

    row = body.op("EXPAND_DIMS", [item, body.ints(0)], [1, *item.shape_signature])
    if how == "update":
        return body.op("DYNAMIC_UPDATE_SLICE", [items, row, vector(at, 0)])
    head = body.op("SLICE", [items, body.ints([0] * 3), vector(at, -1)])
    after = vector(body.op("ADD", [at, body.ints(1)]), 0)
    tail = body.op("SLICE", [items, after, body.ints([-1] * 3)])
    return body.op("CONCATENATION", [head, row, tail], axis=0)


def keras_rnn(seed, how="slices", steps=None):
    """Inside the loop and after it, no size is declared."""
    g = RandomGraph(seed)
    steps, batch, width = steps or g.number(2, 6), g.number(1, 2), g.number(2, 8)

    def step(body, counter, items, hidden, sequence):
        given = body.op("GATHER", [sequence, counter], [-1, width])
        mixed = body.op("FULLY_CONNECTED", [hidden, body.filter([width, width]), None])
        hidden = body.op("TANH", [body.op("ADD", [mixed, given])])
        return set_item(body, items, counter, hidden, how), hidden, sequence

    sequence = g.data([steps, batch, width])
    carried = [g.constant(np.zeros(sequence.shape)), g.weights([batch, width]), sequence]
    items, _, _ = counted_loop(g, steps, carried, step, [[-1] * 3, [-1, width], [-1, -1, width]])
    return g.model(g.op("TANH", [items]))


def variable(g, batch, width):
    return g.tensor([batch, width], is_variable=True)


def _lstm_weights(g, depth, width, size, form):
    def gates(*shape):
        return [None if "coupled" in form and not at else g.filter(shape) for at in range(4)]

    peepholes = gates(width) if "peephole" in form else [None] * 4
    projection = [g.filter([size, width]), g.filter([size])] if "projection" in form else [None] * 2
    del peepholes[2]
    return [
        *gates(width, depth),
        *gates(width, size),
        *peepholes,
        *gates(width),
        *projection,
    ], gates


def fused(seed, op_type, *form, steps=None):
    """`form` may hold coupled, peephole, projection, norm, merged, extra and crossed."""
    g = RandomGraph(seed)
    batch, depth, width = g.number(1, 3), g.number(2, 6), g.number(3, 8)
    size = g.number(2, 5) if "projection" in form else width
    options = {
        "fused_activation_function": g.pick(Activation.TANH, Activation.TANH, Activation.RELU6)
    }
    front = [batch]
    if "SEQUENCE" in op_type:
        options["time_major"] = g.chance(0.5)
        front.insert(not options["time_major"], steps or g.number(2, 4))
    ways = 1 + op_type.startswith("BI")
    inputs = [g.data([*front, depth])]
    if op_type.endswith("LSTM"):
        options |= {"cell_clip": g.pick(0.0, 0.2), "proj_clip": g.pick(0.0, 0.1)}
        for _ in range(ways):
            weights, gates = _lstm_weights(g, depth, width, size, form)
            inputs += weights
        inputs += [variable(g, batch, n) for _ in range(ways) for n in (size, width)]
        inputs += [] if ways > 1 else gates(width) if "norm" in form else [None] * 4
    else:
        for _ in range(ways):
            inputs += [g.filter(shape) for shape in ([width, depth], [width, width], [width])]
            inputs.append(variable(g, batch, width))
    if ways > 1:
        count = 8 if op_type.endswith("LSTM") else 2
        inputs.append(g.data([*front, depth]) if {"extra", "crossed"} & {*form} else None)
        inputs += [g.filter([width, depth]) if "extra" in form else None for _ in range(count)]
        options["merge_outputs"] = "merged" in form
    sizes = [2 * size] if "merged" in form else [size] * ways
    return g.model(*g.writing(op_type, inputs, [g.tensor([*front, n]) for n in sizes], **options))


def svdf(seed):
    g = RandomGraph(seed)
    batch, depth, units, rank, memory = (g.number(least, 4) for least in (1, 2, 2, 1, 2))
    weights = [g.filter([units * rank, depth]), g.filter([units * rank, memory]), g.filter([units])]
    inputs = [g.data([batch, depth]), *weights, variable(g, batch, units * rank * memory)]
    return g.model(g.op("SVDF", inputs, [batch, units], rank=rank, fused_activation_function=1))


def handle(g, name):
    (found,) = g.writing("VAR_HANDLE", [], [g.tensor([], "RESOURCE")], shared_name=name)
    return found


def streaming(seed, dtype="FLOAT32", *, resets=False, is_written=True):
    """A window over the last inputs. With `resets`, a second signature overwrites it."""
    g, setup, reset = RandomGraph(seed), RandomGraph(), RandomGraph()
    length, width = g.number(2, 5), g.number(2, 8)
    source = g.data([1, 1, 1, width], dtype)
    first = g.weights([1, length, 1, width], dtype, like=source)
    setup.add("ASSIGN_VARIABLE", [handle(setup, "window"), first], [])
    g.add("CALL_ONCE", [], [], init_subgraph_index=1)
    window = handle(g, "window")
    held = g.op("READ_VARIABLE", [window], first.shape, like=source)
    joined = g.op("CONCATENATION", [held, source], [1, length + 1, 1, width], axis=1)
    if is_written:
        kept = g.op("SLICE", [joined, g.ints([0, 1, 0, 0]), g.ints(first.shape)], first.shape)
        g.add("ASSIGN_VARIABLE", [window, kept], [])
    model = g.model(joined, callees=[setup.subgraph()])
    if not resets:
        return model
    given = reset.input(first.shape, name="values")
    reset.add("ASSIGN_VARIABLE", [handle(reset, "window"), given], [])
    other = reset.subgraph(reset.op("NEG", [given]))
    signatures = (*model.signatures, signature_of(other, "reset", 2))
    return replace(model, subgraphs=(*model.subgraphs, other), signatures=signatures)
