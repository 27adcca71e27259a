"""Apply a command to each model of a bundle, and gather the results."""
