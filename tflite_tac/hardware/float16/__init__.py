"""What goes wrong when a GPU computes in float16."""
