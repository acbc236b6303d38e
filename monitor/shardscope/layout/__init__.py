"""Find the layout from the ranks' first step, or check the one that is claimed. It needs no torch.

The *layout* says which ranks are tensor-parallel, which are pipeline stages and which are replicas.
Where no framework shows it, ``watch`` assumes one, and each rank takes *evidence*: fingerprints of
its weights, gradients, inputs and outputs (``core/layout.py``).

Start reading at ``review.py``, the logging rank's decision. ``finder.py`` infers the axes with the
comparisons of ``holdings.py``, and ``names.py`` gives the layers their global names. A rank that is
not where it assumed then translates its steps with ``relocation.py``.
"""
