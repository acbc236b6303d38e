"""The callbacks, inside the real trainers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.ranks import Ranks
from support.reference import Reference, assert_matches, read_scalars

CLIP, RATE = 0.01, 0.5
TOKENS = torch.randint(20, (16, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def trainer_ranks():
    """The trainers keep process-wide state, and take long to import."""
    integrations = ("shardscope.integrations.huggingface", "shardscope.integrations.lightning")
    pool = Ranks(*integrations, "transformers.models.gpt2.modeling_gpt2")
    yield pool
    pool.close()


def by_hand(model, loss_of):
    """Four steps of two microbatches of two sequences. Gradients are taken before clipping."""
    expected, optimizer = Reference(model), torch.optim.SGD(model.parameters(), RATE)
    losses = []
    for step in TOKENS.view(4, 2, 2, -1):
        optimizer.zero_grad()
        losses.append(0.0)
        for tokens in step:
            loss = loss_of(tokens) / 2
            loss.backward()
            losses[-1] += loss.item()
        expected.weights()
        expected.end_step()
        assert nn.utils.clip_grad_norm_(model.parameters(), CLIP) > 2 * CLIP
        optimizer.step()
    return expected.steps, losses


def assert_logged(logdir, steps, losses):
    logged = read_scalars(logdir)
    assert_matches(logged, steps)
    assert [logged[step]["model/loss"] for step in steps] == pytest.approx(losses, rel=1e-5)
    assert [logged[step]["model/learning_rate"] for step in steps] == pytest.approx([RATE] * 4)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "n_positions": 6, "n_embd": 8, "n_layer": 2, "n_head": 2}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    return GPT2LMHeadModel(
        GPT2Config(**sizes, **dropouts, use_cache=False, bos_token_id=0, eos_token_id=0)
    )


def with_hugging_face(folder):
    from transformers import Trainer, TrainingArguments

    from shardscope.integrations.huggingface import ShardscopeCallback

    class InOrder(Trainer):
        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    dist.destroy_process_group()
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    for steps, checkpoint in ((3, None), (4, str(folder / "checkpoint-2"))):
        arguments = TrainingArguments(
            str(folder),
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=CLIP,
            save_steps=2,
            eval_strategy="steps",
            eval_steps=1,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        if getattr(arguments, "logging_dir", None):  # Older versions default to a dated folder.
            arguments.logging_dir = str(folder / "runs")
        callbacks = [ShardscopeCallback(strict=True)]
        trainer = InOrder(
            gpt2(), arguments, train_dataset=data, eval_dataset=data[:2], callbacks=callbacks
        )
        trainer.train(resume_from_checkpoint=checkpoint)
    model = gpt2().train()
    # The trainer has the model divide each microbatch's loss by the tokens of the whole step.
    counts = {
        "num_items_in_batch": trainer._get_num_items_in_batch([{"labels": TOKENS[:4]}], "cpu")
    }
    return by_hand(model, lambda tokens: 2 * model(tokens, labels=tokens, **counts).loss)


def test_the_hugging_face_trainer_logs_to_its_folder_across_a_resume(trainer_ranks, tmp_path):
    outcome = trainer_ranks(1, with_hugging_face, tmp_path)[0]
    assert_logged(tmp_path / "runs", *outcome.value)
    assert not outcome.warnings


def lightning_module():
    from lightning.pytorch import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.head = nn.Embedding(20, 4), nn.Linear(4, 20)

        def training_step(self, tokens, *_):
            return nn.functional.cross_entropy(
                self.head(self.embed(tokens)).transpose(1, 2), tokens
            )

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), RATE)

    return Module()


def with_lightning(folder):
    from lightning.pytorch import Trainer

    from shardscope.integrations.lightning import ShardscopeCallback

    dist.destroy_process_group()
    for half, checkpoint in zip(TOKENS.chunk(2), (None, folder / "half.ckpt"), strict=True):
        trainer = Trainer(
            default_root_dir=folder,
            accelerator="cpu",
            max_epochs=2 if checkpoint else 1,
            accumulate_grad_batches=2,
            gradient_clip_val=CLIP,
            val_check_interval=1,
            callbacks=[ShardscopeCallback(strict=True)],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        loader = torch.utils.data.DataLoader(half, batch_size=2)
        trainer.fit(lightning_module(), loader, loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(folder / "half.ckpt")
    module = lightning_module()
    return by_hand(module, module.training_step)


def test_lightning_logs_to_its_folder_across_a_resume(trainer_ranks, tmp_path):
    outcome = trainer_ranks(1, with_lightning, tmp_path)[0]
    assert_logged(tmp_path, *outcome.value)
    assert not outcome.warnings


def misspelt():
    from shardscope.integrations.lightning import ShardscopeCallback

    with pytest.raises(TypeError, match=r"'evry'.*every"):
        ShardscopeCallback(evry=10)


def test_a_misspelt_option_is_caught_at_once(trainer_ranks):
    trainer_ranks(1, misspelt)
