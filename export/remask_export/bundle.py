"""A bundle: the folder that a runtime loads. This module owns its format."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir
from filelock import FileLock

from remask_export.adapter import Adapter
from remask_export.architecture import Architecture
from remask_export.builder import weights_of
from remask_export.checkpoint import Checkpoint, Origin
from remask_export.checksums import checksum, is_intact
from remask_export.draft_lora import read_draft_lora
from remask_export.errors import ModelError
from remask_export.families import Decoding
from remask_export.files import move_durably, read_json, read_text
from remask_export.graph import GRAPH_FILE, WEIGHTS_FILE, build_graph
from remask_export.linear import PRECISIONS
from remask_export.vocabulary import Vocabulary
from remask_export.weights_writer import WeightsWriter

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# Raise this whenever the same recipe gives other bytes, so that cached bundles are exported again.
# tests/export/test_versions.py fails until you do.
EXPORTER_VERSION = 7

MANIFEST_FILE = "manifest.json"
CONTEXT_GRAPH_FILE = "context.onnx"  # only a draft head has it
_TOKENIZER_FILE = "tokenizer.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOOL_TEMPLATE_FILE = "tool_use.jinja"
_PAIRS_FILE = "pairs.npy"


@dataclass(frozen=True)
class Fp8Plan:
    in_bf16: frozenset[str] = frozenset()  # matrices that are too sensitive, such as layers.0.qkv
    agreement: float | None = None  # the share of bf16's top tokens that FP8 then keeps


# Runs the model, which this package can't. With a result that is no plan, every matrix goes to FP8.
Calibrate = Callable[[], Fp8Plan | Mapping[str, float]]


@dataclass(frozen=True)
class Recipe:
    """All that a bundle's contents depend on, besides the exporter's version."""

    origin: Origin
    precision: str
    adapter: str | None  # the digest of its file
    named_family: str | None  # if the user named one
    wants_adapter: bool  # False leaves out even the checkpoint's own draft LoRA
    overrides: str | None = None  # of config.json, as JSON with sorted keys

    def stored(self) -> dict[str, Any]:
        """For the manifest, which names overrides only if there are any."""
        return {key: value for key, value in asdict(self).items() if value or key != "overrides"}


@dataclass(frozen=True)
class Bundle:
    FILES: ClassVar = {
        MANIFEST_FILE,
        GRAPH_FILE,
        WEIGHTS_FILE,
        _TOKENIZER_FILE,
        _TEMPLATE_FILE,
        _TOOL_TEMPLATE_FILE,
        _PAIRS_FILE,
    }

    path: Path
    recipe: Recipe
    family: str
    architecture: Architecture
    decoding: Decoding
    masks: int  # the most that the adapter fills in a block; 0 without one
    stop_ids: list[int]
    template_variables: dict[str, Any]
    format_version: int = FORMAT_VERSION  # of the files in `path`
    exporter_version: int = EXPORTER_VERSION
    # A draft head reads these layers of one target, whose embedding and LM head it holds.
    taps: tuple[int, ...] = ()
    target_fingerprint: str | None = None
    fp8_agreement: float | None = None  # see `Fp8Plan`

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
            recipe, decoding = manifest["recipe"], manifest["decoding"]
            return cls(
                folder,
                Recipe(**recipe | {"origin": Origin(**recipe["origin"])}),
                manifest["family"],
                Architecture(**manifest["architecture"]),
                Decoding(**decoding | {"strategies": tuple(decoding["strategies"])}),
                manifest["masks"],
                manifest["stop_ids"],
                manifest["template_variables"],
                manifest["format_version"],
                manifest.get("exporter_version", 1),
                tuple(manifest.get("taps", ())),
                manifest.get("target_fingerprint"),
                manifest.get("fp8_agreement"),
            )
        except (KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{folder / MANIFEST_FILE} is no bundle's manifest: {error}") from None

    def graph(self) -> ir.Model:
        """The ONNX graph in the current format. Its weights stay in their file.

        Format 1 has the same weights under a graph without a paged cache. It is migrated here, in
        memory, so that nothing is written or copied and the folder still opens in Remask 0.1.
        """
        stored = self._stored_graph()
        if self.format_version == FORMAT_VERSION:
            return stored
        try:
            return build_graph(self.architecture, self.recipe.precision, weights_of(stored))
        except KeyError as error:
            raise ModelError(f"can't load {self.path}: its graph lacks {error}") from None

    def context_graph(self) -> ir.Model:
        """A draft head's second graph, which writes its context to the KV cache."""
        return self._stored_graph(CONTEXT_GRAPH_FILE)

    def weights(self) -> Iterator[tuple[str, np.ndarray]]:
        """The weights and scales by name, one at a time. Floats have the precision's type."""
        is_fp32 = PRECISIONS[self.recipe.precision].dtype == ir.DataType.FLOAT
        for name, tensor in self._stored_weights().items():
            is_narrow = is_fp32 and tensor.dtype.bitwidth == 16
            array = tensor.numpy().astype(np.float32) if is_narrow else tensor.numpy().copy()
            if isinstance(tensor, ir.ExternalTensor):
                tensor.release()
            yield name, array

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """The same values as `weights`, but in their stored types, memory-mapped and read-only."""
        data = None  # mapped once, since each mapping holds a file descriptor
        for name, tensor in self._stored_weights().items():
            if not isinstance(tensor, ir.ExternalTensor):
                yield name, tensor.numpy()
                continue
            if data is None:
                data = np.memmap(self.path / WEIGHTS_FILE, mode="r")
            shape, dtype = tensor.shape.numpy(), tensor.dtype.numpy()
            yield name, np.ndarray(shape, dtype, data, tensor.offset or 0)

    def pairs(self) -> np.ndarray:
        """The adapter's counts of token pairs, or none."""
        return np.load(self.path / _PAIRS_FILE) if self.masks else np.zeros((0, 3), np.int32)

    def vocabulary(self) -> Vocabulary:
        template, for_tools = self.path / _TEMPLATE_FILE, self.path / _TOOL_TEMPLATE_FILE
        return Vocabulary(
            read_text(self.path / _TOKENIZER_FILE),
            read_text(template) if template.exists() else None,
            self.template_variables,
            self.stop_ids,
            self.decoding.mask_id,
            read_text(for_tools) if for_tools.exists() else None,
        )

    def _stored_weights(self) -> dict[str, ir.TensorProtocol]:
        of_context = weights_of(self.context_graph()) if self.taps else {}
        return weights_of(self._stored_graph()) | of_context

    def _stored_graph(self, file: str = GRAPH_FILE) -> ir.Model:
        try:
            return ir.load(self.path / file)
        except Exception as error:  # protobuf's, or the system's
            raise ModelError(f"can't load {self.path}: {error}") from None


