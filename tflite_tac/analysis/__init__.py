"""Pure questions about a graph: shapes, constant values, value ranges, liveness and work."""
