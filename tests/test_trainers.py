"""The callbacks, inside the real trainers."""

import math
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.cli import main
from support.ranks import Ranks
from support.reference import Reference, assert_matches, read_scalars, without_trainer_logs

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
    assert_matches(without_trainer_logs(logged), steps)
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


def hugging_face_trainer(folder, model, callback, **settings):
    from transformers import Trainer, TrainingArguments

    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    arguments = TrainingArguments(
        str(folder),
        max_steps=12,
        per_device_train_batch_size=2,
        save_strategy="no",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    return Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:2], callbacks=[callback]
    )


def lightning_trainer(folder, callback, **settings):
    from lightning.pytorch import Trainer

    return Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        callbacks=[callback],
        enable_checkpointing=False,
        enable_progress_bar=False,
        **{"logger": False, **settings},
    )


def log_with_hugging_face(folder):
    from shardscope.integrations.huggingface import ShardscopeCallback

    dist.destroy_process_group()
    callback = ShardscopeCallback(logdir=folder / "run", every=2, strict=True)
    settings = {"logging_steps": 4, "eval_strategy": "steps", "eval_steps": 3}
    trainer = hugging_face_trainer(folder, gpt2(), callback, **settings)
    trainer.train()
    logged = {}
    for line in trainer.state.log_history:
        for name in line.keys() & {"eval_loss", "grad_norm"}:
            logged.setdefault(name, {})[line["step"]] = line[name]
    return logged


def log_with_lightning(folder):
    from lightning.pytorch.loggers import Logger

    from shardscope.integrations.lightning import ShardscopeCallback

    logged = {}

    class Keeper(Logger):
        name, version = "", 0

        def log_hyperparams(self, *args, **kwargs):
            pass

        def log_metrics(self, metrics, step):
            for name in metrics.keys() - {"epoch"}:  # Lightning's loggers count steps from 0.
                logged.setdefault(name, {})[step + 1] = metrics[name]

    class Module(type(lightning_module())):
        def training_step(self, tokens, *_):
            loss = super().training_step(tokens)
            self.log("reward", -loss.detach())
            self.log("epoch_loss", loss, on_step=False, on_epoch=True)
            return loss

        def validation_step(self, tokens, *_):
            self.log("eval_loss", super().training_step(tokens))

    dist.destroy_process_group()
    callback = ShardscopeCallback(logdir=folder / "run", every=2, strict=True)
    settings = {"max_epochs": 3, "val_check_interval": 3, "log_every_n_steps": 1}
    loader = torch.utils.data.DataLoader(TOKENS, batch_size=4)
    lightning_trainer(folder, callback, logger=Keeper(), **settings).fit(Module(), loader, loader)
    return logged


@pytest.mark.parametrize("train", [log_with_hugging_face, log_with_lightning])
def test_what_the_trainer_logs_is_stored_under_its_step(trainer_ranks, tmp_path, capsys, train):
    [outcome] = trainer_ranks(1, train, tmp_path)
    run, charted = shardscope.load(tmp_path / "run"), read_scalars(tmp_path / "run")
    assert len(outcome.value) > 1 and 3 in outcome.value["eval_loss"] and 3 not in run.steps
    for name, expected in outcome.value.items():
        tag = f"model/{name}"
        assert dict(zip(*run.series(tag), strict=True)) == pytest.approx(expected)
        in_charts = {step: scalars[tag] for step, scalars in charted.items() if tag in scalars}
        assert in_charts == pytest.approx(expected)
        column = [row[:2] for row in run.rows].index(("scalar", name))
        means = zip(run.steps, run.values["mean"][:, column], run.present[:, column], strict=True)
        assert {step: mean for step, mean, is_present in means if is_present} == pytest.approx(
            {step: value for step, value in expected.items() if step in run.steps}
        )
    assert run.series("model/loss")[0].tolist() == run.steps.tolist() and not outcome.warnings

    assert main(["export", str(tmp_path / "run"), "--name", "eval_loss", "--steps", ":3"]) == 0
    [line] = capsys.readouterr().out.splitlines()[1:]
    assert line.startswith("3,scalar,eval_loss,mean,")


