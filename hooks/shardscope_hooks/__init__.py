"""What shardscope runs inside training: hooks, kernels and the table that they write to.

Nothing here communicates or touches a file, and nothing here is public API. This module and
:mod:`shardscope_hooks.columns` import without torch.
"""
