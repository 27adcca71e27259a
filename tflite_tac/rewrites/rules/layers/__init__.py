"""Rules for convolutions, matrix products and normalizations."""
