"""What shardscope runs inside training: hooks, kernels and the buffers that they write to.

Nothing here communicates or touches a file, and nothing here is public API. This module,
``columns``, ``fields`` and ``clock`` import without torch.
"""
