"""A program that looks for models and data sets in the Hugging Face cache, then on the hub.

huggingface_hub reads its cache, endpoint, token and offline switch from the environment once, at
import. So `doctor` runs this as a separate process, with a job's variables and a timeout.

    python -m llmb_run.site.doctor.hub_probe model:NAME dataset:NAME ...

It prints a JSON list with the fields of one `Lookup` for each argument.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

REQUEST_TIMEOUT_S = 10
# A small file that every repository of the type has, and that is protected if it is gated.
_PROBED_FILE = {"model": "config.json", "dataset": "README.md"}


@dataclass(frozen=True)
class Lookup:
    """Where a model or data set was found, or why it was not."""

    outcome: Literal["cached", "available", "refused", "invalid_name", "unreachable"]
    # Set when the hub refused the request.
    http_status: int | None = None
    has_token: bool = False


def _look_up(repositories: Sequence[str]) -> Iterator[Lookup]:
    is_reachable = True
    for repository in repositories:
        repo_type, _, name = repository.partition(":")
        if not _is_valid(name):
            yield Lookup("invalid_name")
        elif _is_cached(repo_type, name):
            yield Lookup("cached")
        elif is_reachable:
            lookup = _ask_hub(repo_type, name)
            # After one timeout, do not wait for the hub again.
            is_reachable = lookup.outcome != "unreachable"
            yield lookup
        else:
            yield Lookup("unreachable")


def _is_cached(repo_type: str, name: str) -> bool:
    """Whether the cache has a model's weights, or any file of a data set."""
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.file_download import repo_folder_name

    # scan_cache_dir would skip a usable repository if any one of its revisions is damaged.
    folder = Path(HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type=repo_type))
    pattern = "*.safetensors" if repo_type == "model" else "*"
    return any(path.exists() for path in folder.glob(f"snapshots/*/{pattern}"))


def _is_valid(name: str) -> bool:
    from huggingface_hub.errors import HFValidationError
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _ask_hub(repo_type: str, name: str) -> Lookup:
    from huggingface_hub import get_hf_file_metadata, get_token, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    url = hf_hub_url(name, _PROBED_FILE[repo_type], repo_type=repo_type)
    try:
        get_hf_file_metadata(url, timeout=REQUEST_TIMEOUT_S)
    except HfHubHTTPError as refusal:
        return Lookup("refused", refusal.response.status_code, has_token=bool(get_token()))
    except Exception:
        # Offline mode, or an error of the HTTP library, which differs between the hub's releases.
        return Lookup("unreachable")
    return Lookup("available")


if __name__ == "__main__":
    print(json.dumps([asdict(lookup) for lookup in _look_up(sys.argv[1:])]))
