"""Opens a GGUF model. Its small files are written to a folder, and read as any checkpoint's are."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from remask.bundle.bundle import Vocabulary
from remask.errors import ModelError
from remask.models.architecture import Architecture
from remask_export.checkpoint.detect import Recognised
from remask_export.checkpoint.gguf.architectures import config_of
from remask_export.checkpoint.gguf.header import read_shards
from remask_export.checkpoint.gguf.tensors import as_checkpoint
from remask_export.checkpoint.gguf.tokenizer import Tokenizer
from remask_export.checkpoint.vocabulary import read_vocabulary
from remask_export.checkpoint.weights import Weights


class GgufModel:
    def __init__(self, first_file: Path) -> None:
        self._path = first_file
        with self._explaining():
            self._metadata, self._tensors = read_shards(first_file)
            self._config = config_of(self._metadata, self._tensors)
            self._tokenizer = Tokenizer(self._metadata)

    def recognise(self, inspect: Callable[[Path], Recognised]) -> Recognised:
        """The header also shows whether the model has the right tensors."""
        with _folder_with({"config.json": self._config}) as folder:
            recognised = inspect(folder)
        self._weights(recognised, recognised.architecture)
        return recognised

    def read(self, recognised: Recognised) -> tuple[Weights, Vocabulary]:
        with self._explaining():
            files = {
                "tokenizer.json": self._tokenizer.contents(),
                "tokenizer_config.json": self._tokenizer.settings(),
            }
            config = {"eos_token_id": self._tokenizer.stop_ids(), **recognised.config}
        with _folder_with(files) as folder:
            try:
                vocabulary = read_vocabulary(folder, recognised._replace(config=config))
            except ModelError as error:
                raise ModelError(f"can't use the tokenizer in {self._path.name}: {error}") from None
        return self._weights(recognised, self._with_rope(recognised.architecture)), vocabulary

    def _weights(self, recognised: Recognised, architecture: Architecture) -> Weights:
        with self._explaining():
            stored = as_checkpoint(self._metadata, self._tensors, self._config, recognised.family)
        return Weights(self._path, recognised.family, architecture, stored=stored)

    def _with_rope(self, architecture: Architecture) -> Architecture:
        """Llama 3's and Phi-3's scalings are stored as a divisor for each frequency, which is the
        form of longrope. Gemma 4's divisors are in its config already."""
        stored = (self._tensors.get(f"rope_{name}.weight") for name in ("freqs", "factors_short"))
        if not (tensor := next(filter(None, stored), None)) or "global_head_dim" in self._config:
            return architecture
        rope, divisors = architecture.rope, tensor.read()
        pairs = int(architecture.head_dim * rope.get("partial_rotary_factor", 1)) // 2
        if rope["rope_type"] != "default" or divisors.shape != (pairs,) or not divisors.min() > 0:
            raise ModelError(f"{tensor.name} is damaged, or can't go with {rope['rope_type']} rope")
        gain = f"{self._metadata['general.architecture']}.rope.scaling.attn_factor"
        scaling = {
            "short_factor": divisors.tolist(),
            "attention_factor": self._metadata.get(gain, 1),
        }
        return replace(architecture, rope=rope | scaling | {"rope_type": "longrope"})

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """A damaged header can have any value under any key."""
        try:
            yield
        except ModelError:
            raise
        except KeyError as error:
            raise ModelError(f"{self._path.name} lacks {error.args[0]}") from None
        except (TypeError, ValueError, ArithmeticError, IndexError, AttributeError) as error:
            raise ModelError(f"{self._path.name} has unusable metadata: {error}") from None


@contextmanager
def _folder_with(files: dict[str, Any]) -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        for name, contents in files.items():
            Path(folder, name).write_text(json.dumps(contents), encoding="utf-8")
        yield Path(folder)
