"""For each op, a function that adds it to a graph in any of its forms."""
