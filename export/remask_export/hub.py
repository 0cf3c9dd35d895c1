"""Downloads from the Hugging Face hub: settings first, and weights only if we can run them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from remask_export.draft_lora import CONFIG_FILE, TENSOR_FILE
from remask_export.errors import ModelError
from remask_export.recognition import LOOPED_MODEL_FILE, Recognised
from remask_export.weights import INDEX_FILE, shard_names

_TIMEOUT_SECONDS = 20
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    INDEX_FILE,
    LOOPED_MODEL_FILE,
]


def download(
    model: str, revision: str | None, inspect: Callable[[Path], Recognised]
) -> tuple[Path, Recognised]:
    """Return the snapshot's folder, which is named after its commit, and what `inspect` found."""
    # Imported here because a start from a cached bundle never needs it.
    import huggingface_hub as hub

    with _explaining(model, revision):
        try:
            # Asked first since it fails at once, where a download retries for half a minute.
            revision = hub.model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS).sha
            offline = False
        except Exception:
            cached = hub.try_to_load_from_cache(model, "config.json", revision=revision)
            if not isinstance(cached, str):
                raise
            offline = True

        def fetch(files: list[str]) -> Path:
            return Path(
                hub.snapshot_download(
                    model, revision=revision, allow_patterns=files, local_files_only=offline
                )
            )

        folder = fetch(_SMALL_FILES)
        recognised = inspect(folder)
        lora = recognised.family.draft_lora
        extras = [f"{lora}/{name}" for name in (CONFIG_FILE, TENSOR_FILE)] if lora else []
        return fetch([*shard_names(folder), *extras]), recognised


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
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(
            f"can't download {model}: {cause}. Check the network, or name a local folder"
        ) from None
