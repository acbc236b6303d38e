"""What is particular to each framework. Adapters describe; they measure and decide nothing.

No adapter imports a framework that the user has not imported.
"""
