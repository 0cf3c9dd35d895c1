"""Downloads from the Hugging Face hub: settings first, and weights only if we can run them."""

import glob
import logging
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import TypeVar

from remask.bundle.files import read_json
from remask.errors import ModelError
from remask_export.checkpoint.detect import LOOPED_MODEL_FILE, Recognised
from remask_export.checkpoint.gguf.names import choose, has_only_gguf, shards_of
from remask_export.checkpoint.peft import CONFIG_FILE, TENSOR_FILE
from remask_export.checkpoint.quantised import MODELOPT_FILE
from remask_export.checkpoint.tensors import INDEX_FILE, shard_names

log = logging.getLogger(__name__)

T = TypeVar("T")

OWN_ADAPTER_FILE = "denoiser/adapter.safetensors"  # which a fine-tuned checkpoint can have

_TIMEOUT_SECONDS = 20
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_SECONDS = (1, 2, 4, 8, 16, 32)
_LONGEST_RETRY_SECONDS = 300  # that a Retry-After header can ask for
_HEADER_STEP, _LONGEST_HEADER = 4 << 20, 64 << 20  # bytes. Gemma 4's GGUF header has 16 MB
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "preprocessor_config.json",
    "processor_config.json",
    INDEX_FILE,
    LOOPED_MODEL_FILE,
    CONFIG_FILE,
    MODELOPT_FILE,
]

# Sees the bytes that are still to be downloaded, by the folder that they go to.
VetDownload = Callable[[Recognised, Mapping[Path, int]], None]


def download(
    model: str,
    revision: str | None,
    inspect: Callable[[Path], Recognised],
    vet_download: VetDownload,
) -> tuple[Path, Recognised, str]:
    """Return the snapshot's folder or first GGUF file, what `inspect` found, and the commit.

    `model` is owner/name, or owner/name:TAG for one of a repository's GGUF models.
    """
    # Imported here because a start from a cached bundle never needs it.
    import huggingface_hub as hub

    model, _, tag = model.partition(":")
    with _explaining(model, revision):
        # Asked first since it fails at once offline, where a download retries for half a minute.
        ask = partial(
            hub.model_info, model, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=True
        )
        cached = (not tag and cached_snapshot(model, revision)) or _cached_gguf(
            model, revision, tag
        )
        try:
            info = ask() if cached else _retrying(ask)
        except Exception:
            if not cached:
                raise
            recognised = inspect(cached)
            vet_download(recognised, {})
            return cached, recognised, cached.relative_to(snapshots_of(model)).parts[0]
        sizes = {each.rfilename: each.size or 0 for each in getattr(info, "siblings", None) or ()}

        def fetch(files: list[str]) -> Path:
            get = partial(hub.snapshot_download, model, revision=info.sha, allow_patterns=files)
            return Path(_retrying(get))

        commit, cache = str(info.sha), Path(hub.constants.HF_HUB_CACHE)
        if tag or has_only_gguf(sizes):
            names = shards_of(choose(model, sizes, tag))
            if absent := [name for name in names if name not in sizes]:
                raise ModelError(f"{model} lacks {absent[0]}, which is a part of the model")
            folder = snapshots_of(model) / commit
            missing = sum(sizes[name] for name in names if not (folder / name).exists())
            if missing:
                with TemporaryDirectory() as scratch:
                    for name in names:
                        url = hub.hf_hub_url(model, name, revision=commit)
                        _retrying(partial(_fetch_header, url, Path(scratch, name), sizes[name]))
                    vet_download(inspect(Path(scratch, names[0])), {cache: missing})
                folder = fetch([glob.escape(name) for name in names])
            vet_download(recognised := inspect(folder / names[0]), {})
            return folder / names[0], recognised, commit
        folder = fetch(_SMALL_FILES)
        check_files(model, sizes, folder)
        recognised = inspect(folder)
        lora = recognised.family.draft_lora
        extras = [f"{lora}/{name}" for name in (CONFIG_FILE, TENSOR_FILE)] if lora else []
        extras.append(OWN_ADAPTER_FILE)
        wanted = [*extras, *shard_names(folder)]
        missing = sum(sizes.get(name, 0) for name in wanted if not (folder / name).exists())
        vet_download(recognised, {cache: missing})
        if present := [name for name in extras if name in sizes]:
            fetch(present)  # first, so that a snapshot with all of its shards is complete
        return fetch(shard_names(folder)), recognised, commit


def download_lora(name: str) -> Path:
    """The folder of a repository's PEFT files. Offline, an earlier download is used."""
    import huggingface_hub as hub

    get = partial(hub.snapshot_download, name, allow_patterns=[CONFIG_FILE, TENSOR_FILE])
    with _explaining(name, None):
        return Path(_retrying(get))


