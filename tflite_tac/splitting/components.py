"""Strongly connected components, without recursion."""

from collections.abc import Sequence


def components(predecessors: Sequence[Sequence[int]]) -> list[list[int]]:
    """The sets of nodes that lie on a common cycle, each ascending, in order of their first."""
    successors: list[list[int]] = [[] for _ in predecessors]
    for node, before in enumerate(predecessors):
        for source in before:
            successors[source].append(node)
    # Kosaraju: walk backwards from each node, the one that finished last first.
    placed = [False] * len(predecessors)
    found = []
    for root in reversed(_finishing_order(successors)):
        if not placed[root]:
            placed[root] = True
            members = [root]
            for node in members:
                for source in predecessors[node]:
                    if not placed[source]:
                        placed[source] = True
                        members.append(source)
            found.append(sorted(members))
    return sorted(found)


def _finishing_order(successors: Sequence[Sequence[int]]) -> list[int]:
    seen = [False] * len(successors)
    order = []
    for root in range(len(successors)):
        stack = [] if seen[root] else [(root, iter(successors[root]))]
        seen[root] = True
        while stack:
            following = next((node for node in stack[-1][1] if not seen[node]), None)
            if following is None:
                order.append(stack.pop()[0])
            else:
                seen[following] = True
                stack.append((following, iter(successors[following])))
    return order
