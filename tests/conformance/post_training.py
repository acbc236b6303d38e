"""TRL's own trainers on a tiny Qwen3, watched or followed by a reference."""

import random

import peft
import torch
import transformers
import trl
from datasets import Dataset
from one_process import (
    VOCABULARY,
    Expected,
    hugging_face_model,
    set_launcher_variables,
    whole_weights,
)
from tokenizers import Tokenizer, models, pre_tokenizers

from support.reference import Reference

STEPS, MICROBATCHES, ROWS = 3, 2, 4
WORDS = ["<end>", *(f"w{number}" for number in range(1, VOCABULARY))]


def tokenizer():
    numbers = {word: number for number, word in enumerate(WORDS)}
    words = Tokenizer(models.WordLevel(numbers, unk_token="<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="<end>"
    )


def dataset(*columns):
    """Texts of different lengths, so that batches are padded and have unequal numbers of labels."""
    generator, size = random.Random(0), 64

    def text():
        return " ".join(generator.choices(WORDS[1:], k=generator.randint(2, 6))) + " "

    return Dataset.from_dict({column: [text() for _ in range(size)] for column in columns})


def share_of_ones(completions, **unused):
    return [text.count("1") / (len(text) + 1) for text in completions]


def build_trainer(case, folder, ranks, checkpointing):
    set_launcher_variables()
    model = hugging_face_model("qwen3")
    settings = {
        "output_dir": str(folder),
        "max_steps": STEPS,
        "per_device_train_batch_size": ROWS,
        "gradient_accumulation_steps": MICROBATCHES // ranks,
        "gradient_checkpointing": checkpointing,
        # A large epsilon keeps Adam from blowing up the rounding errors of gradients near zero.
        "learning_rate": 0.01,
        "adam_epsilon": 0.01,
        "max_grad_norm": 1000.0,
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    parts = {"processing_class": tokenizer()}
    if case.lora:
        parts["peft_config"] = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
    if case.method == "SFT":
        data = dataset("prompt", "completion")
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=data, **parts)
    if case.method == "DPO":
        # Under LoRA the frozen policy is the watched model itself, with its adapter switched off.
        frozen = None if case.lora else hugging_face_model("qwen3")
        data = dataset("prompt", "chosen", "rejected")
        return trl.DPOTrainer(model, frozen, trl.DPOConfig(**settings), train_dataset=data, **parts)
    config = trl.GRPOConfig(
        **settings, num_generations=4, max_completion_length=5, beta=0.1 if case.lora else 0.0
    )
    return trl.GRPOTrainer(model, share_of_ones, config, train_dataset=dataset("prompt"), **parts)


class TrainingPasses(Reference):
    """Leaves out generation and the frozen policy's passes, which run without gradients."""

    def _output(self, name, output):
        return super()._output(name, output) if torch.is_grad_enabled() else None


class EndSteps(transformers.TrainerCallback):
    def __init__(self, reference):
        self.reference = reference

    def on_pre_optimizer_step(self, args, state, control, **kwargs):
        self.reference.weights()
        self.reference.end_step()


def train_unsharded(case, folder):
    """The reference, and what the trainer has logged at each step."""
    trainer = build_trainer(case, folder, ranks=1, checkpointing=False)
    trainer.model.enable_input_require_grads()  # As checkpointing does.
    reference = TrainingPasses(trainer.model)
    trainer.add_callback(EndSteps(reference))
    trainer.train()
    logs = {entry["step"]: entry for entry in trainer.state.log_history if "loss" in entry}
    assert all(entry["grad_norm"] > 0 for entry in logs.values()), "zeros would show nothing"
    return Expected(reference.steps, whole_weights(trainer.model)), logs
