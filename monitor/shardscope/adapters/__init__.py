"""What is particular to each framework. Adapters describe; they measure and decide nothing.

An *adapter* knows one framework: which modules are its wrappers, how it arranges the ranks, how it
shards a tensor, and what its training loop does that no hook would show. It answers in
*descriptions*, plain values whose defaults mean "nothing to say". An *optimizer adapter* tells
when an optimizer steps, and where it keeps gradients, master weights and state.

Start with ``base.Adapter``, and then ``frameworks``, which lists the adapters and combines their
descriptions. No adapter imports a framework that the user has not imported.
"""
