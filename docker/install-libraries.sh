#!/bin/bash
# pip install, but the base image's own builds of torch and what is compiled against it stay.
set -euo pipefail
pins=$(mktemp)
python3 -m pip list --format=freeze --disable-pip-version-check |
    grep -iE '^(torch|torchvision|torchao|triton|pytorch[-_]triton|transformer[-_]engine[^=]*)==' >"$pins"
python3 -m pip install --no-cache-dir --disable-pip-version-check --constraint "$pins" "$@"
rm "$pins"
