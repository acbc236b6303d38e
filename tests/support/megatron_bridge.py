"""Megatron-Bridge's own ``pretrain()`` on a CPU, with weights that do not depend on the layout.

Import it only in ranks: it patches torch for good.
"""

import atexit
import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.util
import io
import logging
import operator
import os
import sys
import threading
from unittest import mock

import torch
import torch.distributed as dist

import pretrain_tiny
from support import megatron_lm, megatron_sharding


def _import_without_init(name):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    return sys.modules[name]


# These would import every model that Bridge knows, and their GPU libraries.
_import_without_init("megatron.bridge")
models = _import_without_init("megatron.bridge.models")
_import_without_init("megatron.bridge.models.conversion")
# The loop imports these, for features that are off here.
UNUSED = """
    datasets transformer_engine transformer_engine.pytorch modelopt modelopt.torch
    modelopt.torch.opt modelopt.torch.opt.plugins modelopt.torch.distill
    modelopt.torch.distill.plugins modelopt.torch.distill.plugins.megatron
"""
for name in UNUSED.split():
    sys.modules[name] = mock.Mock(__spec__=importlib.machinery.ModuleSpec(name, None))
distillation = sys.modules["modelopt.torch.distill.plugins.megatron"]
distillation.get_tensor_shapes_adjust_fn_for_distillation.return_value = None

from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.models.t5_provider import T5ModelProvider

models.GPTModelProvider, models.T5ModelProvider = GPTModelProvider, T5ModelProvider

from megatron.bridge.training import config as configs
from megatron.bridge.training import initialize, setup, train
from megatron.bridge.training.callbacks import Callback
from megatron.bridge.training.pretrain import pretrain
from megatron.core.utils import unwrap_model
from nvidia_resiliency_ext.checkpointing.async_ckpt.core import AsyncCallsQueue, TemporalAsyncCaller
from nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async import get_write_results_queue

from shardscope.integrations.megatron import watch_pretrain
from shardscope.integrations.megatron_bridge import ShardscopeCallback

setup.initialize_megatron = functools.partial(initialize.initialize_megatron, allow_no_cuda=True)
setup.set_jit_fusion_options = lambda *args: None
initialize.compile_helpers = lambda: None  # Only Megatron's own datasets need them.
_new_subgroups = dist.new_subgroups_by_enumeration  # Bridge's own groups always ask for NCCL.
dist.new_subgroups_by_enumeration = lambda ranks, **_: _new_subgroups(ranks)


@dataclasses.dataclass(kw_only=True)
class Counting(configs.DatasetProvider):
    seq_length: int = pretrain_tiny.LENGTH

    def build_datasets(self, context):
        return pretrain_tiny.datasets(())


def _forward_step(batches, model):
    batch = next(batches)
    output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return output, functools.partial(pretrain_tiny._loss, False)


def _config(settings):
    model = GPTModelProvider(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        seq_length=pretrain_tiny.LENGTH,
        vocab_size=pretrain_tiny.VOCABULARY,
        init_method_std=0.1,
        hidden_dropout=0,
        attention_dropout=0,
        transformer_layer_spec=local_layer_spec,
        transformer_impl="local",
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        cross_entropy_loss_fusion=False,
        persist_layer_norm=False,
    )
    config = configs.ConfigContainer(
        model=model,
        train=configs.TrainingConfig(train_iters=2, global_batch_size=8, micro_batch_size=2),
        validation=configs.ValidationConfig(eval_interval=1000, eval_iters=0),
        # The default epsilon turns rounding noise into updates.
        optimizer=configs.OptimizerConfig(lr=1e-3, min_lr=0, adam_eps=1e-4),
        scheduler=configs.SchedulerConfig(start_weight_decay=0.01, end_weight_decay=0.01),
        dataset=Counting(dataloader_type="single", num_workers=0, persistent_workers=False),
        logger=configs.LoggerConfig(log_interval=1),
        tokenizer=configs.TokenizerConfig(
            tokenizer_type="NullTokenizer", vocab_size=pretrain_tiny.VOCABULARY - 1
        ),
        checkpoint=configs.CheckpointConfig(),
        dist=configs.DistributedInitConfig(distributed_backend="gloo"),
    )
    for path, value in settings.items():
        section, name = path.split(".")
        assert hasattr(getattr(config, section), name), path
        setattr(getattr(config, section), name, value)
    return config


