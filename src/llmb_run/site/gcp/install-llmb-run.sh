#!/bin/bash
# Installs llmb-run into the image. Arguments: its wheel, and the cutoff date for package versions.
set -euo pipefail
wheel=$1 as_of=$2 prefix=/opt/llmb-run

export DEBIAN_FRONTEND=noninteractive
apt-get update
apt-get install -y python3-dev python3-venv build-essential openmpi-bin libopenmpi-dev

tools=$(mktemp -d)
python3 -m venv "$tools"
"$tools/bin/pip" install 'uv>=0.9'
"$tools/bin/uv" venv --python /usr/bin/python3 "$prefix/venv"
uv_install=("$tools/bin/uv" pip install --python "$prefix/venv" --no-cache --compile-bytecode)

# The image's driver is too old for CUDA 13, and this is the last torch that is built for CUDA 12.
# It is installed first and separately, since --exclude-newer hides the undated files of PyTorch's index.
torch='torch==2.14.*'
"${uv_install[@]}" --torch-backend cu126 "$torch"
"${uv_install[@]}" --exclude-newer "$as_of" "$torch" "${wheel}[train,mpi]"

# Fail the build here, and not the first job.
"$prefix/venv/bin/python" -c '
import peft, torch, torchao, transformers
assert torch.version.cuda == "12.6", f"torch {torch.__version__} is not compatible with the driver"'
ln -sf "$prefix/venv/bin/llmb-run" "$prefix/venv/bin/llmb-install" /usr/local/bin
rm -r "$tools"
