"""The rule books of LiteRT's CPU and of its two GPU delegates."""
