"""Megatron-LM's own loop, with weights that do not depend on the layout, and its reference.

Import it only in ranks: it patches torch for good.
"""

import contextlib
import functools
import os
import threading

import torch
import torch.distributed as dist
import torch.nn.functional as F

import pretrain_tiny

pretrain_tiny.enable()

from megatron.core import parallel_state
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.hybrid import hybrid_block
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import (
    ModuleSpec,
    TransformerConfig,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules
from megatron.core.utils import unwrap_model
from megatron.training import inprocess_restart, training

import megatron_gpt
import shardscope
from shardscope.core.layout import UnsupportedLayout
from shardscope.integrations.megatron import watch_pretrain
from support import megatron_sharding
from support.frameworks import follow_attention, follow_routers
from support.reference import Reference

# The default epsilon turns rounding noise into updates, and a balancing loss depends on the split.
FLAGS = "--train-iters 2 --adam-eps 1e-4 --moe-router-load-balancing-type none"
FLAGS += " --make-vocab-size-divisible-by 8 --init-method-std 0.1"


def hybrid_spec():
    """Attention, MLP and MoE layers. Megatron's own spec needs TransformerEngine."""

    def layer(parts, *names):
        kept = {name: getattr(parts, name) for name in names}
        return ModuleSpec(TransformerLayer, submodules=TransformerLayerSubmodules(**kept))

    dense, moe = get_gpt_layer_local_spec().submodules, get_gpt_layer_local_spec(4).submodules
    layers = hybrid_block.HybridStackSubmodules(
        attention_layer=layer(dense, "input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=layer(dense, "pre_mlp_layernorm", "mlp", "mlp_bda"),
        moe_layer=layer(moe, "pre_mlp_layernorm", "mlp", "mlp_bda"),
    )
    layers.final_norm = hybrid_block.TENorm = WrappedTorchNorm  # From 0.21 on, and before.
    return ModuleSpec(hybrid_block.HybridStack, submodules=layers)


HYBRID_SPEC = hybrid_spec()

# In 0.21 these take TransformerEngine and a GPU for granted.
multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
multi_token_prediction.is_inference_column_parallel_linear = lambda module: False
RotaryEmbedding._get_cached_emb = lambda self, length, offset, *_: self._get_emb_and_scale(
    length, offset
)


def _accepting_latent_widths(init):
    def build(self, *args, k_channels=None, v_channels=None, **kwargs):
        init(self, *args, **kwargs)
        if v_channels is not None:
            self.hidden_size_per_partition = -1

    return build


def _accepting_packed_sequences(forward):
    """Megatron leaves these to TransformerEngine."""

    def attend(self, query, key, value, *args, packed_seq_params=None, **kwargs):
        if packed_seq_params is None:
            return forward(self, query, key, value, *args, **kwargs)
        lengths = packed_seq_params.cu_seqlens_q.diff().tolist()
        heads_first = [part.transpose(0, 1).split(lengths, dim=1) for part in (query, key, value)]
        attended = map(
            functools.partial(F.scaled_dot_product_attention, is_causal=True), *heads_first
        )
        return torch.cat(list(attended), dim=1).transpose(0, 1).flatten(1)

    return attend


def _allowing_overlap_in_fp32(check):
    """Megatron asks for 16 bits, which would hide small errors, though it runs without."""

    def check_as_bf16(config):
        is_bf16 = config.bf16
        config.bf16 |= config.overlap_moe_expert_parallel_comm
        check(config)
        config.bf16 = is_bf16

    return check_as_bf16


TransformerConfig.__post_init__ = _allowing_overlap_in_fp32(TransformerConfig.__post_init__)
DotProductAttention.__init__ = _accepting_latent_widths(DotProductAttention.__init__)
DotProductAttention.forward = _accepting_packed_sequences(DotProductAttention.forward)


def _packed_forward_step(batches, model):
    """Documents of different lengths in one row, and a loss over different numbers of tokens."""
    batch = {key: value.view(1, -1) for key, value in next(batches).items()}
    size, cut = batch["tokens"].numel(), 3 + int(batch["tokens"][0, 0]) % 20
    ends = torch.tensor([0, cut, cut + 7, size], dtype=torch.int32)
    packing = PackedSeqParams("thd", ends, ends, max_seqlen_q=size, max_seqlen_kv=size)
    positions = torch.cat([torch.arange(length) for length in ends.diff()])[None]
    output = model(
        batch["tokens"], positions, None, labels=batch["labels"], packed_seq_params=packing
    )
    return output, lambda losses: pretrain_tiny._loss(True, losses[:, cut:])


def _split_forward_step(batches, model):
    """Each context-parallel rank takes its part of every sequence."""
    group = parallel_state.get_context_parallel_group()
    positions = megatron_gpt._positions(group.rank(), group.size())
    batch = {key: value[:, positions] for key, value in next(batches).items()}
    output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return output, functools.partial(pretrain_tiny._loss, True)


def as_given(flags, logdir=None):
    """With Megatron's own weights. It is watched if there is a ``logdir``."""
    if logdir is not None:
        watch_pretrain(logdir=logdir)
    os.environ.update(
        RANK=str(dist.get_rank()),
        WORLD_SIZE=str(dist.get_world_size()),
        CUDA_DEVICE_MAX_CONNECTIONS="8" if "fsdp" in flags else "1",
    )
    pretrain_tiny.main([*FLAGS.split(), *flags.split()])


def initialise(chunks, optimizer):
    for chunk in chunks:
        for name, weight in chunk.named_parameters():
            size = megatron_sharding.size_before_sharding(weight)
            values = megatron_gpt.initial_shard(chunk, name, size, chunk.config.init_method_std)
            megatron_sharding.fill(weight, values)
    optimizer.reload_model_params()


def _train(flags, before_training, packed):
    if packed:
        pretrain_tiny.forward_step = _packed_forward_step
    if "--context-parallel-size" in flags or "sequence-shards" in flags:
        megatron_gpt.SEQUENCE = pretrain_tiny.LENGTH
        LocalSpecProvider.core_attention = lambda provider: megatron_gpt.GatheredAttention
        pretrain_tiny.forward_step = _split_forward_step
    setup = training.setup_model_and_optimizer

    def set_up_alike(*args, **kwargs):
        model, optimizer, scheduler = setup(*args, **kwargs)
        has_loaded_a_checkpoint = scheduler.num_steps > 0
        if not has_loaded_a_checkpoint and "--use-megatron-fsdp" not in flags:
            initialise(unwrap_model(model), optimizer)
        before_training(unwrap_model(model), optimizer)
        return model, optimizer, scheduler

    training.setup_model_and_optimizer = set_up_alike
    try:
        as_given(flags)
    finally:
        training.setup_model_and_optimizer = setup
        if training.get_tensorboard_writer():
            training.get_tensorboard_writer().close()


def watched(logdir, flags="", *, options=None, prepare=None, packed=False):
    """Returns the weights that it has trained. ``prepare`` gets the chunks and the optimizer."""
    watch_pretrain(strict=True, **options or {})
    return unwatched(f"--tensorboard-dir {logdir} {flags}", prepare=prepare, packed=packed)


def restarted(logdir, flags, fatal_step):
    """As ``--inprocess-restart`` does it: the same process calls ``pretrain`` again."""
    watcher, monitors = watch_pretrain(strict=True), []

    def fail_at_step(chunks, optimizer):
        def fail(*_):
            if len(monitors) == fatal_step:
                raise ConnectionError("a peer has failed")

        def begin_step():
            monitors.append(watcher.monitor)
            zero_grad()

        zero_grad, optimizer.zero_grad = optimizer.zero_grad, begin_step
        chunks[0].decoder.register_forward_hook(fail)

    with contextlib.suppress(ConnectionError):
        unwatched(f"--tensorboard-dir {logdir} {flags}", prepare=fail_at_step)
    threads = [thread.name for thread in threading.enumerate() if "shardscope" in thread.name]
    inprocess_restart.destroy_state()
    unwatched(f"--tensorboard-dir {logdir} {flags}")
    return threads, watcher.monitor is not monitors[0], watcher.monitor.explain("(root)")


def unwatched(flags, *, prepare=None, packed=False):
    weights = []

    def before_training(chunks, optimizer):
        weights.extend(weight for chunk in chunks for weight in chunk.parameters())
        if prepare is not None:
            prepare(chunks, optimizer)

    _train(flags, before_training, packed)
    return [megatron_sharding.local_copy(weight) for weight in weights]


class ReferenceWithHeads(Reference):
    """The extra heads of multi-token prediction come first, and the main head last."""

    def _input(self, name, args, kwargs):
        """A norm's input goes on as the residual, whose gradient a copy would not get."""
        if name.endswith("input_layernorm"):
            return self.observe(name, args[0], "input") if self.model.training else None
        return super()._input(name, args, kwargs)

    def observe(self, name, tensor, kind="activation"):
        heads = self.model.config.mtp_num_layers
        if name == "output_layer" and heads:
            calls = vars(self).setdefault("calls", {})
            head = calls[kind] = (calls.get(kind, -1) + 1) % (heads + 1)
            name = name if head == heads else f"{name}:mtp.{head}"
        super().observe(name, tensor, kind)


def attach_reference(chunks, optimizer, *, inputs=False, state=(), attention=False):
    expected, step = ReferenceWithHeads(chunks[0], inputs=inputs), optimizer.step
    follow_routers(follow_attention(expected) if attention else expected)
    masters = {n: getattr(p, "main_param", p) for n, p in chunks[0].named_parameters()}

    def measured_step():
        expected.weights(lambda parameter: parameter.main_grad)
        before = {name: master.double().clone() for name, master in masters.items()}
        result = step()
        for name, master in masters.items() if state else ():
            expected.add("update", name, master.double() - before[name])
            for part in optimizer.chained_optimizers:
                for key in state:
                    expected.add(key, name, part.optimizer.state.get(master, {}).get(key))
        expected.end_step()
        return result

    optimizer.step = measured_step
    return expected


def reference(flags, *, packed=False, **keywords):
    """On one process, without shardscope."""
    made = []
    _train(flags, lambda *given: made.append(attach_reference(*given, **keywords)), packed)
    return made[0].steps


class PlantedNaN:
    """Counts this rank's steps. From ``first_step`` on, the first rank's first MLP gives NaNs."""

    def __init__(self, first_step):
        self.first_step, self.steps_done = first_step, 0

    def __call__(self, chunks, optimizer):
        def spoil(module, args, output):
            if self.steps_done + 1 >= self.first_step:
                return output[0] * torch.nan, output[1]

        def counted_step():
            self.steps_done += 1
            return step()

        step, optimizer.step = optimizer.step, counted_step
        if dist.get_rank() == 0:
            chunks[0].decoder.layers[0].mlp.register_forward_hook(spoil)

    def run(self, train, *args, **kwargs):
        """Returns the steps done, and the status with which ``train`` has exited, if it has."""
        try:
            train(*args, prepare=self, **kwargs)
        except SystemExit as ending:
            return self.steps_done, ending.code
        return self.steps_done, None


def with_nan(first_step, logdir, flags, **options):
    flags += " --no-check-for-nan-in-loss-and-grad"
    return PlantedNaN(first_step).run(watched, logdir, flags, options=options)


def leniently_watched(logdir, flags, degrees=None):
    """Without ``strict``, as a user runs it. ``degrees`` are those of a ``group=``."""
    group = shardscope.ProcessGroup(**degrees) if degrees else None
    watch_pretrain(logdir=logdir, group=group, stop_on=["nonfinite"])
    return unwatched(flags)


def watched_without_the_optimizer(logdir, flags):
    with contextlib.ExitStack() as stack:

        def watch(chunks, optimizer):
            group = shardscope.ProcessGroup(dp_degree=dist.get_world_size())
            monitor = shardscope.watch(chunks, logdir=logdir, group=group, strict=True)
            stack.enter_context(monitor)

            def measured_step():
                monitor.step()
                return step()

            step, optimizer.step = optimizer.step, measured_step

        unwatched(flags, prepare=watch)


def watched_inside_another_module(logdir, flags):
    """Returns why that is refused. It then trains, watched, with the fix that it was told."""
    refusals = []
    with contextlib.ExitStack() as stack:

        def watch(chunks, optimizer):
            outer = torch.nn.ModuleDict({"gpt": optimizer.model_chunks[0]})
            try:
                shardscope.watch(outer, optimizer, logdir=logdir)
            except UnsupportedLayout as error:
                refusals.append(str(error))
            outer.pg_collection = chunks[0].pg_collection
            stack.enter_context(shardscope.watch(outer, optimizer, logdir=logdir, strict=True))

        unwatched(f"{flags} --tensorboard-dir {logdir}", prepare=watch)
    return refusals
