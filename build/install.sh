#!/bin/sh
# An image's install steps, which also run outside one: install.sh cpu|gpu|load FOLDER
set -eu
unset PYTHONPATH # pip would take the packages there for installed
cd "$(dirname "$0")/.."
pip="$2/bin/python -m pip install --quiet --no-cache-dir --disable-pip-version-check"
python3 -m venv "$2"
case $1 in
cpu) $pip --constraint constraints.txt '.[triton]' ;;
load) $pip --constraint constraints.txt '.[load]' ;;
gpu) # Triton itself comes with NVIDIA's image.
    tensorrt=$(sed -n 's/^tensorrt_cu13_bindings==//p' constraints.txt)
    $pip --constraint constraints.txt '.[gpu]' "tensorrt-cu13==$tensorrt" ;;
*) echo "install.sh: $1 is not cpu, gpu or load" >&2 && exit 2 ;;
esac
[ "$1" = load ] || "$2/bin/python" -c 'import numpy; assert numpy.__version__ < "2", "Triton needs NumPy 1"'
