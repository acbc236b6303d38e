"""Fine-tune a pretrained model through Hugging Face's Trainer, with shardscope as a callback.

    pip install ".[huggingface]"
    python examples/finetune_distilgpt2.py

It downloads distilbert/distilgpt2, and trains it on the text of Python's language reference.
"""

from pydoc_data.topics import topics

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from shardscope.integrations.huggingface import ShardscopeCallback

MODEL, CONTEXT = "distilbert/distilgpt2", 64


def main() -> None:
    tokens = AutoTokenizer.from_pretrained(MODEL)("".join(topics.values()), verbose=False).input_ids
    pieces = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT, CONTEXT)]
    arguments = TrainingArguments(
        "runs/distilgpt2",
        max_steps=20,
        per_device_train_batch_size=2,
        logging_steps=5,
        save_strategy="no",
        report_to=[],
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=[{"input_ids": piece, "labels": piece} for piece in pieces],
        callbacks=[ShardscopeCallback()],
    )
    trainer.train()


if __name__ == "__main__":
    main()