def _fetch_header(url: str, path: Path, size: int) -> None:
    """Write a sparse file of a GGUF file's size, which has its header but none of its weights."""
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    from remask_export.checkpoint.gguf.header import CutShort, read_header

    path.parent.mkdir(parents=True, exist_ok=True)
    stream = partial(get_session().stream, follow_redirects=True, timeout=_TIMEOUT_SECONDS)
    with stream("GET", url, headers=build_hf_headers()) as response, path.open("wb", 0) as file:
        hf_raise_for_status(response)
        for chunk in islice(response.iter_bytes(_HEADER_STEP), _LONGEST_HEADER // _HEADER_STEP):
            file.write(chunk)
            with suppress(CutShort):
                read_header(path)
                file.truncate(size)
                return


def snapshots_of(model: str) -> Path:
    from huggingface_hub import constants

    parts = model.partition(":")[0].split("/")
    return Path(constants.HF_HUB_CACHE, "--".join(["models", *parts]), "snapshots")


def cached_snapshot(model: str, revision: str | None) -> Path | None:
    """One that has all of its weights.

    A download by its commit leaves no record of a branch, so `main` may be the newest one.
    """
    import huggingface_hub as hub

    configs = list(snapshots_of(model).glob("*/config.json")) if revision is None else []
    configs.sort(key=lambda path: path.parent.stat().st_mtime, reverse=True)
    if isinstance(
        recorded := hub.try_to_load_from_cache(model, "config.json", revision=revision), str
    ):
        configs.insert(0, Path(recorded))
    for folder in (config.parent for config in configs):
        if all((folder / name).exists() for name in shard_names(folder)):
            return folder
    return None


def _cached_gguf(model: str, revision: str | None, tag: str) -> Path | None:
    """The first file, in the newest snapshot that has all of the model's files."""
    folders = [each for each in snapshots_of(model).glob("*") if revision in (None, each.name)]
    for folder in sorted(folders, key=lambda path: path.stat().st_mtime, reverse=True):
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        with suppress(ModelError):
            if set(names := shards_of(choose(model, files, tag))) <= set(files):
                return folder / names[0]
    return None


def _retrying(request: Callable[[], T]) -> T:
    """The library retries the download of a file, but not its calls to the hub's API."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            response = getattr(error, "response", None)
            if response is None or response.status_code not in _BUSY_STATUSES:
                raise
            if (asked := response.headers.get("Retry-After", "")).isdecimal():
                seconds = min(int(asked), _LONGEST_RETRY_SECONDS)
            log.warning("The hub answered %d: trying again in %d s", response.status_code, seconds)
            time.sleep(seconds)
    return request()


@contextmanager
def _explaining(model: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except ModelError:
        raise
    except errors.HFValidationError:
        raise ModelError(f"{model} is neither a folder nor a hub id such as owner/name") from None
    except errors.GatedRepoError:
        raise ModelError(
            f"{model} is gated: accept its terms at https://huggingface.co/{model} and set HF_TOKEN"
        ) from None
    except errors.RevisionNotFoundError:
        raise ModelError(f"{model} has no revision {revision}") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{model} is neither a folder nor a model on the hub (if it is private, set HF_TOKEN)"
        ) from None
    except Exception as error:  # the hub's HTTP library changes between its releases
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (400, 401, 403, 404, 410):
            at = f" at the revision {revision}" if revision else ""
            raise ModelError(
                f"{model} is no folder, and the hub doesn't serve it{at} (status {status}): "
                "check the spelling. If the model is private or gated, set HF_TOKEN"
            ) from None
        if isinstance(error, errors.OfflineModeIsEnabled):
            raise ModelError(
                f"{model} is neither a folder nor in the cache, and HF_HUB_OFFLINE is set"
            ) from None
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"can't download {model}: {cause}. Check the network, or name a local folder"
        ) from None


def check_files(model: str, files: Collection[str], small_files: Path) -> None:
    """Refuse a repository or a folder that is no checkpoint, and say what it is.

    `files` are relative paths, and `small_files` is a folder with the JSON ones at the top.
    """
    top = [name for name in files if "/" not in name]
    has_weights = any(
        name.endswith(".safetensors") and not name.startswith("adapter") for name in top
    )
    if "config.json" in top and has_weights:
        return
    if CONFIG_FILE in top:
        base = (
            read_json(small_files / CONFIG_FILE).get("base_model_name_or_path") or "its base model"
        )
        raise ModelError(
            f"{model} is a LoRA without its base: serve {base} with --lora-modules NAME={model}"
        )
    inner = sorted(
        str(PurePosixPath(name).parent) for name in files if name.endswith("/config.json")
    )
    if inner and "config.json" not in top:
        remedy = f"name {Path(model, inner[0])}"
        if not Path(model).is_dir():
            command = f"hf download {model} --include '{inner[0]}/*' --local-dir DIR"
            remedy = f"run `{command}`, and name DIR/{inner[0]}"
        raise ModelError(
            f"{model} has its model in a sub-folder ({', '.join(inner[:5])}): {remedy}"
        )
    if any(name.endswith((".bin", ".pt", ".pth")) for name in top) and not has_weights:
        raise ModelError(
            f"{model} is not in safetensors format, and pickled .bin and .pt files are never "
            "read: convert it, or name a copy that is"
        )
