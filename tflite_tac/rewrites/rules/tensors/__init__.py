"""Rules for types, quantization and constants, whatever the op."""
