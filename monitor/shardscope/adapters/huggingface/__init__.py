"""The models of Hugging Face's transformers: how their attention and their routers are read.

Their parallelism is DTensor's, and the ``Trainer`` callback is in ``shardscope.integrations``.
"""
