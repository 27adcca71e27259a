"""The Interpreter's GPU delegate, by op family. `book` joins them."""
