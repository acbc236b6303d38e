"""From the ranks' rows to the rows of the one-process model. Pure numpy, with no communication."""
