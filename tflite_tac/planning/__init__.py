"""`annotate` and `inspect`: their options, and the pipeline from a file to a plan."""
