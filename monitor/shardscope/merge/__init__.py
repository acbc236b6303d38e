"""Merge the ranks' rows into those of the one-process model, in numpy, on the logging rank.

A ``GatheredStep`` is already merged over the data axes. Two merges are left: the *shards* that the
tensor-parallel ranks hold become one *part* for each stage and call, and the parts become one
*logged row*. Both must count copies once, so each row needs a *placement* (sharded, replicated or
partial). That follows from *evidence*, which is what the ranks really hold, and from any *claim*
by the user or a framework. A row whose placement is unknown or partial is left out, with a reason.

Start reading at ``merger.py``, and then ``decisions.py``. A row's ``number`` is its place in the
run's index.
"""