def fit(trainer, folder, spoil=False, is_supported=True, **options):
    """Returns how many steps were taken, and whether they were watched."""
    rank, size = dist.get_rank(), dist.get_world_size()
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", LOCAL_WORLD_SIZE=str(size))
    model, calls = gpt2() if trainer == "Hugging Face" else lightning_module(), []

    def spoil_fourth_call(module, args, output):
        calls.append(None)
        return output * math.nan if spoil and len(calls) == 4 and rank == size - 1 else output

    next(m for m in model.modules() if isinstance(m, nn.Embedding)).register_forward_hook(
        spoil_fourth_call
    )
    if not is_supported:
        model.spare = nn.DataParallel(nn.Identity())
    if trainer == "Hugging Face":
        from shardscope.integrations.huggingface import ShardscopeCallback

        callback = ShardscopeCallback(logdir=folder / "run", **options)
        return hugging_face_trainer(folder, model, callback).train().global_step, bool(
            callback.monitor
        )

    from shardscope.integrations.lightning import ShardscopeCallback

    callback = ShardscopeCallback(logdir=folder / "run", **options)
    settings = {"devices": size, "strategy": "ddp", "max_steps": 12, "limit_val_batches": 0}
    fitter = lightning_trainer(folder, callback, **settings)
    fitter.fit(model, torch.utils.data.DataLoader(TOKENS, batch_size=1))
    return fitter.global_step, bool(callback.monitor)


@pytest.mark.parametrize("trainer", ["Hugging Face", "Lightning"])
class TestEachTrainer:
    @pytest.mark.parametrize(("stop_on", "steps"), [("nonfinite", 6), (["spike"], 12)])
    def test_stop_on_stops_all_ranks_at_one_step(
        self, trainer_ranks, tmp_path, trainer, stop_on, steps
    ):
        outcomes = trainer_ranks(2, fit, trainer, tmp_path, spoil=True, stop_on=stop_on)
        assert [outcome.value for outcome in outcomes] == [(steps, True)] * 2
        run = shardscope.load(tmp_path / "run")
        assert (run.steps[-1], run.alerts[0].step, run.unfinished) == (steps, 4, None)
        assert any("training stops" in text for text in outcomes[0].warnings) == (steps == 6)

    def test_a_handled_alert_stops_nothing(self, trainer_ranks, tmp_path, trainer):
        options = {"alerts": {"mine": raise_handled_alert}, "stop_on": "mine"}
        assert trainer_ranks(1, fit, trainer, tmp_path, **options)[0].value == (12, True)
        assert shardscope.load(tmp_path / "run").alerts

    def test_a_model_that_cannot_be_watched_trains_on(self, trainer_ranks, tmp_path, trainer):
        first, second = trainer_ranks(
            2, fit, trainer, tmp_path, is_supported=False, stop_on="spike"
        )
        assert first.value == second.value == (12, False) and not second.warnings
        [warning] = first.warnings
        assert "nothing is watched, and training goes on: nn.DataParallel" in warning

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"include": "typo"}, "matches nothing"),
            ({"stop_on": "nonfinit"}, "not a rule that is on; choose from"),
            ({"stop_on": "spike", "alerts": False}, "leave alerts= on"),
            ({"strict": True, "is_supported": False}, "nn.DataParallel"),
        ],
    )
    def test_a_bad_option_still_raises(self, trainer_ranks, tmp_path, trainer, options, message):
        assert message in trainer_ranks.outcomes(1, fit, trainer, tmp_path, **options)[0].error


def raise_handled_alert(report):
    return shardscope.Alert(report.step, "mine", "", "", (), "dealt with", handled=True)


def validate_within_an_accumulation(folder):
    from shardscope.integrations.lightning import ShardscopeCallback

    class Module(type(lightning_module())):
        def training_step(self, tokens, *_):
            self.log("number", self.global_step + 1.0)
            return super().training_step(tokens)

    dist.destroy_process_group()
    settings = {"max_epochs": 1, "val_check_interval": 3, "accumulate_grad_batches": 2}
    loader = torch.utils.data.DataLoader(TOKENS, batch_size=2)
    callback = ShardscopeCallback(logdir=folder / "run", strict=True)
    lightning_trainer(folder, callback, **settings).fit(Module(), loader, loader)


def test_a_microbatchs_metric_is_not_stored_under_the_step_before(trainer_ranks, tmp_path):
    trainer_ranks(1, validate_within_an_accumulation, tmp_path)
    steps, numbers = shardscope.load(tmp_path / "run").series("model/number")
    assert steps.tolist() == numbers.tolist() == [1, 2, 3, 4]
