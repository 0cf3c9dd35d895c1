"""LoRAs that PEFT itself writes, and its merged models as their oracle."""

import peft
import torch

from tests import tiny


def write_lora(folder, oracle, seed=0, spread=0.1, **config):
    """It changes `oracle`, and returns it merged. PEFT starts B at zero, so we fill it in."""
    torch.manual_seed(seed)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | config
    model = peft.get_peft_model(oracle, peft.LoraConfig(**settings))
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=spread)
    model.save_pretrained(folder)
    return model.merge_and_unload()


def write_three(folder, model, spread=0.1, **config):
    """Their folders and their merged models, by name. They differ in what they change."""
    own = {
        "all": {},
        "qv": {"target_modules": ["q_proj", "v_proj"], "use_rslora": True},
        "mixed": {"rank_pattern": {"up_proj": 7}, "alpha_pattern": {"layers.1.mlp.down_proj": 3}},
    }
    merged = {
        name: write_lora(folder / name, tiny.load_oracle(model), seed, spread, **config | settings)
        for seed, (name, settings) in enumerate(own.items())
    }
    return {name: folder / name for name in own}, merged
