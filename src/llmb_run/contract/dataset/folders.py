"""Listing a data set's folder, and saying which of its files are read and why the rest are not."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmb_run.contract.errors import UserError

# A message or a plan shows so many names in a line.
SHOWN_FILES = 10


@dataclass(frozen=True)
class FileChoice:
    """Everything in a folder, by its path from there. A name that ends in / is a whole folder."""

    folder: str
    chosen: list[str]
    # With the reason for each.
    left_out: dict[str, str]

    @property
    def paths(self) -> list[Path]:
        """Those of the chosen files."""
        return [Path(self.folder, name) for name in self.chosen]

    def describe(self, limit: int | None = None) -> str:
        """A line for the chosen files and one for each reason, with up to `limit` names in each."""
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
    """The names of all files below a folder, in order, with a reason if one is to be passed over.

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
