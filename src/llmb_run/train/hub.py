"""Models and data sets from the Hugging Face hub, with errors that say what to do."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llmb_run.contract.errors import UserError

_TOKENIZER_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]


def fetch_model(name: str, weights: bool = True) -> Path:
    """The folder of a local or hub model, downloaded if need be.

    A complete copy in the cache is used as it is, so an offline node waits for no timeout.
    """
    if Path(name).exists():
        if not Path(name).is_dir():
            raise UserError(f"{name} is a file. Give the folder that holds the model.")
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


@contextmanager
def explained(kind: str, name: str) -> Iterator[None]:
    """Turn any failure to load this model or data set into a UserError that says what to do."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explanation(kind, name, error)) from None


def _explanation(kind: str, name: str, error: BaseException) -> str:
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in chain}
    messages = " ".join(f"{type(e).__name__} {e}" for e in chain)
    if "GatedRepoError" in messages or "gated dataset" in messages:
        return (
            f"{name} is a gated {kind}. Accept its licence on the hub, and set HF_TOKEN under "
            "`environment` in cluster_config.yaml to a token of that account."
        )
    if statuses & {401, 403, 404} or "DatasetNotFoundError" in messages:
        return (
            f"The {kind} {name} cannot be downloaded: the hub does not have it, or refuses access. "
            "Check the name, set HF_TOKEN if it is private or gated, or give a local path."
        )
    if any(word in messages for word in ("Connect", "Offline", "Timeout", "LocalEntryNotFound")):
        return (
            f"The {kind} {name} is not in the cache, and the hub cannot be reached. Run "
            "`llmb-install` on a login node to fetch it, or give a local path."
        )
    return f"The {kind} {name} cannot be loaded: {error}"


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
