"""Importing this sets DeepSpeed up for a CPU. Only the pool of ranks imports it."""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
ops = importlib.import_module("deepspeed.ops")
# Otherwise DeepSpeed spends minutes compiling collectives of its own.
ops.__compatible_ops__["deepspeed_shm_comm"] = False

# DeepSpeed refuses fp16 unless the processor has instructions for it. torch needs none.
accelerator = importlib.import_module("deepspeed.accelerator").get_accelerator()
accelerator.is_fp16_supported = lambda: True
