"""What is known of a tensor before the model runs: its shape, values and bounds."""
