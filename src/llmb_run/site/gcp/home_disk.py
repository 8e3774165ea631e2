"""The disk behind /home, which holds the install, its models and its checkpoints."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from llmb_run.contract.errors import UserError

MODULE_ID = "home"
_TYPES = ("pd-standard", "pd-balanced", "pd-ssd")
_SIZES_GB = range(10, 65_537)


@dataclass(frozen=True)
class HomeDisk:
    """A persistent disk's size and type."""

    size_gb: int = 200
    type: str = "pd-balanced"


def parse_home_disk(size_gb: int | None, disk_type: str | None, blueprint: Path) -> HomeDisk:
    """Check the flags. An omitted flag keeps its value from the existing blueprint, if any.

    Deploying with a smaller disk, or one of another type, would replace the cluster's /home.
    """
    if size_gb is not None and size_gb not in _SIZES_GB:
        raise UserError(
            f"--home-gb must be from {_SIZES_GB[0]} to {_SIZES_GB[-1]}, not '{size_gb}'."
        )
    if disk_type is not None and disk_type not in _TYPES:
        raise UserError(f"--home-disk-type must be one of {', '.join(_TYPES)}, not '{disk_type}'.")
    earlier = _disk_in(blueprint) or HomeDisk()
    return HomeDisk(size_gb or earlier.size_gb, disk_type or earlier.type)


def _disk_in(blueprint: Path) -> HomeDisk | None:
    # A file that is not our blueprint has no disk to preserve. Only --force overwrites it.
    with suppress(FileNotFoundError, yaml.YAMLError, LookupError, TypeError, ValueError):
        for group in yaml.safe_load(blueprint.read_bytes())["deployment_groups"]:
            for module in group["modules"]:
                if module["id"] == MODULE_ID:
                    settings = {"type": "pd-ssd", **module["settings"]}  # the module's default
                    return HomeDisk(int(settings["disk_size"]), str(settings["type"]))
    return None
