"""Kernels fill a slot from one contiguous tensor. ``choice`` picks one for each device."""
