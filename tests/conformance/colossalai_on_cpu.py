"""Importing this sets ColossalAI's layers up for a CPU. Only the pool of ranks imports it."""

import importlib
import sys
from unittest import mock

import torch

# ColossalAI imports these optimizers along with its layers, which do not use them.
sys.modules.setdefault("galore_torch", mock.Mock())
importlib.import_module("colossalai.shardformer.layer")

# Its CPU accelerator passes torch an argument that only the CUDA functions take.
accelerator = importlib.import_module("colossalai.accelerator").get_accelerator()
accelerator.get_rng_state = torch.get_rng_state
accelerator.set_rng_state = torch.set_rng_state
accelerator.manual_seed = torch.manual_seed
