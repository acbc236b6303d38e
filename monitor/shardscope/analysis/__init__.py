"""Questions about stored runs, shared by the command line and the TensorBoard tab.

``compare.py`` aligns two runs as a ``Pair``, and finds the first tensor that differs by more than
rounding can explain (``tolerances.py``, ``routing.py``). ``verdict.py`` sums up one run, from its
alerts and its *vitals*: the loss, the learning rate and the gradient norm. ``layers.py`` finds the
layers that stand out, and ``sweep.py`` gives a run one line. ``ranges.py``, ``totals.py`` and
``members.py`` read long ranges, the model's norms, and heads or experts. ``tokens.py`` shows the
kept inputs around an alert. A *position* is a place among a run's stored steps or rows.
"""
