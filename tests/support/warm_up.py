"""Do once for a process what each test would otherwise repeat."""

import atexit
import gc
import importlib

import torch

from shardscope_hooks.kernels import choice
from shardscope_hooks.kernels.base import Features
from shardscope_hooks.kernels.cpu import NumbaKernel


def warm_up(*imports):
    for name in ("torch._dynamo", "shardscope.monitor", *imports):
        importlib.import_module(name)
    _check_the_cpu_kernel_once()
    for checksums in (False, True):
        for has_extras in (False, True):
            features = Features(moments=has_extras, histograms=has_extras, checksums=checksums)
            choice.Kernels(features, print).prepare([torch.device("cpu")])
    gc.freeze()  # Each full collection would walk all that torch has imported.
    atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.


def _check_the_cpu_kernel_once():
    """``watch`` checks its kernel, which takes longer than most tests' training.

    A subclass, or a kernel that a test has patched, is still checked each time.
    """
    check, methods, passed = choice.check, dict(vars(NumbaKernel)), set()

    def check_once(kernel):
        is_intact = type(kernel) is NumbaKernel and vars(NumbaKernel) == methods
        if not (is_intact and kernel.features in passed):
            check(kernel)
        if is_intact:
            passed.add(kernel.features)

    choice.check = check_once
