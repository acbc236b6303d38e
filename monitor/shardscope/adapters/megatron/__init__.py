"""Megatron-Core. Start with ``adapter``, which reads its groups, names and placements.

``optimizer`` finds each rank's slice of the gradients and the state. Each of the other files
handles one feature: attention, routed experts and their routers, multi-token prediction (MTP),
weight shards, CUDA graphs, and the schedule that overlaps expert communication.
"""
