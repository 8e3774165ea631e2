"""Models from the Hugging Face hub."""

import json
from contextlib import suppress
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.hub import explained

__all__ = ["explained", "fetch_model"]

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


def fetch_model(name: str, weights: bool = True) -> Path:
    """Return the folder of a local or hub model, downloading it if necessary.

    A complete cached copy is used without contacting the hub, so an offline node does not wait.
    """
    if Path(name).exists():
        if not Path(name).is_dir():
            raise UserError(f"{name} is a file. Give the path of the model's folder.")
        return Path(name)
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def snapshot(weight_files: list[str], offline: bool) -> Path:
        folder = snapshot_download(
            name,
            allow_patterns=_TOKENIZER_FILES + (weight_files if weights else []),
            ignore_patterns=["*/*", "consolidated*"],
            local_files_only=offline,
        )
        return Path(folder)

    with explained("model", name):
        with suppress(LocalEntryNotFoundError):
            cached = snapshot([], offline=True)
            if _is_complete(cached, weights):
                return cached
        for weight_format in ("*.safetensors", "pytorch_*.bin"):
            downloaded = snapshot([weight_format], offline=False)
            if _is_complete(downloaded, weights):
                return downloaded
    raise UserError(f"The model {name} has no {'weights' if weights else 'tokenizer'} to load.")


def _is_complete(folder: Path, weights: bool) -> bool:
    names = {path.name for path in folder.iterdir()}
    if not names & {"tokenizer.json", "tokenizer.model", "vocab.json"}:
        return False
    if not weights:
        return True
    for single in ("model.safetensors", "pytorch_model.bin"):
        index = folder / f"{single}.index.json"
        shards = set()
        if index.exists():
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
        if {"config.json", *(shards or [single])} <= names:
            return True
    return False