def write_bundle(
    folder: Path,
    recipe: Recipe,
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    calibrate: Calibrate,
) -> Bundle:
    return write_once(
        folder,
        recipe,
        lambda staging: _write_files(staging, recipe, checkpoint, adapter, calibrate),
    )


def write_once(folder: Path, recipe: Recipe, write_files: Callable[[Path], None]) -> Bundle:
    """Write under a lock, and move into place when whole. A bundle that is up to date is kept."""
    staging = folder.with_name(f".{folder.name}.partial")
    try:
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            found = open_intact(folder)
            if found and (found.recipe, found.exporter_version) == (recipe, EXPORTER_VERSION):
                return found
            if not found and (folder / WEIGHTS_FILE).exists():
                log.warning("%s is damaged, so it is exported again", folder)
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            try:
                write_files(staging)
                if folder.exists():
                    shutil.rmtree(folder)
                move_durably(staging, folder)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
            return Bundle.open(folder)
    except OSError as error:
        raise ModelError(f"can't write the bundle {folder}: {error.strerror or error}") from None


def open_intact(folder: Path, *, verify: bool = True) -> Bundle | None:
    try:
        return Bundle.open(folder, verify=verify)
    except ModelError:
        return None


def _write_files(
    folder: Path,
    recipe: Recipe,
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    calibrate: Calibrate,
) -> None:
    vocabulary = checkpoint.vocabulary
    tensors = adapter.read(checkpoint.architecture) if adapter else {}
    if recipe.wants_adapter and checkpoint.draft_lora:
        tensors = read_draft_lora(checkpoint.draft_lora, checkpoint.family, checkpoint.architecture)
    found = calibrate() if recipe.precision == "fp8" else None
    plan = found if isinstance(found, Fp8Plan) else Fp8Plan()
    with (folder / WEIGHTS_FILE).open("wb") as file:
        writer = WeightsWriter(file, checkpoint, tensors, recipe.precision, plan.in_bf16)
        graph = build_graph(checkpoint.architecture, recipe.precision, writer)
    ir.save(graph, folder / GRAPH_FILE)
    (folder / _TOKENIZER_FILE).write_text(vocabulary.tokenizer_json, encoding="utf-8")
    if vocabulary.chat_template:
        (folder / _TEMPLATE_FILE).write_text(vocabulary.chat_template, encoding="utf-8")
    if vocabulary.tool_template:
        (folder / _TOOL_TEMPLATE_FILE).write_text(vocabulary.tool_template, encoding="utf-8")
    if adapter:
        np.save(folder / _PAIRS_FILE, adapter.pairs())
    quality = {} if plan.agreement is None else {"fp8_agreement": plan.agreement}
    write_manifest(folder, recipe, checkpoint, adapter.masks if adapter else 0, quality)


def write_manifest(
    folder: Path, recipe: Recipe, checkpoint: Checkpoint, masks: int, extra: Mapping[str, Any]
) -> None:
    """Last, since it lists the folder's files."""
    vocabulary, files = checkpoint.vocabulary, sorted(folder.iterdir())
    manifest = {
        "format_version": FORMAT_VERSION,
        "exporter_version": EXPORTER_VERSION,
        "recipe": recipe.stored(),
        "family": checkpoint.family.name,
        "architecture": asdict(checkpoint.architecture),
        "decoding": asdict(checkpoint.decoding),
        "masks": masks,
        "stop_ids": vocabulary.stop_ids,
        "template_variables": vocabulary.template_variables,
        **extra,
        "files": {path.name: path.stat().st_size for path in files},
        "checksums": {path.name: checksum(path) for path in files},
    }
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
