"""Hugging Face hub access shared by the launcher and jobs: model configs and error messages.

huggingface_hub reads its cache, endpoint and token from the environment as it is imported. So the
launcher runs this file as a script, with the job's variables: `hub.py MODEL cached|download`.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import read_text


def config_text(model: str, may_download: bool) -> str | None:
    """Return a hub model's config.json, cached or downloaded. The cache is not modified."""
    with explained("model", model):
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(model, "config.json")
        if isinstance(cached, str):
            return read_text(Path(cached))
        if not may_download:
            return None
        with tempfile.TemporaryDirectory() as folder:
            return read_text(Path(hf_hub_download(model, "config.json", cache_dir=folder)))


@contextmanager
def explained(kind: str, name: str, unreachable: str | None = None) -> Iterator[None]:
    """Turn any failure to load this model or data set into a UserError that says what to do.

    `unreachable` replaces the default message for an unreachable hub, which is written for jobs.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(_explanation(kind, name, error, unreachable)) from None


def _explanation(kind: str, name: str, error: BaseException, unreachable: str | None) -> str:
    chain: list[BaseException] = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    statuses = {getattr(getattr(e, "response", None), "status_code", None) for e in chain}
    messages = " ".join(f"{type(e).__name__} {e}" for e in chain)
    if "GatedRepoError" in messages or "gated dataset" in messages:
        return (
            f"{name} is a gated {kind}. Accept its licence on the hub, and set HF_TOKEN under "
            "`environment` in cluster_config.yaml to a token for that account."
        )
    if "trust_remote_code" in messages:
        return (
            f"The {kind} {name} needs custom code from its repository, which llmb-run never runs. "
            "Use a model that your version of transformers supports natively."
        )
    if statuses & {401, 403, 404} or "DatasetNotFoundError" in messages:
        return (
            f"The {kind} {name} cannot be downloaded: it is not on the hub, or access was denied. "
            "Check the name, set HF_TOKEN if it is private or gated, or give a local path."
        )
    if any(word in messages for word in ("Connect", "Offline", "Timeout", "LocalEntryNotFound")):
        return unreachable or (
            f"The {kind} {name} is not in the cache, and the hub cannot be reached. Run "
            "`llmb-install` on a login node to fetch it, or give a local path."
        )
    return f"The {kind} {name} cannot be loaded: {error}"


if __name__ == "__main__":
    try:
        print(config_text(sys.argv[1], sys.argv[2] == "download") or "", end="")
    except UserError as failure:
        print(failure)
        sys.exit(1)
