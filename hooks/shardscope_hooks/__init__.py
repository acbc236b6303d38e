"""What shardscope runs inside training: hooks, kernels and the buffers that they write to.

A hook hands a tensor to the ``recorder``, which launches a *kernel* on it. The kernel writes the
tensor's sums, counts and extremes (``columns``) to a *slot* of a preallocated buffer (``buffers``).
Each slot gets a *label*: its row, its pass and its time (``clock``). Buffers are copied to the host
without a sync, where their slots become *fields* (``fields``). Start with ``recorder``.

Nothing here communicates or touches a file, and nothing here is public API. This module,
``columns``, ``fields`` and ``clock`` import without torch.
"""
