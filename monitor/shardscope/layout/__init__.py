"""Find the layout from the ranks' evidence, or check the one that is claimed. It needs no torch."""
