"""Reduce an attention call to two numbers for each query: its largest logit and its entropy.

A fused kernel never stores its logits, so a call is first *described* as an ``Attention``
(``logits.py``; start there): queries and keys or ready-made scores, and the *edits*, such as masks
and caps, that come before the softmax (``edits.py``). On a GPU, a fused kernel reduces the
usual forms (``fused.py``). Otherwise ``reduction.py`` computes the logits one *block* at a time.

Descriptions come from the arguments of torch's own attention (``arguments.py``), whose calls
``operators.py`` intercepts, or from the operations of a known unfused function (``unfused.py``).
"""
