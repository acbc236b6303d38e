"""A real GPU, with what the tests use of the simulated one."""

import contextlib

import torch


class RealGpu:
    where = torch.device("cuda", 0)

    @contextlib.contextmanager
    def in_steps(self):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
