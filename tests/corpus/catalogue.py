"""The corpus: which recipes it has, and where their faults are."""

from pathlib import Path
from typing import NamedTuple

RUNS = Path(__file__).parent / "packed"

JUNK_STEP, RATE_STEP, NAN_STEP = 200, 260, 320
"""The steps of the scenario "incidents": one junk batch, a rate that stays too high, and a NaN."""
LAST_STEP = {"incidents": NAN_STEP + 2, "high_rate": 200}


class Recipe(NamedTuple):
    function: str
    """The module of ``recipes`` and the function in it."""
    faulty_module: str
    """The module whose output gets the NaN."""
    rate_factor: float = 100
    """How much too high the rate is. In the scenario "high_rate", it is so from the first step.
    Fine-tuning needs more to reach the rates at which pretraining breaks, of about 0.2."""


TUNING = {
    "trl-sft": Recipe("trl.sft", "model.layers.1.mlp.up_proj", 1e3),
    "trl-dpo": Recipe("trl.dpo", "model.layers.1.mlp.up_proj", 2e4),
    "trl-grpo": Recipe("trl.grpo", "model.layers.1.mlp.up_proj", 2e4),
    "olmo-core": Recipe("olmo.olmo2", "blocks.1.feed_forward.w1"),
    "torchtitan": Recipe("titan.llama3", "layers.1.attention.wo"),
    "megatron-lm": Recipe("megatron.gpt", "decoder.layers.1.mlp.linear_fc1"),
    "diffusion": Recipe("vision.ddpm", "mid_block.resnets.0.conv1"),
    "resnet": Recipe("vision.resnet", "blocks.1.bn2"),
    "speedrun": Recipe("speedrun.gpt", "blocks.1.mlp.up"),
}
"""The set that the rules were tuned on."""

HELD_OUT = {
    "trl-lora": Recipe("trl.lora", "base_model.model.transformer.h.1.mlp.c_fc", 1e3),
    "trl-rloo": Recipe("trl.rloo", "model.layers.1.mlp.up_proj", 1e4),
    "olmo-lion": Recipe("olmo.llama_with_lion", "blocks.1.feed_forward.w1"),
    "torchtitan-moe": Recipe("titan.qwen3_moe", "layers.1.attention.wo"),
    "megatron-llama": Recipe("megatron.llama", "decoder.layers.1.mlp.linear_fc1"),
    "dit": Recipe("vision.dit", "transformer_blocks.1.attn1.to_q"),
    "convnext": Recipe("vision.convnext", "convnext.encoder.stages.0.layers.1.pwconv1"),
    "lstm": Recipe("recurrent.lstm", "lstm"),
}
"""Other models, recipes and texts, which were first run once the rules were final."""

RECIPES = TUNING | HELD_OUT
SCENARIOS = ("healthy", "incidents", "high_rate")
