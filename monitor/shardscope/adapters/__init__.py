"""What is particular to each framework. No adapter imports one that the user has not imported."""
