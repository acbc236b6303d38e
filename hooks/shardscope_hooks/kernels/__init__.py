"""Kernels, each of which fills a slot from one contiguous tensor. ``base`` has the interface.

A *fused* kernel reads a tensor once, through its address: ``cpu`` with numba, ``cuda`` with Triton.
``portable`` has the slower kernels made of torch operations, which work anywhere. ``choice`` picks
for each device the fastest kernel that passes ``self_check``.
"""
