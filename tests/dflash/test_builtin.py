"""Heads that no golden covers, against plain loops over `transformers`' layers with no cache."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from remask.errors import ModelError
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask_client import Reply
from tests.dflash.golden import ON_GPU, TARGET
from tests.dflash.test_formats import cases_of, target_of
from tests.goldens import GOLDENS, ROOT, expected_of, result_of
from tests.probe import start_together

RUNTIMES = ["native", "onnxruntime", *ON_GPU]
DEPTH = 3


def run_twice(engine, cases):
    """In one batch, and then again from cached prefixes."""
    options = {"width": DEPTH + 1, "copy_guesses": False}
    requests = [
        {"prompt": c["prompt_ids"], "max_tokens": c["max_tokens"], **options} for c in cases
    ]
    for _ in range(2):
        replies = [Reply.join(each) for each in start_together(engine, requests)]
        assert list(map(result_of, replies)) == list(map(expected_of, cases))
    assert replies[-1].cached_tokens
    return replies


@torch.no_grad()
def assert_same_drafts(drafts, logits_of):
    """`logits_of(text, draft)` has a row for each drafted token. Near ties may go either way."""
    distinct = {(text, tuple(draft)) for text, draft in drafts}
    assert len(distinct) > 10
    for text, draft in sorted(distinct)[:: len(distinct) // 10]:
        logits = logits_of(list(text), list(draft))
        assert (logits.amax(1) - logits[range(len(draft)), draft]).max() < 1e-3


def language_model(folder):
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return whole.model.language_model.requires_grad_(False), whole.lm_head.requires_grad_(False)


def randomised(module, spread=0.2):
    torch.manual_seed(0)
    for name, weight in module.state_dict().items():
        if weight.is_floating_point():
            nn.init.normal_(weight, float("norm" in name or "scalar" in name), spread)
    return module.eval()


class Mtp(nn.Module):
    """Entry t joins the embedding of token t + 1 with the hidden state at t."""

    def __init__(self, config):
        super().__init__()
        size = config.hidden_size
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            qwen.Qwen3_5RMSNorm(size) for _ in range(3)
        )
        self.fc = nn.Linear(2 * size, size, bias=False)
        self.layers = nn.ModuleList(
            [qwen.Qwen3_5DecoderLayer(config, config.num_hidden_layers - 1)]
        )

    def forward(self, body, ids, hidden):
        both = self.pre_fc_norm_embedding(body.embed_tokens(ids)), self.pre_fc_norm_hidden(hidden)
        x, count = self.fc(torch.cat(both, -1)), ids.shape[1]
        angles = body.rotary_emb(x, torch.arange(count).expand(3, len(ids), -1))
        mask = torch.full((count, count), -1e9).triu(1)[None, None]
        return self.norm(self.layers[0](x, position_embeddings=angles, attention_mask=mask))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The golden Qwen3.5 that speaks word chains, with an `mtp.` layer trained on its own text."""
    folder = shutil.copytree(target_of("dflash2"), tmp_path_factory.mktemp("mtp") / "model")
    body, head = language_model(folder)
    torch.manual_seed(0)
    mtp = Mtp(body.config)
    ids = torch.tensor([(c["prompt_ids"] + c["output_ids"])[:65] for c in cases_of("dflash2")[1:5]])
    states, optimiser = body(ids).last_hidden_state, torch.optim.Adam(mtp.parameters(), 1e-2)
    wanted = head(states).argmax(-1)
    for _ in range(60):
        hidden = states
        optimiser.zero_grad()
        losses = []
        for depth in range(1, DEPTH + 1):
            hidden = mtp(body, ids[:, depth:], hidden[:, :-1])
            losses.append(nn.functional.cross_entropy(head(hidden).mT, wanted[:, depth:]))
        sum(losses).backward()
        optimiser.step()
    own = {f"mtp.{name}": weight for name, weight in mtp.state_dict().items()}
    save_file(load_file(folder / "model.safetensors") | own, folder / "model.safetensors")

    def logits_of(text, draft):
        ids, rows = text[1:], []
        hidden = body(torch.tensor([text[:-1]])).last_hidden_state
        for token in draft:
            last = mtp(body, torch.tensor([ids]), hidden)[:, -1:]
            rows.append(head(last)[0, 0])
            ids, hidden = [*ids, token], torch.cat([hidden, last], 1)
        return torch.stack(rows)

    return folder, logits_of


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.default_cases("native")
def test_the_mtp_layer(load, drafts, trained, runtime):
    with load(runtime, "mtp", target=trained[0]) as engine:
        replies = run_twice(engine, cases_of("dflash2")[:5])
    assert min(each.tokens_per_pass for each in replies[1:]) > 0.75 * (DEPTH + 1)
    assert_same_drafts(drafts, trained[1])


