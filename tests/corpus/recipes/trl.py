"""TRL's trainers with their default settings, on a Qwen3 that has been pretrained briefly."""

import random

import torch
import transformers
import trl
from datasets import Dataset

from corpus.recording import VOCABULARY, documents, tokenizer
from shardscope.integrations.huggingface import ShardscopeCallback

STEPS = 1000


class _CountSteps(transformers.TrainerCallback):
    def __init__(self, run):
        self.run = run

    def on_step_end(self, args, state, control, **kwargs):
        self.run.end_step()


def base_model(run):
    folder = run.scratch / "qwen3"
    if not folder.exists():
        sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.Qwen3Config(
            vocab_size=VOCABULARY, num_hidden_layers=3, tie_word_embeddings=True, **sizes, **heads
        )
        model = transformers.Qwen3ForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
        with run.without_faults():
            for step in range(800):
                tokens = run.text(("python", "fortunes")[step % 2], 8, 64)
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        model.save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def settings(run, steps=STEPS):
    """What a CPU needs. The rates are ten times the defaults, which are for large models."""
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 100}
    on_cpu = {"use_cpu": True, "bf16": False}
    return {"output_dir": str(run.scratch / "trl"), "max_steps": steps, **quiet, **on_cpu}


def train(run, trainer):
    run.plant_nan(trainer.model)
    prepare = trainer._prepare_inputs

    def prepare_with_junk(inputs):
        inputs = prepare(inputs)
        if run.is_junk():
            key = "completion_ids" if "advantages" in inputs else "input_ids"
            inputs[key] = run.junk_tokens(*inputs[key].shape)
            if "labels" in inputs:
                inputs["labels"] = torch.where(inputs["labels"] < 0, -100, inputs[key])
        return inputs

    trainer._prepare_inputs = prepare_with_junk
    callback = ShardscopeCallback(**run.options)
    trainer.add_callback(callback)
    trainer.add_callback(_CountSteps(run))
    try:
        trainer.train()
    finally:
        callback.monitor.close()


def split_sayings():
    """Each saying as its first four words and the next twelve."""
    sayings = [text.split() for text in documents("fortunes")]
    return [(" ".join(words[:4]), words[4:16]) for words in sayings if len(words) > 8]


def sft(run):
    data = Dataset.from_dict({"text": documents("fortunes")})
    config = trl.SFTConfig(**settings(run), learning_rate=2e-4, max_length=64)
    trainer = trl.SFTTrainer(
        base_model(run), config, train_dataset=data, processing_class=tokenizer(run.scratch)
    )
    train(run, trainer)


def preferences():
    """The words of a saying are preferred to the same words shuffled."""
    shuffler, pairs = random.Random(0), []
    for prompt, words in split_sayings():
        chosen, rejected = " ".join(words), " ".join(shuffler.sample(words, len(words)))
        pairs.append({"prompt": prompt, "chosen": " " + chosen, "rejected": " " + rejected})
    return Dataset.from_list(pairs)


def dpo(run):
    config = trl.DPOConfig(**settings(run), learning_rate=1e-5, max_length=64)
    trainer = trl.DPOTrainer(
        base_model(run),
        base_model(run),
        args=config,
        train_dataset=preferences(),
        processing_class=tokenizer(run.scratch),
    )
    train(run, trainer)


def share_of_vowels(completions, **unused):
    return [sum(letter in "aeiou" for letter in text) / (len(text) + 1) for text in completions]


def prompts():
    return Dataset.from_dict({"prompt": [prompt for prompt, _ in split_sayings()]})


def grpo(run):
    config = trl.GRPOConfig(**settings(run), learning_rate=1e-5, max_completion_length=12)
    trainer = trl.GRPOTrainer(
        base_model(run),
        share_of_vowels,
        config,
        train_dataset=prompts(),
        processing_class=tokenizer(run.scratch),
    )
    train(run, trainer)


def lora(run):
    """LoRA on the pretrained DistilGPT2, whose steps take too long for a thousand."""
    import peft

    name = "distilbert/distilgpt2"
    data = Dataset.from_dict({"text": documents("fortunes")})
    config = trl.SFTConfig(
        **settings(run, steps=400),
        learning_rate=2e-4,
        lr_scheduler_type="cosine",
        warmup_steps=20,
        per_device_train_batch_size=4,
        max_length=24,
        gradient_checkpointing=False,
    )
    trainer = trl.SFTTrainer(name, config, train_dataset=data, peft_config=peft.LoraConfig())
    train(run, trainer)


def is_short(completions, **unused):
    """A reward of 0 or 1, for which many groups have no advantage."""
    return [float(len(text) < 26) for text in completions]


def rloo(run):
    config = trl.RLOOConfig(**settings(run), learning_rate=2e-5, max_completion_length=12)
    trainer = trl.RLOOTrainer(
        base_model(run),
        is_short,
        config,
        train_dataset=prompts(),
        processing_class=tokenizer(run.scratch),
    )
    train(run, trainer)
