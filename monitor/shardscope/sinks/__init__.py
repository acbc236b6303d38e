"""Sinks: where each step's report goes, such as the run's folder, a webhook or W&B.

``base.py`` has the interface. ``chain.py`` passes a report through the sinks in order, each on a
thread of its own, so that a slow sink holds up no earlier one. ``thinning.py`` and ``charts.py``
choose the steps and the rows that a sink keeps.
"""
