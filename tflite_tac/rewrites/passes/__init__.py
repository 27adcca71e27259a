"""Changes to a whole model. Each takes a model, and returns a PassResult."""
