"""What is cached for each model: its bundles, what was made of them, and its download."""

import re
import shutil
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from remask.bundle.bundle import WEIGHTS_FILE, open_intact
from remask.bundle.files import home, read_json, slug, unique_slug
from remask.errors import ModelError
from remask_export.checkpoint.hub import snapshots_of


@dataclass
class CachedModel:
    name: str = ""
    precisions: set[str] = field(default_factory=set)
    paths: list[Path] = field(default_factory=list)  # under `REMASK_HOME`

    @property
    def size(self) -> int:
        return sum(map(size_of, self.paths))

    @property
    def download(self) -> Path | None:
        """The checkpoint's folder in the hub's cache, which other programs share."""
        folder = snapshots_of(self.name).parent
        return folder if not Path(self.name).is_absolute() and folder.is_dir() else None

    def remove(self) -> None:
        for path in self.paths:
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def cached_models() -> dict[str, CachedModel]:
    """By hub id or folder. Adapters and heads that the user trained are no part of the cache."""
    packed: dict[str, list[Path]] = defaultdict(list)
    models: dict[str, CachedModel] = defaultdict(CachedModel)
    for index in home().glob("packed/*.json"):
        with suppress(ModelError):  # a damaged one goes when weights are next packed
            files = filter(Path.exists, [index, index.with_suffix("")])
            packed[read_json(index).get("source", "")] += files
    folders = [*home().glob("bundles/[!.]*"), *home().glob("heads/[!.]*")]
    for bundle in filter(None, (open_intact(folder, verify=False) for folder in folders)):
        name, precision = bundle.recipe.origin.model, bundle.recipe.precision
        model = models[name]
        found = [bundle.path, *packed[str(bundle.path / WEIGHTS_FILE)]]
        model.name, model.paths = name, list(dict.fromkeys([*model.paths, *found]))
        model.precisions.add(precision)
    for name, model in models.items():
        model.paths += _engines(unique_slug(name))
        # Release 0.1 named engines without the model's owner, so they may be a namesake's.
        if sum(slug(other) == slug(name) for other in models) == 1:
            model.paths += _engines(slug(name))
    return dict(sorted(models.items()))


def _engines(prefix: str) -> list[Path]:
    """A model's TensorRT engines and the files beside them: PREFIX-PRECISION-DIGEST.*"""
    name = re.compile(rf"{re.escape(prefix)}-\w+-[0-9a-f]+\.\w+")
    return [path for path in home().glob("engines/*") if name.fullmatch(path.name)]


def size_of(path: Path) -> int:
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(each.stat().st_size for each in files if each.is_file() and not each.is_symlink())
