"""Output of flatc for schema/runtime_metadata.fbs. `make generate` writes it anew."""
