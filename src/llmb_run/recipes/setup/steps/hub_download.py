"""One download from the hub. It is a program because huggingface_hub is configured at import."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.utils import filter_repo_objects

from llmb_run.contract.errors import UserError
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.hub import explained

_SOURCE_FILE = ".llmb-source"


def download(essential: list[list[str]], options: dict[str, Any], target: str) -> None:
    """Download a repository's files. It must have a match for each `essential` list.

    `target` is the files' final folder.
    """
    repo_id = options["repo_id"]
    unreachable = (
        f"The hub cannot be reached for {repo_id}. Check https_proxy and HF_ENDPOINT, or install "
        "from a node that can reach it."
    )
    with explained(options["repo_type"], repo_id, unreachable):
        # List the files first: offline, snapshot_download would return whatever is cached.
        listed = HfApi().list_repo_files(
            repo_id, repo_type=options["repo_type"], revision=options["revision"]
        )
        wanted = _matching(listed, options["allow_patterns"], options.get("ignore_patterns"))
        for patterns in essential:
            if not _matching(wanted, patterns):
                raise UserError(f"{repo_id} has no {' or '.join(patterns)}. Correct the recipe.")
        if "local_dir" in options:
            _claim(Path(options["local_dir"]), f"{options['repo_type']} {repo_id}", target)
        workers = int(os.environ.get("LLMB_HF_MAX_WORKERS", "4"))
        folder = Path(snapshot_download(**options, max_workers=workers))
    if missing := [name for name in wanted if not (folder / name).is_file()]:
        raise UserError(
            f"{len(missing)} file(s) of {repo_id} were not downloaded, such as {missing[0]}."
        )


def _matching(names: list[str], allow: list[str] | None, ignore: Any = None) -> list[str]:
    return list(filter_repo_objects(names, allow_patterns=allow, ignore_patterns=ignore))


def _claim(folder: Path, source: str, target: str) -> None:
    """Record which repository the folder holds, so that two are never mixed in it."""
    marker = folder / ".cache" / _SOURCE_FILE
    claimed = Path(target, ".cache", _SOURCE_FILE)
    if claimed.exists() and (earlier := claimed.read_text()) not in ("", source):
        raise UserError(f"{target} contains the {earlier}. Move it, or give the {source} a `name`.")
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.write_text(source)


if __name__ == "__main__":
    try:
        download(**json.loads(sys.argv[1]))
    except UserError as failure:
        sys.exit(scrubbed(str(failure)))
    except KeyboardInterrupt:
        sys.exit(130)