@pytest.mark.parametrize(("runtime", "precision"), [("native", "int8"), ("torch", "bf16")])
@pytest.mark.default_cases("native-int8")
def test_the_mtp_layer_in_a_low_precision(load, trained, runtime, precision):
    prompt, cache = cases_of("dflash2")[2]["prompt_ids"], "fp8" if runtime == "torch" else "auto"
    with load(runtime, "mtp", precision, trained[0], kv_cache_dtype=cache) as engine:
        reply = engine.generate(prompt, max_tokens=40, width=DEPTH + 1, copy_guesses=False)
    assert reply.tokens_per_pass > 2.5


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.default_cases("native")
def test_an_mtp_layer_of_noise_with_experts_changes_no_text(load, runtime):
    with load(runtime, "mtp", target=ROOT / "qwen3.5-moe") as engine:
        run_twice(engine, GOLDENS["qwen3.5-moe"]["cases"][1:3])


def write_assistant(folder, target):
    text = copy.deepcopy(json.loads((target / "config.json").read_text())["text_config"])
    text |= {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 2}
    text |= {"layer_types": ["sliding_attention"] * 2 + ["full_attention"], "num_hidden_layers": 3}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    text |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
    assistant = randomised(transformers.Gemma4AssistantForCausalLM(config).float())
    assistant.save_pretrained(folder)
    return assistant


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("family", ["gemma4", "gemma4-e"])
@pytest.mark.default_cases("gemma4-e-native")
def test_an_assistant(load, drafts, tmp_path, family, runtime):
    assistant, (body, _) = write_assistant(tmp_path, ROOT / family), language_model(ROOT / family)

    def logits_of(text, draft):
        out = body(torch.tensor([text[:-1]]), return_shared_kv_states=True, use_cache=False)
        caches, hidden, rows = dict(out.shared_kv_states), out.last_hidden_state[:, -1:], []
        window = body.config.sliding_window
        caches["sliding_attention"] = [x[:, :, -window:] for x in caches["sliding_attention"]]
        for token in [text[-1], *draft[:-1]]:
            both = torch.cat([body.embed_tokens(torch.tensor([[token]])), hidden], -1)
            at = torch.tensor([[len(text) - 1]])
            step = assistant(inputs_embeds=both, position_ids=at, shared_kv_states=caches)
            rows.append(step.logits[0, 0])
            hidden = step.last_hidden_state
        return torch.stack(rows)

    with load(runtime, tmp_path, target=ROOT / family) as engine:
        run_twice(engine, GOLDENS[family]["cases"][2 if runtime == "native" else 3 : 4])
    assert_same_drafts(drafts, logits_of)


def test_a_drafter_that_comes_with_another_model_is_refused(tmp_path):
    write_assistant(tmp_path, ROOT / "gemma4")
    with pytest.raises(ModelError, match=r"another target.*an assistant for Gemma 4"):
        prepare_drafter(tmp_path, prepare_bundle(TARGET), on_cpu=True)
    with pytest.raises(ModelError, match="has no mtp layer"):
        prepare_drafter("mtp", prepare_bundle(TARGET), on_cpu=True)


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", "torch"])
@pytest.mark.default_cases("native")
def test_a_dspark_head_with_gemma_s_layers(load, drafts, tmp_path, runtime):
    """It taps the embedding and the last layer too, and has no Markov head."""
    body, head = language_model(ROOT / "gemma4")
    config, own = body.config, nn.Module()
    own.layers = nn.ModuleList([gemma.Gemma4TextDecoderLayer(config, 2)])
    own.fc, own.hidden_norm = nn.Linear(3 * 64, 64, bias=False), gemma.Gemma4RMSNorm(64)
    own.norm = gemma.Gemma4RMSNorm(64)
    save_file(randomised(own).state_dict(), tmp_path / "model.safetensors")
    text = json.loads((ROOT / "gemma4/config.json").read_text())["text_config"]
    text |= {"architectures": ["Gemma4DSparkModel"], "layer_types": ["full_attention"]}
    text |= {"num_hidden_layers": 1, "block_size": DEPTH, "mask_token_id": 4}
    (tmp_path / "config.json").write_text(json.dumps(text | {"target_layer_ids": [-1, 1, 4]}))
    layer, streams = own.layers[0], []
    for tapped in (body.embed_tokens, body.layers[1], body.layers[4]):
        tapped.register_forward_hook(lambda module, inputs, output: streams.append(output))

    def logits_of(text, draft):
        streams.clear()
        body(torch.tensor([text[:-1]]))
        context = own.hidden_norm(own.fc(torch.cat(streams, -1)))
        x = torch.cat([context, body.embed_tokens(torch.tensor([[text[-1], 4, 4]]))], 1)
        angles = body.rotary_emb(x, torch.arange(x.shape[1])[None], "full_attention")
        # The context doesn't go through the layer's first norm.
        with layer.input_layernorm.register_forward_hook(
            lambda module, inputs, output: torch.cat([context, output[:, -DEPTH:]], 1)
        ):
            mask = torch.zeros(1, 1, x.shape[1], x.shape[1])
            x = layer(x, position_embeddings=angles, attention_mask=mask, shared_kv_states={})
        return head(own.norm(x))[0, -DEPTH:][: len(draft)]

    with load(runtime, tmp_path, target=ROOT / "gemma4") as engine:
        run_twice(engine, GOLDENS["gemma4"]["cases"][2:3])
    assert_same_drafts(drafts, logits_of)
