"""Adding workloads to a cluster_config.yaml without touching the user's edits."""

import stat
from collections.abc import Sequence
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import write_atomically
from llmb_run.contract.text import as_list, read_text
from llmb_run.yamlfile import parse_yaml


def add_installed(path: Path, keys: Sequence[str]) -> None:
    """Append the keys that `workloads.installed` lacks, if the result reads back as it should."""
    text = read_text(path)
    config = parse_yaml(text, path)
    workloads = config.get("workloads") or {}
    installed = as_list(workloads.get("installed")) or []
    new = [key for key in keys if key not in installed]
    if not new:
        return
    # ruamel.yaml is slow to import, and nothing else needs it.
    from llmb_run.site.round_trip import YAMLError, with_installed

    expected = {**config, "workloads": {**workloads, "installed": [*installed, *new]}}
    try:
        edited = with_installed(text, installed, new)
        is_right = parse_yaml(edited, path) == expected
    except (YAMLError, UserError):
        is_right = False
    if not is_right:
        raise UserError(
            f"{path}: add {', '.join(new)} to workloads.installed by hand; its layout is unusual."
        )
    target = path.resolve()
    mode = stat.S_IMODE(target.stat().st_mode)
    write_atomically(target, edited, mode)
    target.chmod(mode)  # the umask may have narrowed it
