"""The later formats of heads. Their drafts are compared with those of their authors' code."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from remask.decoding.drafters.dflash import DFlashDrafter
from remask.errors import ModelError
from remask.loading.drafters import prepare_drafter
from remask.loading.models import prepare_bundle
from remask.models.head_config import (
    CAUSAL_BLOCK,
    FIRST_GUESS,
    PARTIAL_ROPE,
    SCALED_EMBEDDING,
    HeadConfig,
    disputed,
)
from tests.dflash.golden import ON_GPU, TARGET, missing_rounds, request_of
from tests.dflash.test_runtimes import at_once
from tests.files import edit_json
from tests.goldens import ROOT, expected_of, result_of

FORMATS = ["dflash-sliding", "dflash2", "dspark", "speculators", "speculators-dspark"]


def target_of(name):
    return ROOT / name / "target" if name == "dflash2" else TARGET


def config_of(name):
    return json.loads((ROOT / name / "drafter/config.json").read_text())


def cases_of(name, is_whole=True):
    """At the config's block size, or the two that are below it."""
    cases = json.loads((ROOT / name / "golden.json").read_text())["cases"]
    size = max(case["params"]["block_size"] for case in cases)
    return [case for case in cases if (case["params"]["block_size"] == size) == is_whole]


def changed(tmp_path, name, **changes):
    folder = shutil.copytree(ROOT / name / "drafter", tmp_path / f"{len(list(tmp_path.iterdir()))}")
    edit_json(folder / "config.json", **changes)
    return folder


@pytest.mark.parametrize("runtime", ["native", "onnxruntime", *ON_GPU])
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.default_cases(*(f"{name}-native" for name in FORMATS), "dflash2-onnxruntime")
def test_the_drafts_are_the_authors_alone_and_at_once_from_cached_prefixes(
    load, drafts, name, runtime
):
    cases = cases_of(name)
    with load(runtime, ROOT / name / "drafter", target=target_of(name)) as engine:
        alone = [
            engine.generate(**request_of(case))
            for case in cases[: 10 if runtime == "native" else 3]
        ]
        assert not missing_rounds(cases[: len(alone)], drafts)
        drafts.clear()
        together = at_once(engine, cases)
        assert not missing_rounds(cases, drafts)
    assert list(map(result_of, together)) == list(map(expected_of, cases))
    assert together[2].cached_tokens
    assert sum(r.passes for r in together) <= 1.05 * sum(case["passes"] for case in cases)


@pytest.mark.parametrize("name", FORMATS)
def test_smaller_blocks(load, drafts, tmp_path, name):
    for case in cases_of(name, is_whole=False):
        size, own = case["params"]["block_size"], config_of(name).get("dflash_config")
        head = changed(
            tmp_path, name, block_size=size, dflash_config=own and own | {"block_size": size}
        )
        with load(head=head, target=target_of(name)) as engine:
            assert result_of(engine.generate(**request_of(case))) == expected_of(case)
        assert not missing_rounds([case], drafts)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_scores_and_confidences_are_the_authors(load, monkeypatch, runtime):
    case, seen, rated = cases_of("dspark")[1], [], DFlashDrafter._rated

    def recording(self, result, row, place):
        seen.append((result.candidates(row).scores[0], result.confidence(row)))
        return rated(self, result, row, place)

    monkeypatch.setattr(DFlashDrafter, "_rated", recording)
    with load(runtime, ROOT / "dspark/drafter") as engine:
        engine.generate(**request_of(case))
    scores, confidences = np.transpose(seen)
    expected = np.ravel(case["confidences"][: case["whole_rounds"]])
    np.testing.assert_allclose(confidences[: len(expected)], expected, atol=2e-3)
    np.testing.assert_allclose(scores[:7], case["first_scores"], atol=2e-3)


@pytest.mark.parametrize("runtime", ["native", "torch"])
def test_the_scheduler_verifies_what_the_head_is_confident_of(load, tmp_path, runtime):
    """The two heads make the same guesses."""
    widths = []
    for bias in (9.0, -9.0):
        file = changed(tmp_path, "dspark") / "model.safetensors"
        tensors = load_file(file)
        tensors["confidence_head.proj.weight"] *= 0
        save_file(tensors | {"confidence_head.proj.bias": torch.tensor([bias])}, file)
        with load(runtime, file.parent) as engine:
            reply = engine.generate(
                **request_of(cases_of("dspark")[1]) | {"width": None, "max_tokens": 9}
            )
        widths.append(reply.tokens_per_pass)
    assert widths[0] > 1.5 * widths[1]


