"""Real trainers with small models. Each function takes a ``Recording`` and trains one run."""
