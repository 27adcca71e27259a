"""Compare the overlays' ids with the nodes of Model Explorer's own flatbuffer adapter.

    pip install ai-edge-model-explorer-adapter    # about 500 MB, so the tests do without
    python scripts/compare_overlay_ids.py MODEL...

Exits with 1 if any graph id, node id or op type differs.
"""

import json
import sys
from collections import Counter

import ai_edge_model_explorer_adapter as adapter

import tflite_tac

ADDED_NODES = {"GraphInputs", "GraphOutputs", "pseudo_const"}


def their_nodes(path):
    """By graph id, then node id: the op's label."""
    text = adapter.ConvertFlatbufferDirectlyToJson(adapter.VisualizeConfig(), path)
    graphs, seen = {}, Counter()
    for graph in (graph for each in json.loads(text) for graph in each["subgraphs"]):
        # The adapter repeats a repeated name, and the viewer then numbers it.
        name = graph["id"]
        seen[name] += 1
        nodes = {n["id"]: n["label"] for n in graph["nodes"] if n["label"] not in ADDED_NODES}
        graphs[name if seen[name] == 1 else f"{name} ({seen[name]})"] = nodes
    return graphs


def differences(report, theirs):
    overlay = json.loads(report.render("model-explorer"))
    if list(overlay) != list(theirs):
        yield f"graphs {list(overlay)} against {list(theirs)}"
        return
    for subgraph, (name, ours) in zip(report.subgraphs, overlay.items(), strict=True):
        if ours["results"].keys() != theirs[name].keys():
            yield f"{name}: ids {sorted(ours['results'].keys() ^ theirs[name].keys())}"
            continue
        for op in subgraph.ops:
            label = theirs[name][str(op.index)]
            if label.lower() not in (op.op.lower(), op.custom_code.lower()):
                yield f"{name}: op {op.index} is {op.label} against {label}"


def main(paths):
    counts = Counter()
    for path in paths:
        try:
            theirs = their_nodes(path)
        except RuntimeError as error:
            print(f"{path}: the adapter can't read it: {str(error)[:100]}")
            counts["unread"] += 1
            continue
        report = tflite_tac.inspect(path)
        found = list(differences(report, theirs))
        for difference in found[:3]:
            print(f"{path}: {difference}")
        counts["differ" if found else "agree"] += 1
        counts["ops compared"] += report.op_count
    print(", ".join(f"{count} {what}" for what, count in counts.items()))
    return 1 if counts["differ"] or not counts["agree"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
