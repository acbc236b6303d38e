"""The open step: when it begins and ends, its number, and which of its passes count.

A *step* is one or more *intervals*, each of which is some forward and backward *passes* and then
one optimizer's *update*. Every measurement is labelled with an *origin*, the number of its pass or
of its batch of weights, so that the passes that were not trained on can be dropped afterwards.

``tracker`` opens and ends steps, and ``loop`` follows the passes. Both announce the ``moments``.
This package imports no extension and no mode, and knows of no alert rule.
"""
