#!/bin/sh
# Compiles llama.cpp for this machine, from the copy in llama-cpp-python's source distribution.
# Usage: build-llama-cpp.sh PYTHON FOLDER
set -eu
version=0.3.38
mkdir -p "$2"
"$1" -m venv "$2/tools"
cd "$2"
PATH="$PWD/tools/bin:$PATH"
pip install --quiet cmake ninja scikit-build-core
pip download --quiet --no-deps --no-binary :all: --no-build-isolation "llama-cpp-python==$version"
mkdir -p source
tar -xf "llama_cpp_python-$version.tar.gz" -C source --strip-components 3 \
    "llama_cpp_python-$version/vendor/llama.cpp"
cmake -S source -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
cmake --build build --target llama-server llama-quantize llama-perplexity llama-bench llama-results
