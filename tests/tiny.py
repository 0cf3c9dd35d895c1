"""Tiny checkpoints with random weights, and `transformers` as the oracle for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from remask_export.adapter import ADAPTER_FILE, Adapter, adapter_shapes
from remask_export.checkpoint.checkpoint import Checkpoint

VOCAB = 258
START, END = 256, 257
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Settings for `write_checkpoint` that give a KV cache of three groups, two of them with a window.
WINDOWED = {
    "body": "Qwen3",
    "num_hidden_layers": 3,
    "head_dim": 8,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "use_sliding_window": True,
    "sliding_window": 20,
}


def byte_tokenizer():
    """A token for each byte, so that most characters outside ASCII take several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: id_ for id_, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    return tokenizer


def write_checkpoint(folder, body="Llama", shard_size="1GB", spread=0.2, **overrides):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    kind = getattr(transformers, f"{body}ForCausalLM")
    torch.manual_seed(0)
    model = kind(kind.config_class(**settings | overrides))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(
            weight,
            mean=float("norm" in name),
            std=0.2 if "embed" in name or "head" in name else spread,
        )
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_adapter(folder, model, masks=3):
    checkpoint = Checkpoint.open(model)
    chance = np.random.default_rng(0)
    shapes = adapter_shapes(checkpoint.architecture, rank=4)
    adapter = Adapter(folder / ADAPTER_FILE, checkpoint.origin, masks)
    pairs = np.array([(first, chance.integers(256), 3) for first in range(0, 256, 2)])
    adapter.write({name: chance.normal(0, 0.1, shape) for name, shape in shapes.items()}, pairs)
    return adapter.path


def load_oracle(model, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, **options)


def oracle_logits(oracle, ids):
    with torch.no_grad():
        return oracle(torch.tensor([ids])).logits[0].numpy()


def oracle_greedy(oracle, ids, max_tokens, **options):
    prompt = torch.tensor([ids])
    output = oracle.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=max_tokens,
        do_sample=False,
        **options,
    )
    answer = output[0, len(ids) :].tolist()
    return answer[:-1] if answer[-1] == oracle.config.eos_token_id else answer


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()
