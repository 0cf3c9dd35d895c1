"""llama.cpp's own programs, as `make peers` builds them, on GGUF files of the same checkpoints."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.launch import TOOLS
from remask.loading.models import pinned
from remask_export.checkpoint.checkpoint import Checkpoint

BUILD = TOOLS / "llama.cpp"
QUANTISATIONS = {"int8": "Q8_0", "int4": "Q4_0"}


def program(name: str) -> Path:
    if not (path := BUILD / "build" / "bin" / name).exists():
        sys.exit(f"{path} is missing: run `make peers`")
    return path


def gguf(model: str, kind: str, *flags: str) -> Path:
    """Made once, by llama.cpp's converter with any `flags`, and its quantiser."""
    whole, path = (BUILD / "models" / f"{Path(model).name}-{k}.gguf" for k in ("BF16", kind))
    whole.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    if not whole.exists():
        folder = Checkpoint.open(model, pinned(model, None)).weights.folder
        converter = BUILD / "source" / "convert_hf_to_gguf.py"
        run(sys.executable, converter, folder, "--outtype", "bf16", "--outfile", partial, *flags)
        partial.rename(whole)
    if not path.exists():
        run(program("llama-quantize"), whole, partial, kind)
        partial.rename(path)
    return path


def run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")


def speculations(draft: Path | None) -> dict[str, list[str]]:
    """The settings to sweep, by name."""
    lookup = ["--spec-ngram-simple-size-n", "3", "--spec-ngram-simple-size-m", "8"]
    hashed = ["--spec-ngram-mod-n-match", "8", "--spec-ngram-mod-n-min", "2"]
    settings = {
        "ngram-simple 3, 8": ["--spec-type", "ngram-simple", *lookup],
        "ngram-mod 8, 2, 16": ["--spec-type", "ngram-mod", *hashed, "--spec-ngram-mod-n-max", "16"],
    }
    if not draft:
        return settings | {"ngram-simple 12, 48": ["--spec-type", "ngram-simple"]}
    for most, least in ((2, 0), (3, 0), (7, 0.5), (7, 0.75)):
        flags = ["-md", str(draft), "--spec-draft-n-max", str(most)]
        flags += ["--spec-draft-p-min", str(least)]
        settings[f"draft {most}, p {least}"] = ["--spec-type", "draft-simple", *flags]
    both = ["--spec-type", "ngram-mod,draft-simple", *hashed, "--spec-ngram-mod-n-max", "15"]
    return settings | {"ngram-mod and draft 3": [*both, "-md", str(draft)]}


def server_command(
    model: Path, threads: int, slots: int, context: int, build: Sequence[str] = ()
) -> list[str]:
    """`context` is that of each slot. Another `build` is a program, and flags that come last."""
    sizes = {"-np": slots, "-c": slots * context, "-t": threads, "-tb": threads}
    flags = [str(word) for pair in sizes.items() for word in pair]
    server, *own = build or (str(program("llama-server")), "--cache-ram", "0", "-td", str(threads))
    return [server, "-m", str(model), *flags, *own]
