"""From a ``GatheredStep`` to the rows of the one-process model. Pure numpy, no communication."""
