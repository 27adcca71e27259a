"""ML Drift, the GPU accelerator behind LiteRT's CompiledModel."""
