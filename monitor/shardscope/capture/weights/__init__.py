"""The weights and their gradients, which are measured around each optimizer's update.

A watched weight is known by its *number*, and its *owner* is the optimizer that updates it. The
gradients that are logged are those of the step's global loss: ``scaling`` knows what they have been
multiplied by, and ``clipping`` what they were before they were clipped.
"""
