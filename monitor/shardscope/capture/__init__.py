"""One rank's side of a step: which tensors to measure, when, and what to say about them."""
