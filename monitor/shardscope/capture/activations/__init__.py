"""The tensors that flow through the model, and their gradients.

A *site* is a place where tensors pass: a module's input or output, or a name given to ``observe``.
Its *hook* emits an event, and its *probe* applies that: it measures each tensor under the pass that
is running, and hooks the tensor's gradient. A chunk's root has a probe that begins and ends passes.
"""
