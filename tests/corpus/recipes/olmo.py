"""OLMo-core's ``Trainer`` with the recipe of OLMo 2."""

import dataclasses

import torch
from olmo_core import optim, train
from olmo_core.data import DataCollator
from olmo_core.data.data_loader import TextDataLoaderBase
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.train.callbacks import Callback
from olmo_core.train.train_module import TransformerTrainModuleConfig

import shardscope
from corpus.recording import VOCABULARY, Recording

STEPS, ROWS, LENGTH = 1200, 8, 64


class _Batches(TextDataLoaderBase):
    total_batches = STEPS

    def __init__(self, run, source):
        super().__init__(
            collator=DataCollator(0), work_dir=run.scratch, global_batch_size=ROWS * LENGTH
        )
        self.run, self.source = run, source

    def state_dict(self):
        return {}

    def load_state_dict(self, state_dict):
        pass

    def reshuffle(self, epoch=None, **kwargs):
        self._epoch = epoch

    def get_mock_batch(self):
        return {"input_ids": self.run.junk_tokens(ROWS, LENGTH)}

    def _iter_batches(self):
        for step in range(1, STEPS + 1):
            yield {"input_ids": self.run.text(self.source, ROWS, LENGTH, step)}


@dataclasses.dataclass
class _Watch(Callback):
    run: Recording = None
    monitor: shardscope.Monitor = None

    def pre_train(self):
        module = self.trainer.train_module
        self.monitor = shardscope.watch(module.model, module.optim, **self.run.options)

    def post_step(self):
        self.run.end_step()

    def close(self):
        self.monitor.close()


def fit(run, source, model_config, optimizer, scheduler):
    train.prepare_training_environment(seed=0, backend=None)
    model = model_config.build()
    module_config = TransformerTrainModuleConfig(
        rank_microbatch_size=ROWS * LENGTH // 2,
        max_sequence_length=LENGTH,
        optim=optimizer,
        scheduler=scheduler,
        max_grad_norm=1.0,
        z_loss_multiplier=1e-5,
    )
    module = module_config.build(model, torch.device("cpu"))
    run.plant_nan(model)
    config = train.TrainerConfig(
        save_folder=str(run.scratch / "olmo"),
        device="cpu",
        max_duration=train.Duration.steps(STEPS),
        no_checkpoints=True,
        no_evals=True,
        callbacks={"shardscope": _Watch(run=run)},
    )
    config.build(module, _Batches(run, source)).fit()


def olmo2(run):
    model = TransformerConfig.llama_like(
        d_model=64,
        vocab_size=VOCABULARY,
        n_layers=3,
        n_heads=4,
        block_name="reordered_norm",
        qk_norm=True,
        layer_norm_eps=1e-6,
    )
    no_decay = optim.OptimGroupOverride(params=["embeddings.weight"], opts={"weight_decay": 0.0})
    optimizer = optim.SkipStepAdamWConfig(
        lr=3e-3, weight_decay=0.1, betas=(0.9, 0.95), group_overrides=[no_decay]
    )
    fit(run, "python", model, optimizer, optim.CosWithWarmup(warmup=100))


def llama_with_lion(run):
    model = TransformerConfig.llama_like(d_model=64, vocab_size=VOCABULARY, n_layers=4, n_heads=2)
    optimizer = optim.LionConfig(lr=5e-4, weight_decay=0.3)
    fit(run, "bible", model, optimizer, optim.WSD(warmup=50, decay_fraction=0.2))
