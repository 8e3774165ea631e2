"""Listing a data set's folder, and describing which files are read and which are not."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.errors import UserError

# The maximum number of names on one line of a message or a plan.
SHOWN_FILES = 10


@dataclass(frozen=True)
class FileChoice:
    """A folder's contents by relative path. A name that ends in / is a whole folder."""

    folder: str
    chosen: list[str]
    # The reason for each file that is not read.
    left_out: dict[str, str]

    @property
    def paths(self) -> list[Path]:
        """The full paths of the chosen files."""
        return [Path(self.folder, name) for name in self.chosen]

    def describe(self, limit: int | None = None) -> str:
        """Return a line of chosen files and a line per reason, each with up to `limit` names."""
        lines = [f"Data in {self.folder}:"]
        if self.chosen:
            lines.append(f"  Read: {_listed(self.chosen, limit)}")
        for reason in dict.fromkeys(self.left_out.values()):
            names = [name for name, why in self.left_out.items() if why == reason]
            lines.append(f"  Left out ({reason}): {_listed(names, limit)}")
        return "\n".join(lines)


def _listed(names: list[str], limit: int | None) -> str:
    shown = [name if name.isprintable() else ascii(name) for name in names[:limit]]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def contents(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each file below a folder, in order, with any reason to skip it.

    Links to folders are followed, but no folder is listed twice.
    """
    linked = [folder.resolve()]

    def below(prefix: str) -> Iterator[tuple[str, str | None]]:
        try:
            entries = sorted(os.scandir(folder / prefix), key=lambda entry: entry.name)
        except OSError as error:
            raise UserError(f"Cannot list {folder / prefix}: {error.strerror}.") from None
        for entry in entries:
            is_folder = os.path.isdir(entry)  # noqa: PTH112
            name = prefix + entry.name + "/" * is_folder
            if entry.name.startswith(".") or (is_folder and entry.name.startswith("__")):
                yield name, "hidden"
            elif not is_folder:
                yield name, None
            elif not entry.is_symlink():
                yield from below(name)
            else:
                target = Path(entry).resolve()
                if any(
                    target.is_relative_to(seen) or seen.is_relative_to(target) for seen in linked
                ):
                    yield name, "a link that would repeat files"
                else:
                    linked.append(target)
                    yield from below(name)

    return below("")
