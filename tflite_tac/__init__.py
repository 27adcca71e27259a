"""Plan, forecast and improve where the ops of a TensorFlow Lite / LiteRT model run."""
