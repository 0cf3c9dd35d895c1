#!/bin/sh
# Prints the path of a Python that Triton can embed: 3.11 or 3.12, with its shared library and
# venv. If the machine has none, one is fetched into .tools. Set PYTHON to try that one first.
set -eu
tools=$PWD/.tools

offer() {
    for python in "$@"; do
        if "$python" - 2>/dev/null <<'EOF'
import ensurepip, os, sys, sysconfig

version = "%d.%d" % sys.version_info[:2]
folders = (sysconfig.get_config_var("LIBDIR") or "", os.path.join(sys.base_prefix, "lib"))
shared = any(os.path.exists(f"{folder}/libpython{version}.so.1.0") for folder in folders)
assert version in ("3.11", "3.12") and (shared or sys.platform != "linux")
print(os.path.realpath(sys.executable))
EOF
        then
            exit 0
        fi
    done
}

offer ${PYTHON:+"$PYTHON"} python3.11 python3.12 python3 "$tools"/python/bin/python3 \
    "$tools"/uv-python/*/bin/python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[12]*/bin/python3

echo "Found no Python 3.11 or 3.12 with a shared library: fetching one into .tools" >&2
for conda in micromamba mamba conda; do
    if command -v $conda >/dev/null; then
        $conda create -q -y -p "$tools/python" --override-channels -c conda-forge python=3.12 >&2 ||
            continue
        offer "$tools/python/bin/python3"
    fi
done

uv=$(command -v uv) || {
    uv=$tools/uv/bin/uv
    python3 -m pip install --quiet --upgrade --target "$tools/uv" uv >&2 || true
}
UV_PYTHON_INSTALL_DIR=$tools/uv-python "$uv" python install --no-bin 3.12 >&2 || true
offer "$tools"/uv-python/*/bin/python3

echo "Couldn't fetch Python. Install 3.12 with its venv and libpython packages, or uv." >&2
exit 1
