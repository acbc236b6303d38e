"""The plain values that all stages share. They need only numpy, and import no sibling package.

A *row* is one kind (``kinds.py``) of one tensor (``rows.py``). A *table* has the fields of many
rows (``table.py``), which ``reduction.py`` merges and ``statistics.py`` turns into numbers. The
*rank grid* says which rank is where (``grid.py``), and a *placement* what each holds of a tensor
(``placement.py``). Start reading at ``steps.py``, which follows a step from a rank to the run.
"""