class _Preparing(Callback):
    def __init__(self, prepare):
        self._prepare = prepare
        self.weights = []

    def on_train_start(self, context):
        chunks = unwrap_model(context.model)
        if context.state.train_state.step == 0 and not context.state.cfg.ddp.use_megatron_fsdp:
            megatron_lm.initialise(chunks, context.optimizer)
        self.weights = [weight for chunk in chunks for weight in chunk.parameters()]
        if self._prepare is not None:
            self._prepare(chunks, context.optimizer)


def unwatched(settings, *callbacks, prepare=None):
    """Returns the weights that it has trained. ``settings`` has keys such as ``train.seed``."""
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    preparing = _Preparing(prepare)
    pretrain(_config(settings), _forward_step, [preparing, *callbacks])
    return [megatron_sharding.local_copy(weight) for weight in preparing.weights]


def watched(logdir, settings, *, prepare=None, **options):
    settings = {"logger.tensorboard_dir": str(logdir), **settings}
    callback = ShardscopeCallback(**{"strict": True, **options})
    return unwatched(settings, callback, prepare=prepare)


def reference(settings, **keywords):
    """On one process, without shardscope."""
    made = []

    def attach(chunks, optimizer):
        made.append(megatron_lm.attach_reference(chunks, optimizer, **keywords))

    unwatched(settings, prepare=attach)
    return made[0].steps


def with_nan(first_step, logdir, settings, **options):
    settings = {"ddp.check_for_nan_in_grad": False, **settings}
    return megatron_lm.PlantedNaN(first_step).run(watched, logdir, settings, **options)


def with_slow_saves(function, *args, **kwargs):
    """Call a function of either loop. An asynchronous save ends only once it is waited for."""
    finalize = AsyncCallsQueue.maybe_finalize_async_calls

    def finalize_if_waited_for(queue, blocking=False, **keywords):
        return finalize(queue, blocking, **keywords) if blocking else []

    AsyncCallsQueue.maybe_finalize_async_calls = finalize_if_waited_for
    # The persistent writer needs a GPU. This one is forked for each save.
    AsyncCallsQueue._get_async_caller = lambda queue: TemporalAsyncCaller()
    AsyncCallsQueue.warmup_persistent_caller = lambda *args, **kwargs: None
    get_write_results_queue("fork")
    return operator.attrgetter(function)(sys.modules[__name__])(*args, **kwargs)


def restarted(logdir, settings, fatal_step):
    """As an in-process restart does it: the same callback sees a second ``on_train_start``."""
    callback = ShardscopeCallback(strict=True, logdir=logdir, stop_on=["nonfinite"])
    original = train.checkpoint_and_decide_exit
    steps = []

    def fail_at_step(chunks, optimizer):
        def fail(*_):
            if len(steps) + 1 == fatal_step:
                raise ConnectionError("a peer has failed")

        chunks[0].decoder.register_forward_hook(fail)
        optimizer.chained_optimizers[0].optimizer.register_step_post_hook(
            lambda *_: steps.append(1)
        )

    with contextlib.suppress(ConnectionError):
        unwatched(settings, callback, prepare=fail_at_step)
    unwatched(settings, callback)
    threads = [thread.name for thread in threading.enumerate() if "shardscope" in thread.name]
    return len(steps), threads, train.checkpoint_and_decide_exit is original


def with_the_wrong_integration():
    """Runs the handlers for the exit, which a forked rank never gets to by itself."""
    atexit._clear()
    watch_pretrain()
    unwatched({})
    atexit._run_exitfuncs()


def with_its_log(logdir, settings):
    """Returns all that Bridge prints and logs, and the callback's ``repr``."""
    callback, log = ShardscopeCallback(logdir=logdir), io.StringIO()
    handler = logging.StreamHandler(log)
    logging.getLogger("megatron").addHandler(handler)
    with contextlib.redirect_stdout(log):
        unwatched(settings, callback)
    return log.getvalue() + repr(callback)
