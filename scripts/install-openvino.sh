#!/bin/sh
# Installs OpenVINO GenAI and its exporter in an environment of their own. It runs neither.
# Usage: install-openvino.sh PYTHON FOLDER
set -eu
"$1" -m venv "$2/venv"
# Older releases of openvino-telemetry may lack the switch that benchmarks/peers/openvino.py sets.
"$2/venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    "openvino-genai==2026.4.*" "openvino-telemetry>=2026.5.1" "optimum-intel==2.4.*" "nncf==3.4.*" \
    "$(grep '^torch==' "$(dirname "$0")/../constraints.txt")"
# A text model needs no torchvision, whose usual build fails to import beside PyTorch's CPU build.
"$2/venv/bin/python" -m pip uninstall --quiet --disable-pip-version-check --yes torchvision
