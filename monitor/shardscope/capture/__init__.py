"""From the training thread to a ``LocalStep``: what to measure, when, and what of it counts."""
