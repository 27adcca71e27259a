"""Rules for ops that move, cut, reduce or index data."""
