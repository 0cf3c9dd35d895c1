"""OpenVINO GenAI, as `make peers` installs it, on its own int8 exports of the same checkpoints."""

import shutil
import sys
from pathlib import Path

from benchmarks.launch import TOOLS
from benchmarks.peers.llama import run
from remask.loading.models import pinned
from remask_export.checkpoint.checkpoint import Checkpoint

_HOME = TOOLS / "openvino"
# Importing OpenVINO or NNCF sends telemetry, so these are set before their Python starts.
_SILENT = ["OPENVINO_TELEMETRY_OPTOUT=1", "NNCF_CI=1", "DO_NOT_TRACK=1", "HF_HUB_OFFLINE=1"]


def _python() -> list[str]:
    """It is isolated, so that neither this folder nor `PYTHONPATH` can hide a package."""
    if not (path := _HOME / "venv" / "bin" / "python").exists():
        sys.exit(f"{path} is missing: run `make peers`")
    return ["env", *_SILENT, str(path), "-I"]


def exported(model: str, precision: str) -> Path:
    """Made once, by `optimum-cli`."""
    path = _HOME / "models" / f"{Path(model).name}-{precision}"
    if not path.exists():
        folder = Checkpoint.open(model, pinned(model, None)).weights.folder
        partial = path.with_name(f"{path.name}.partial")
        flags = "--model", folder, "--task=text-generation-with-past", "--weight-format", precision
        run(*_python(), _HOME / "venv/bin/optimum-cli", "export", "openvino", *flags, partial)
        # The exporter rewrites the tokenizer, and can change how it splits digits.
        shutil.copyfile(folder / "tokenizer.json", partial / "tokenizer.json")
        partial.rename(path)
    return path


def speculations(draft: Path | None) -> dict[str, list[str]]:
    """The settings to sweep, by name."""
    settings = {f"lookup 3, {n}": ["--ngram=3", f"--drafts={n}"] for n in (3, 7)}
    counts = (2, 3, 4, 5, 7) if draft else ()
    return settings | {f"draft {n}": [f"--draft-model={draft}", f"--drafts={n}"] for n in counts}


def server_command(model: Path, threads: int, slots: int, context: int) -> list[str]:
    """`context` is that of each slot."""
    server = Path(__file__).with_name("openvino_server.py")
    sizes = f"--threads={threads}", f"--tokens={slots * context}"
    return [*_python(), str(server), str(model), *sizes]
