import pytest
from safetensors.torch import load_file, save_file

from remask import Engine
from remask.errors import ModelError
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from tests.dflash.golden import CONFIG, HEAD, TARGET, changed_head

OWN = CONFIG["dflash_config"]


@pytest.fixture(scope="module")
def target():
    return prepare_bundle(TARGET)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "another target.*hidden size is 128, not 64"),
        ({"vocab_size": 300}, "vocabulary size is 300, not 272"),
        ({"num_target_layers": 36}, "target layers is 36, not 6"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 2, 6]}}, "layer 6, outside -1 to 5"),
        ({"dflash_config": OWN | {"target_layer_ids": [0, 2]}}, "fc.weight: shape"),
        ({"dflash_config": OWN | {"target_layer_ids": None}}, "list of layers"),
        ({"dflash_config": OWN | {"mask_token_id": 272}}, "0 to 271 for mask_token_id"),
        ({"block_size": 65}, "2 to 64 for block_size"),
        ({"remask_target_fingerprint": "abc"}, "fingerprint of the target's weights is abc"),
        ({"speculators_model_type": "eagle3"}, "speculators' eagle3 head"),
        ({"architectures": ["DFlash9DraftModel"]}, "DFlash9DraftModel"),
        ({"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size"),
        ({"architectures": ["Qwen3DSparkModel"], "markov_rank": 8}, "lacks.*markov_w1"),
        ({"markov_head_type": "gated"}, "markov_head_type = 'gated'"),
        ({"target_hidden_size": 32}, "target_hidden_size"),
        ({"use_gemma_norm": True}, "use_gemma_norm"),
        ({"model_type": "qwen3_5_text"}, "qwen3_5"),
        ({"dflash_config": OWN | {"causal_head": True}}, "causal_head"),
        ({"dflash_config": OWN | {"something_new": 1}}, "something_new"),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_window"),
        ({"attention_sink_bias": True}, "sink"),
    ],
)
def test_what_would_run_wrongly_is_refused(target, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        prepare_drafter(changed_head(tmp_path / "head", **changes), target, on_cpu=True)


def test_an_unknown_tensor_is_refused(target, tmp_path):
    file = changed_head(tmp_path / "head") / "model.safetensors"
    tensors = load_file(HEAD / file.name)
    save_file(tensors | {"layers.0.self_attn.g_proj.weight": tensors["fc.weight"].clone()}, file)
    with pytest.raises(ModelError, match="g_proj"):
        prepare_drafter(file.parent, target, on_cpu=True)


def test_the_newer_keys_give_the_same_head(target, tmp_path):
    newer = {"block_size": None, "dflash_config": OWN | {"block_size": 9}, "rope_theta": None}
    folder = changed_head(tmp_path / "head", rope_parameters={"rope_theta": 500}, **newer)
    head = prepare_drafter(folder, target, on_cpu=True)
    assert (head.decoding.block_size, head.decoding.mask_id, head.taps) == (9, 261, [0, 2, 4])
    assert head.architecture.rope["rope_theta"] == 500


def test_a_hub_head_is_checked_before_its_weights_are_fetched(target, tiny_bundle, fake_hub):
    asked = fake_hub(HEAD)
    with pytest.raises(ModelError, match="another target"):
        prepare_drafter("someone/head", tiny_bundle, on_cpu=True)
    assert "model.safetensors" not in asked
    head = prepare_drafter("someone/head", target, on_cpu=True)
    assert (head.family, head.recipe.origin.model) == ("dflash", "someone/head")


def test_an_exported_head_fits_only_its_target(target, tiny_bundle):
    head = prepare_drafter(HEAD, target, on_cpu=True)
    assert prepare_drafter(head.path, target, on_cpu=True) == head
    with pytest.raises(ModelError, match=target.recipe.origin.fingerprint):
        prepare_drafter(head.path, tiny_bundle, on_cpu=True)


def test_a_head_is_no_model(target):
    for model in (HEAD, prepare_drafter(HEAD, target, on_cpu=True).path):
        with pytest.raises(ModelError, match="--drafter"):
            Engine.load(model)
