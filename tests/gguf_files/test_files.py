"""Finding a GGUF model on the disk and on the hub, and refusing one that can't be served."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian

from remask.cli import main
from remask.errors import ModelError
from remask.loading.cached_models import cached_models
from remask.loading.models import prepare_bundle
from remask_export.checkpoint import hub
from remask_export.checkpoint.checkpoint import Checkpoint
from remask_export.checkpoint.gguf.names import choose
from tests.gguf_files.files import CONVERTED, quantised, rewrite

WHOLE = CONVERTED / "qwen3.gguf"
PUBLISHED = [
    *(
        f"M-{tag}.gguf"
        for tag in ("BF16", "F16", "IQ4_XS", "Q4_K_M", "Q6_K", "Q6_K_L", "UD-Q2_K_XL")
    ),
    *(f"Q8_0/M-Q8_0-0000{n}-of-00002.gguf" for n in (2, 1)),
    "mmproj-F16.gguf",
    "README.md",
]


def split(folder, name="m"):
    rewrite(folder / f"{name}.gguf", types=lambda name: Type.Q8_0, split_max_tensors=8)
    return sorted(folder.glob(f"{name}-*"))


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("", "M-Q4_K_M.gguf"),
        ("f16", "M-F16.gguf"),
        ("Q6_K", "M-Q6_K.gguf"),
        ("q2_k_xl", "M-UD-Q2_K_XL.gguf"),
        ("Q8_0", "Q8_0/M-Q8_0-00001-of-00002.gguf"),
        ("M-BF16.gguf", "M-BF16.gguf"),
    ],
)
def test_a_tag_picks_its_file(tag, expected):
    assert choose("a/b", PUBLISHED, tag) == expected


@pytest.mark.parametrize(
    ("files", "tag", "message"),
    [
        (PUBLISHED, "Q4_XS", "no file in Q4_XS: .* M-BF16.gguf, M-F16.gguf"),
        (["a-Q4_0.gguf", "b-Q4_0.gguf"], "q4_0", "several files in q4_0: .* a-Q4_0.gguf, b-Q4_0"),
        (["model.safetensors"], "Q4_0", "has no GGUF model: leave out :Q4_0"),
    ],
)
def test_a_tag_that_picks_no_one_file_gets_the_choices(files, tag, message):
    with pytest.raises(ModelError, match=message):
        choose("a/b", files, tag)


def test_any_shard_or_their_folder_names_a_split_model(tmp_path):
    shards = split(tmp_path)
    (tmp_path / "mmproj-F16.gguf").touch()
    bundles = [prepare_bundle(each) for each in (tmp_path, shards[0], shards[-1])]
    assert len(shards) == 3 and len({each.path for each in bundles}) == 1
    whole = prepare_bundle(quantised(tmp_path, "Q8_0"))
    assert (whole.path / "denoiser.weights").read_bytes() == (
        bundles[0].path / "denoiser.weights"
    ).read_bytes()
    with pytest.raises(ModelError, match=r"several GGUF models: .*00003.gguf, qwen3-Q8_0.gguf"):
        prepare_bundle(tmp_path)
    with pytest.raises(ModelError, match="is part 2 of 3: the files of a split model need"):
        prepare_bundle(shards[1].rename(tmp_path / "renamed.gguf"))
    with pytest.raises(ModelError, match=r"m-00002-of-00003\.gguf is missing"):
        prepare_bundle(shards[0])


def test_a_file_needs_no_suffix_and_is_exported_again_when_it_changes(tmp_path):
    first = prepare_bundle(shutil.copy(WHOLE, blob := tmp_path / "sha256-0123"))
    quantised(tmp_path, "Q4_0").rename(blob)
    assert (first.recipe.precision, prepare_bundle(blob).recipe.precision) == ("fp32", "int8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"keys": {"general.architecture": "mamba"}},
            "unsupported GGUF architecture mamba.* llama",
        ),
        ({"keys": {"general.type": "adapter"}}, "has the type adapter"),
        ({"keys": {"tokenizer.ggml.pre": "new"}}, "unsupported GGUF pre-tokenizer new"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "unsupported GGUF tokenizer t5"),
        ({"keys": {"tokenizer.ggml.merges": ["a zz"]}}, "can't use the tokenizer in m.gguf"),
        ({"keys": {"qwen3.block_count": None}}, "m.gguf lacks block_count"),
        ({"keys": {"qwen3.block_count": 2**30}}, "unusable metadata: block_count is 1073741824"),
        ({"keys": {"qwen3.attention.head_count": "4"}}, "m.gguf has unusable metadata"),
        ({"keys": {"qwen3.feed_forward_length": 64}}, r"where its metadata implies \(128, 32\)"),
        ({"tensors": {"blk.0.new.weight": np.ones(4)}}, r"can't use: \['blk.0.new.weight'\]"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "lacks the tensor model.layers.1.mlp.up_proj"),
        ({"tensors": {"output_norm.weight": np.full(32, np.nan)}}, "holds NaN or infinity"),
        (
            {"tensors": {"output.weight": (np.zeros((1, 292), np.uint8), Type.Q8_K)}},
            "output.weight in the type Q8_K, which the gguf package can't dequantise",
        ),
        ({"endianess": GGUFEndian.BIG}, "it is big-endian"),
    ],
)
def test_what_cannot_be_served_is_named(tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        prepare_bundle(rewrite(tmp_path / "m.gguf", **changes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:-100], "m.gguf is cut short, with"),
        (lambda data: data[:2000], "m.gguf ends inside its header"),
        (lambda data: b"", "m.gguf is damaged, or is no GGUF file"),
        (lambda data: b"<html>" + data, "m.gguf is damaged, or is no GGUF file"),
    ],
)
def test_doctor_names_the_damage(tmp_path, capsys, change, message):
    (path := tmp_path / "m.gguf").write_bytes(change(WHOLE.read_bytes()))
    assert main(["doctor", str(path)]) == 1
    assert message in capsys.readouterr().err


def test_a_damaged_byte_in_the_header_gives_no_other_error(tmp_path):
    data, path, refused = WHOLE.read_bytes(), tmp_path / "m.gguf", 0
    end = data.rindex(b"output_norm.weight")
    for at in [*range(0, 900, 11), *range(end - 1200, end, 23)]:
        path.write_bytes(data[:at] + b"\x7f" + data[at + 1 :])
        try:
            Checkpoint.open(path)
        except ModelError:
            refused += 1
    assert refused > 60


def test_a_missing_file_is_not_looked_for_on_the_hub():
    with pytest.raises(ModelError, match=r"models/m\.gguf doesn't exist"):
        prepare_bundle("models/m.gguf")


@pytest.fixture
def published(tmp_path, fake_hub, monkeypatch):
    """A repository of GGUF files. Gives the names of those that are downloaded, and for each one
    that is streamed, the bytes that are taken."""
    (source := tmp_path / "commit").mkdir()
    quantised(source, "Q4_0").rename(source / "m-Q4_K_M.gguf")
    split(source, "m-Q8_0")
    fake_hub(source)
    asked = SimpleNamespace(downloaded=[], streamed={})

    def download(name, revision, allow_patterns):
        (folder := hub.snapshots_of(name) / revision).mkdir(parents=True, exist_ok=True)
        asked.downloaded += [shutil.copy(source / each, folder) and each for each in allow_patterns]
        return folder

    def stream(method, url, **_):
        def chunks(size):
            with (source / (name := url.rpartition("/")[2])).open("rb") as file:
                while chunk := file.read(size):
                    asked.streamed[name] = file.tell()
                    yield chunk

        return Mock(__enter__=lambda _: Mock(iter_bytes=chunks), __exit__=lambda *_: None)

    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.utils, "get_session", lambda: Mock(stream=stream))
    monkeypatch.setattr(huggingface_hub.utils, "hf_raise_for_status", lambda response: None)
    monkeypatch.setattr(hub, "_HEADER_STEP", 2048)
    return asked


def test_doctor_and_the_memory_check_read_only_headers_from_the_hub(published, capsys):
    assert main(["doctor", "some/model"]) == 0
    assert "GGUF: 100% Q4_0" in capsys.readouterr().out
    with pytest.raises(ModelError, match="not enough memory: some/model:Q8_0 takes"):
        prepare_bundle("some/model:Q8_0", memory=1000)
    assert not published.downloaded
    assert len(published.streamed) == 4 and max(published.streamed.values()) <= 8192


def test_only_the_tags_files_are_downloaded_and_they_then_serve_offline(published, monkeypatch):
    bundle = prepare_bundle("some/model:q8_0")
    assert published.downloaded == [f"m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert bundle.recipe.origin.revision == "commit"
    assert cached_models()["some/model:q8_0"].download.name == "models--some--model"
    monkeypatch.setattr(huggingface_hub, "model_info", Mock(side_effect=ConnectionError("away")))
    assert prepare_bundle("some/model:q8_0") == bundle
    assert prepare_bundle("some/model:Q8_0", precision="int4").recipe.origin.revision == "commit"
    with pytest.raises(ModelError, match="can't download some/model: away"):
        prepare_bundle("some/model:Q4_K_M")
