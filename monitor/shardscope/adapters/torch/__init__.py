"""PyTorch's own stacks, one adapter for each.

``adapter`` has DDP and the other plain wrappers, and ``optimizer`` has ``torch.optim``. ``fsdp``,
``dtensor`` and ``pipelining`` have the parallel APIs of those names. ``dtensor_placements``
translates a DTensor's placements into those of the rank grid.
"""
