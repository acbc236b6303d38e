"""From each rank's ``LocalStep`` to one ``GatheredStep``, on the monitor's own connections."""
