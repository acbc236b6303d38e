"""For trainers that own the training loop. Each imports its own trainer."""
