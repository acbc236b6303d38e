"""What is measured beyond activations, weights and their gradients.

An extension derives from ``Extension`` in ``capture/context.py``, and is listed in
``capture/session.py``. It attaches hooks that emit events to ``context.mode``, or acts at the named
moments of a step, and leaves arithmetic on the host to the gatherer's thread as a ``Deferred``.

Read ``optimizer_state`` for one that adds a kind.
"""
