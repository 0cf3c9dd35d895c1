"""A cache that was damaged, as by a power cut or a full disk, is made again and never served."""

import os
import shutil
import subprocess

import pytest

from remask import Engine
from remask.bundle import files
from remask.bundle.bundle import Bundle
from remask.errors import ModelError
from remask.loading.models import prepare_bundle
from tests.files import edit_json
from tests.servers import REMASK


@pytest.fixture
def home(tmp_path, remask_home, monkeypatch):
    monkeypatch.setenv("REMASK_HOME", str(tmp_path / "home"))
    if (remask_home / "kernels").exists():
        shutil.copytree(remask_home / "kernels", tmp_path / "home" / "kernels")
    return tmp_path / "home"


def zero(path, share):
    """The end of a file. Its size and its time stay, as after a power cut."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(start := int(before.st_size * (1 - share)))
        file.write(bytes(before.st_size - start))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def answer(model, **options):
    with Engine.load(model, device="cpu", runtime="native", **options) as engine:
        return engine.generate("Hi", max_tokens=8, logprobs=True).logprobs


def test_each_cached_file_is_made_again(home, tiny_model, tiny_adapter):
    expected = answer(tiny_model, adapter=tiny_adapter)
    paths = [*home.glob("bundles/[!.]*/*"), *home.glob("packed/[!.]*")]
    assert len(paths) == 9
    for folder, name in [(path.parent, path.suffix or path.name) for path in paths]:
        # The packed files get new names with a new bundle.
        (path, *_) = sorted(folder.glob(f"*{name}")) or sorted(folder.glob("?" * 16))
        zero(path, 0.25)
        damaged = path.read_bytes()
        assert answer(tiny_model, adapter=tiny_adapter) == expected, path.name
        assert not path.exists() or path.read_bytes() != damaged


def test_a_cut_kernel_library_is_compiled_again(home, tiny_bundle, monkeypatch):
    monkeypatch.setenv("REMASK_CFLAGS", "-O0")
    shutil.rmtree(home / "kernels", ignore_errors=True)
    command = [REMASK, "generate", "Hi", f"--model={tiny_bundle.path}", "--runtime=native"]
    expected = subprocess.check_output([*command, "--max-tokens=4"])
    (library,) = home.glob("kernels/*.so")
    os.truncate(library, library.stat().st_size // 2)
    assert subprocess.check_output([*command, "--max-tokens=4"]) == expected


@pytest.mark.parametrize("name", ["denoiser.weights", "tokenizer.json", "manifest.json"])
def test_a_bundle_that_the_user_names_is_refused_and_can_be_exported_again(
    tmp_path, tiny_model, name
):
    folder = prepare_bundle(tiny_model, output=tmp_path / "out").path
    zero(folder / name, 0.01)
    with pytest.raises(ModelError, match=name):
        Engine.load(folder)
    assert prepare_bundle(tiny_model, output=folder) == Bundle.open(folder)


def test_a_zeroed_tokenizer_is_named_in_a_bundle_without_checksums(tmp_path, tiny_bundle):
    folder = shutil.copytree(tiny_bundle.path, tmp_path / "old")
    edit_json(folder / "manifest.json", checksums={})
    zero(folder / "tokenizer.json", 1)
    with pytest.raises(ModelError, match=r"tokenizer\.json is damaged"):
        Engine.load(folder)


def test_a_large_file_is_sampled_until_it_changes(home, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LARGE", 0)
    monkeypatch.setattr(files, "_SAMPLES", 2)
    (path := tmp_path / "large").write_bytes(b"x" * 2**21)
    expected, read, crc = files.checksum(path), [], files._crc
    monkeypatch.setattr(files, "_crc", lambda p, at: read.append(len(at)) or crc(p, at))
    assert files.is_intact(path, expected)
    assert read == [3]

    with path.open("r+b") as file:
        file.seek(200_000)  # between two samples
        file.write(b"y")
    os.utime(path, ns=(1, 1))
    assert not files.is_intact(path, expected)


def test_files_reach_the_disk_before_their_name_does(tmp_path, monkeypatch):
    (source := tmp_path / "partial").mkdir()
    (source / "file").touch()
    synced, target = [], tmp_path / "whole"
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd), target.exists())))
    files.move_durably(source, target)
    expected = [(target / "file", False), (target, False), (tmp_path, True)]
    assert [(s.st_ino, moved) for s, moved in synced] == [(p.stat().st_ino, m) for p, m in expected]
