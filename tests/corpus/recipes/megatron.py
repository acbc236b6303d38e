"""Megatron-LM's ``pretrain``, with the settings of its GPT-3 example."""

import functools

import torch

import pretrain_tiny
from corpus.recording import VOCABULARY
from shardscope.integrations.megatron import watch_pretrain

LENGTH = 64
SIZES = f"""
    --vocab-size {VOCABULARY - 1} --num-layers 3 --hidden-size 64 --seq-length {LENGTH}
    --max-position-embeddings {LENGTH} --micro-batch-size 4 --train-iters 1200 --log-interval 100
    --eval-interval 2000
"""
GPT3 = """
    --weight-decay 0.1 --adam-beta1 0.9 --adam-beta2 0.95 --init-method-std 0.006 --lr 2e-3
    --lr-decay-style cosine --min-lr 2e-4 --lr-warmup-fraction 0.01 --hidden-dropout 0.1
    --attention-dropout 0.1
"""


def pretrain(run, source, flags):
    pretrain_tiny.enable()
    from megatron.core.utils import unwrap_model
    from megatron.training import training

    def forward_step(unused_batches, model):
        tokens = run.text(source, 4, LENGTH + 1)
        positions = torch.arange(LENGTH).repeat(4, 1)
        labels = tokens[:, 1:].contiguous()
        losses = model(tokens[:, :-1].contiguous(), positions, None, labels=labels)
        return losses, functools.partial(pretrain_tiny._loss, False)

    def set_up(*args, **kwargs):
        model, optimizer, scheduler = set_up_model(*args, **kwargs)
        run.plant_nan(unwrap_model(model)[0])
        return model, optimizer, scheduler

    def log_step(*args, **kwargs):
        result = log(*args, **kwargs)
        run.end_step()
        return result

    set_up_model, training.setup_model_and_optimizer = training.setup_model_and_optimizer, set_up
    log, training.training_log = training.training_log, log_step
    pretrain_tiny.forward_step = forward_step
    watch_pretrain(**run.options)
    pretrain_tiny.main([*SIZES.split(), *flags.split(), "--no-check-for-nan-in-loss-and-grad"])


def gpt(run):
    pretrain(run, "python", GPT3)


LLAMA = """
    --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --group-query-attention --num-query-groups 2
    --weight-decay 0.1 --adam-beta2 0.95 --adam-eps 1e-5 --lr 3e-3 --lr-decay-style cosine
    --lr-warmup-iters 100 --recompute-granularity full --recompute-method uniform
    --recompute-num-layers 1
"""


def llama(run):
    """Positions are learned, since Megatron's rotary ones need a GPU."""
    pretrain(run, "bible", LLAMA)
