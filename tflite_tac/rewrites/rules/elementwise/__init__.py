"""Rules for elementwise ops, selects and broadcasting."""
