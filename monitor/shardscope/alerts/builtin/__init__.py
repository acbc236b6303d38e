"""The built-in rules, and what only they need. ``alerts/rules.py`` lists them in their order.

A rule's module has its name, but for the four small ones in ``loop_faults``. The others help one
rule each: ``jumps`` and ``leads`` help ``spike``, ``dead_outputs`` helps ``trend``, ``no_gradient``
helps ``not_learning``, and ``balance`` helps ``gradient_mismatch``. Several rules use ``sizes``.
"""
