"""Work out shapes and constant values as LiteRT's kernels would, without running them."""
