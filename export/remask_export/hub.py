"""Downloads from the Hugging Face hub: settings first, and weights only if we can run them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from remask_export.draft_lora import CONFIG_FILE, TENSOR_FILE
from remask_export.errors import ModelError
from remask_export.file_list import LORA_FILE, check_files
from remask_export.quantised_checkpoints import MODELOPT_FILE
from remask_export.recognition import LOOPED_MODEL_FILE, Recognised
from remask_export.stored_tensors import INDEX_FILE, shard_names

OWN_ADAPTER_FILE = "denoiser/adapter.safetensors"  # which a fine-tuned checkpoint can have

_TIMEOUT_SECONDS = 20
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
    INDEX_FILE,
    LOOPED_MODEL_FILE,
    LORA_FILE,
    MODELOPT_FILE,
]

# Sees the bytes that are still to be downloaded, by the folder that they go to.
VetDownload = Callable[[Recognised, Mapping[Path, int]], None]


def download(
    model: str,
    revision: str | None,
    inspect: Callable[[Path], Recognised],
    vet_download: VetDownload,
) -> tuple[Path, Recognised]:
    """Return the snapshot's folder, which is named after its commit, and what `inspect` found."""
    # Imported here because a start from a cached bundle never needs it.
    import huggingface_hub as hub

    with _explaining(model, revision):
        try:
            # Asked first since it fails at once, where a download retries for half a minute.
            info = hub.model_info(
                model, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=True
            )
            sizes = {
                each.rfilename: each.size or 0 for each in getattr(info, "siblings", None) or ()
            }
            revision = info.sha
        except Exception:
            if not (cached := _cached_snapshot(model, revision)):
                raise
            recognised = inspect(cached)
            vet_download(recognised, {})
            return cached, recognised

        def fetch(files: list[str]) -> Path:
            return Path(hub.snapshot_download(model, revision=revision, allow_patterns=files))

        folder = fetch(_SMALL_FILES)
        check_files(model, sizes, folder)
        recognised = inspect(folder)
        lora = recognised.family.draft_lora
        extras = [f"{lora}/{name}" for name in (CONFIG_FILE, TENSOR_FILE)] if lora else []
        wanted = [*shard_names(folder), *extras, OWN_ADAPTER_FILE]
        missing = sum(sizes.get(name, 0) for name in wanted if not (folder / name).exists())
        vet_download(recognised, {Path(hub.constants.HF_HUB_CACHE): missing})
        return fetch(wanted), recognised


def snapshots_of(model: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *model.split("/")]), "snapshots")


def _cached_snapshot(model: str, revision: str | None) -> Path | None:
    """A download by its commit leaves no record of a branch, so `main` may be the newest one."""
    import huggingface_hub as hub

    if isinstance(
        config := hub.try_to_load_from_cache(model, "config.json", revision=revision), str
    ):
        return Path(config).parent
    configs = snapshots_of(model).glob("*/config.json") if revision is None else ()
    return max(
        (path.parent for path in configs), key=lambda path: path.stat().st_mtime, default=None
    )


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
