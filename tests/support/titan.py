"""What runs torchtitan 0.3 and 0.4 alike. It imports neither, so it may come before patches."""

import dataclasses
from unittest import mock

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor

# A large epsilon keeps Adam from blowing up the rounding errors of gradients near zero.
ADAMW = {"lr": 3e-3, "betas": (0.9, 0.95), "eps": 1e-4, "weight_decay": 0.1}


def no_memory_monitor(stats_class):
    """Stands in for the monitor of a GPU's memory."""
    monitor = mock.Mock(device_name="cpu")
    monitor.get_peak_stats.return_value = stats_class(0, 0, 0, 0, 0, 0)
    return monitor


def resized(config, layers, width, vocabulary):
    """A decoder's config with other layers, and an embedding, norm and head that fit them."""
    replace = dataclasses.replace
    return replace(
        config,
        dim=width,
        vocab_size=vocabulary,
        layers=layers,
        tok_embeddings=replace(
            config.tok_embeddings, num_embeddings=vocabulary, embedding_dim=width
        ),
        norm=replace(config.norm, normalized_shape=width),
        lm_head=replace(config.lm_head, in_features=width, out_features=vocabulary),
    )


def seeded_model(config):
    """The same weights at every call. No two shards of a weight are equal, norms included."""
    model = config.build()
    with torch.no_grad():
        model.init_weights(buffer_device=None)
        torch.manual_seed(0)
        for weight in model.parameters():
            if weight.dim() == 1:
                weight.normal_(mean=1, std=0.1)
            else:
                weight.normal_(std=config.dim**-0.5)
    return model


def load_shards(named_weights, unsharded_model):
    """Give each DTensor its part of the unsharded model's weight of that name."""
    whole = dict(unsharded_model.named_parameters())
    with torch.no_grad():
        for name, weight in named_weights:
            weight.copy_(distribute_tensor(whole[name], weight.device_mesh, weight.placements))


def reduce_by_plain_sums(model_parts):
    """gloo has no pre-multiplied sum, which FSDP would use otherwise."""
    for part in model_parts:
        for module in part.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)


def nudge_router(moe, counts):
    """Bias a router toward its less used experts, as torchtitan does at each step."""
    nudge = moe.load_balance_coeff * torch.sign(counts.mean() - counts)
    moe.expert_bias_E += nudge - nudge.mean()
    counts.zero_()
