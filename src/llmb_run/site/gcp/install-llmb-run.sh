#!/bin/bash
# Installs llmb-run into the image. Arguments: its wheel, and the day whose packages to use.
set -euo pipefail
wheel=$1 as_of=$2 prefix=/opt/llmb-run

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y python3-dev python3-venv build-essential openmpi-bin libopenmpi-dev

tools=$(mktemp -d)
python3 -m venv "$tools"
"$tools/bin/pip" install 'uv>=0.9'
"$tools/bin/uv" venv --python /usr/bin/python3 "$prefix/venv"
# The image's driver is too old for CUDA 13, which torch's default build needs.
"$tools/bin/uv" pip install --python "$prefix/venv" --no-cache --compile-bytecode \
    --exclude-newer "$as_of" --torch-backend cu126 "${wheel}[train,mpi]"
ln -sf "$prefix/venv/bin/llmb-run" "$prefix/venv/bin/llmb-install" /usr/local/bin
rm -r "$tools"