@pytest.mark.parametrize("runtime", ["native", "torch"])
@pytest.mark.parametrize("name", ["dflash2", "speculators-dspark"])
@pytest.mark.default_cases("dflash2-native", "speculators-dspark-native")
def test_sampled_and_constrained_text_is_the_target_s_own(load, name, runtime):
    sampled = request_of(cases_of(name)[2]) | {"temperature": 0.9, "seed": 3, "max_tokens": 40}
    with load(runtime, ROOT / name / "drafter", target=target_of(name)) as engine:
        for request in (sampled, sampled | {"regex": "[a-z ]{30}"}):
            drafted = engine.generate(**request)
            plain = engine.generate(**request, strategy="autoregressive")
            assert drafted.token_ids == plain.token_ids
            assert drafted.passes < plain.passes


@pytest.mark.parametrize(
    ("runtime", "precision"),
    [("native", "int8"), ("onnxruntime", "int4"), ("torch", "bf16"), ("onnxruntime-gpu", "fp16")],
)
@pytest.mark.parametrize("name", ["dflash2", "speculators-dspark"])
@pytest.mark.default_cases("speculators-dspark-native-int8")
def test_a_head_drafts_well_in_a_low_precision(load, name, runtime, precision):
    with load(runtime, ROOT / name / "drafter", precision, target_of(name)) as engine:
        replies = at_once(engine, cases_of(name)[1:5])
    assert sum(len(r.token_ids) for r in replies) > 3 * sum(r.passes for r in replies)


def test_interleaved_rope_is_the_same_head_with_its_rows_in_another_order(load, drafts, tmp_path):
    """As LFM2.5's heads spell it."""
    config = config_of("dspark")
    own = {key: config[key] for key in ("mask_token_id", "target_layer_ids", "num_target_layers")}
    spelling = {
        "architectures": ["Lfm2DSparkDraftModel"],
        "dflash_config": own,
        **dict.fromkeys(own),
    }
    file = changed(tmp_path, "dspark", rope_is_neox_style=False, **spelling) / "model.safetensors"
    tensors = load_file(file)
    for name in [n for n in tensors if ".q_" in n or ".k_" in n]:
        by_half = tensors[name].unflatten(0, (-1, 2, config["head_dim"] // 2))
        tensors[name] = by_half.transpose(1, 2).flatten(0, 2).contiguous()
    save_file(tensors, file)
    with load(head=file.parent) as engine:
        at_once(engine, cases_of("dspark")[:4])
    assert not missing_rounds(cases_of("dspark")[:4], drafts)


def test_a_reduced_vocabulary_that_leaves_the_target_s_is_refused(tmp_path):
    file = changed(tmp_path, "speculators") / "model.safetensors"
    tensors = load_file(file)
    save_file(tensors | {"d2t": tensors["d2t"] + 999}, file)
    with pytest.raises(ModelError, match=r"d2t .* outside the target's vocabulary"):
        prepare_drafter(file.parent, prepare_bundle(TARGET), on_cpu=True)


@pytest.mark.parametrize(
    ("name", "changes", "point", "field", "readings"),
    [
        ("dflash2", {}, SCALED_EMBEDDING, "embedding_scale", (8, 1)),
        ("speculators", {}, SCALED_EMBEDDING, "embedding_scale", (1, 8)),
        ("speculators", {"sample_from_anchor": None}, FIRST_GUESS, "from_anchor", (False, True)),
        (
            "speculators",
            {"sliding_window_non_causal": None},
            CAUSAL_BLOCK,
            "causal_layers",
            ([0], []),
        ),
        ("dspark", {"partial_rotary_factor": 0.5}, PARTIAL_ROPE, "rope", None),
    ],
)
def test_each_disputed_point_has_two_readings(name, changes, point, field, readings):
    config, scale = config_of(name) | changes, 8 if point == SCALED_EMBEDDING else 1
    assert (disputed(config_of(name), 1), disputed(config, scale)) == ([], [point])
    heads = (HeadConfig.read(config, name, scale, flipped) for flipped in ([], [point]))
    usual, other = (getattr(head.architecture, field) for head in heads)
    if readings:
        assert (usual, other) == readings
    else:
        assert other == usual | changes != usual
