"""What the gatherer's thread does to a step that the training thread has sealed.

The step arrives as single measurements, one for each tensor of each pass, some of them still on a
device. Once all are on the host, the passes that the update came from are kept, their gradients are
unscaled, and they are merged into one value for each row. The extensions' deferred work then
completes that table, which leaves as a ``LocalStep``.
"""
