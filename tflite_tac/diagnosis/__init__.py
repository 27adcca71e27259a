"""`diagnose`: narrow what the GPU accelerator gets wrong down to the ops at fault."""
