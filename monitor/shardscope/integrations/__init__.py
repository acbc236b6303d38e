"""Entry points for trainers that own the training loop, where the user cannot call ``watch``.

Each module imports its trainer, starts a monitor when training begins, and takes the log folder,
the step number and the loss from the trainer. All take the options of ``watch``, and ``stop_on``.
``base.py`` has what they share.
"""
