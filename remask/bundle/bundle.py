"""A bundle: the folder that a runtime loads. This module owns its format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from remask.bundle import legacy
from remask.bundle.files import is_intact, read_json, read_text
from remask.bundle.loras import DRAFT_ADAPTER, Lora, LowRank
from remask.errors import ModelError
from remask.models import models
from remask.models.architecture import Architecture, Head
from remask.models.families import Decoding
from remask.models.vision import VISIONS, Vision
from remask.program.ops import Program

FORMAT_VERSION = 3

MANIFEST_FILE = "manifest.json"
WEIGHTS_FILE = "denoiser.weights"
INDEX_FILE = "weights.json"  # each tensor's type, shape and offset in `WEIGHTS_FILE`
GRAPH_FILE = "denoiser.onnx"  # for other tools: a runtime traces the model itself
TOKENIZER_FILE = "tokenizer.json"
TEMPLATE_FILE = "chat_template.jinja"
TOOL_TEMPLATE_FILE = "tool_use.jinja"
PAIRS_FILE = "pairs.npy"
TOWER_FILE = "vision.onnx"  # from a tile's RGB `pixels`, [height, width, 3], to its `embeddings`
TOWER_WEIGHTS_FILE = "vision.weights"
FILES = {
    MANIFEST_FILE,
    WEIGHTS_FILE,
    INDEX_FILE,
    GRAPH_FILE,
    TOKENIZER_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    PAIRS_FILE,
    TOWER_FILE,
    TOWER_WEIGHTS_FILE,
}


@dataclass(frozen=True)
class Origin:
    model: str  # a hub id, or a folder's absolute path
    revision: str  # a hub commit, or a digest of the folder's file sizes and times
    fingerprint: str  # of the weights: what an adapter is matched by


@dataclass(frozen=True)
class Recipe:
    """All that a bundle's contents depend on, besides the exporter's version."""

    origin: Origin
    precision: str
    adapter: str | None  # the digest of its file
    named_family: str | None  # if the user named one
    wants_adapter: bool  # False leaves out even the checkpoint's own draft LoRA
    overrides: str | None = None  # of config.json, as JSON with sorted keys


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_json: str
    chat_template: str | None
    template_variables: dict[str, Any]  # `bos_token` and its like, and the family's options
    stop_ids: list[int]
    mask_id: int | None = None
    tool_template: str | None = None  # replaces `chat_template` in a chat with tools


class StoredTensor(NamedTuple):
    """A quantised matrix W is stored as several, such as `W.codes` and `W.scales`."""

    dtype: str  # as ONNX names it
    shape: Sequence[int]
    offset: int


@dataclass(frozen=True)
class Bundle:
    path: Path
    recipe: Recipe
    family: str
    architecture: Architecture
    decoding: Decoding
    masks: int  # the most that the adapter fills in a block; 0 without one
    stop_ids: list[int]
    template_variables: dict[str, Any]
    format_version: int  # of the files in `path`
    exporter_version: int
    target_fingerprint: str | None  # of a draft head's target, whose embedding and LM head it holds
    fp8_agreement: float | None  # the share of bf16's top tokens that its FP8 keeps
    passed_int8_cache: bool = False  # an int8 KV cache was measured to add little to its error
    vision: Vision | None = None  # if it reads images
    _legacy_index: dict[str, Any] | None = field(default=None, repr=False)
    # By name. They are served beside it, and are no part of its folder.
    loras: Mapping[str, Lora] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def is_at(path: str | Path) -> bool:
        folder = Path(path).expanduser()
        return (folder / MANIFEST_FILE).is_file() and not (folder / "config.json").exists()

    @classmethod
    def open(cls, path: str | Path, *, verify: bool = True) -> "Bundle":
        """Without `verify`, only the files' sizes are checked, and not their checksums."""
        folder = Path(path).expanduser().absolute()
        manifest = read_json(folder / MANIFEST_FILE)
        try:
            if manifest["format_version"] > FORMAT_VERSION:
                raise ModelError(f"{folder} was written by a newer Remask: upgrade to open it")
            for name, size in manifest["files"].items():
                if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                    raise ModelError(f"{folder / name} is missing or cut short: export it again")
            for name, expected in manifest.get("checksums", {}).items() if verify else ():
                if not is_intact(folder / name, expected):
                    raise ModelError(f"{folder / name} is damaged: export it again")
            recipe, decoding, index = manifest["recipe"], manifest["decoding"], None
            model, fields = manifest.get("model"), manifest["architecture"]
            if manifest["format_version"] < FORMAT_VERSION:
                graphs = [name for name in manifest["files"] if name.endswith(".onnx")]
                index = legacy.read_index(folder, graphs)
                model, fields = legacy.read_model(manifest, index)
            vision = manifest.get("vision")
            if model not in models():
                raise ModelError(f"{folder} has the model {model}: upgrade Remask to open it")
            return cls(
                folder,
                Recipe(**recipe | {"origin": Origin(**recipe["origin"])}),
                manifest["family"],
                models()[model](**fields),
                Decoding(**decoding | {"strategies": tuple(decoding["strategies"])}),
                manifest["masks"],
                manifest["stop_ids"],
                manifest["template_variables"],
                manifest["format_version"],
                manifest.get("exporter_version", 1),
                manifest.get("target_fingerprint"),
                manifest.get("fp8_agreement"),
                manifest.get("passed_int8_cache", False),
                VISIONS[vision.pop("name")](**vision) if vision else None,
                index,
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{folder / MANIFEST_FILE} is no bundle's manifest: {error}") from None

    @cached_property
    def index(self) -> dict[str, StoredTensor]:
        entries = self._legacy_index or read_json(self.path / INDEX_FILE)
        return {name: StoredTensor(*entry) for name, entry in entries.items()}

    @property
    def taps(self) -> Sequence[int]:
        """For a draft head, the layers of its target that it reads."""
        return self.architecture.tapped_layers if isinstance(self.architecture, Head) else ()

    def program(self, taps: Sequence[int] = ()) -> Program:
        """The forward pass, with its adapter. With `taps`, it gives a draft head's features too."""
        program = self._checked(self.architecture.trace(self.index, taps))
        return self.vision.applied_to(program) if self.vision else program

    def context_program(self) -> Program | None:
        """A draft head's second pass, which writes its KV cache from its target's features."""
        a = self.architecture
        return self._checked(a.context()) if isinstance(a, Head) else None

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """By name and in their stored types, memory-mapped and read-only."""
        data = np.memmap(self.path / WEIGHTS_FILE, mode="r")
        for name, (dtype, shape, offset) in self.index.items():
            yield name, np.ndarray(shape, ir.DataType[dtype].numpy(), data, offset)

    def tensor(self, name: str) -> np.ndarray:
        """With a mapping of its own, which ends with the array."""
        dtype, shape, offset = self.index[name]
        data = np.memmap(self.path / WEIGHTS_FILE, mode="r")
        return np.ndarray(shape, ir.DataType[dtype].numpy(), data, offset)

    def low_ranks(self) -> dict[str, dict[int, LowRank]]:
        """What the adapter and the LoRAs add to each matrix, by their numbers."""
        tensors, found = dict(self.tensors()), dict[str, dict[int, LowRank]]()
        for name in tensors:
            if name.startswith("adapter.") and name.endswith(".a"):
                own = LowRank(tensors[name], tensors[f"{name[:-2]}.b"])
                found[name[:-2].removeprefix("adapter.")] = {DRAFT_ADAPTER: own}
        for number, lora in enumerate(self.loras.values(), 1):
            for name, factors in lora.items():
                found.setdefault(name, {})[number] = factors
        return found

    def pairs(self) -> np.ndarray:
        """The adapter's counts of token pairs, or none."""
        return np.load(self.path / PAIRS_FILE) if self.masks else np.zeros((0, 3), np.int32)

    def vocabulary(self) -> Vocabulary:
        template, for_tools = self.path / TEMPLATE_FILE, self.path / TOOL_TEMPLATE_FILE
        return Vocabulary(
            read_text(self.path / TOKENIZER_FILE),
            read_text(template) if template.exists() else None,
            self.template_variables,
            self.stop_ids,
            self.decoding.mask_id,
            read_text(for_tools) if for_tools.exists() else None,
        )

    def _checked(self, program: Program) -> Program:
        for name in (*program.weights, *program.ropes):
            if not any(name + ending in self.index for ending in ("", ".codes", ".packed")):
                raise ModelError(f"can't load {self.path}: it lacks the weight {name}")
        return program


def open_intact(folder: Path, *, verify: bool = True) -> Bundle | None:
    try:
        return Bundle.open(folder, verify=verify)
    except ModelError:
        return None
