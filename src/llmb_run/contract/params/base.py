"""Declaring and parsing parameters, for `--set`, job files and a train.py's flags alike."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.paths import FOLDER_SEPARATOR, node_folder, user_path
from llmb_run.contract.records.spec import JobSpec
from llmb_run.contract.secrets.masking import masked_value
from llmb_run.contract.text import parse_boolean

# The values of `model` and `dataset` that select a stand-in.
RANDOM = "random"
SYNTHETIC = "synthetic"
AUTO = "auto"
MANUAL = "manual"
# As the value of a parameter that names folders.
INSTALL = "install"

_DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".pgn", ".csv", ".tsv", ".txt", ".gz")

Group = TypeVar("Group", bound="ParamGroup")


@dataclass(frozen=True)
class Param:
    """One setting of a workload: its type, its default and the values that it allows."""

    name: str
    type: type
    default: Any
    help: str
    choices: tuple[str, ...] = ()
    minimum: float | None = None
    maximum: float | None = None
    # May name a file. It is made absolute, since the job has another working directory.
    path: bool = False
    # Names folders on the nodes that the job writes to, separated by colons. Containers mount them.
    folders: bool = False
    # False if the value cannot affect speed, so that runs which differ only in it can be compared.
    changes_work: bool = True
    # Words that a numeric parameter also accepts, such as `auto`.
    keywords: tuple[str, ...] = ()

    def parse(self, value: object, unseen_root: str | None = None) -> Any:
        """Check a value, as text or already typed, and return it with this parameter's type.

        A path must exist, unless it is under `unseen_root`, a folder that only the job can see.
        """
        text = str(value).strip()
        if value is None or not text or isinstance(value, list | dict):
            raise UserError(f"Parameter '{self.name}' needs one value.")
        if self.type is bool:
            if (flag := parse_boolean(text, digits=True)) is None:
                raise self._refusal(text, "true or false")
            return flag
        if text.lower() in self.keywords:
            return text.lower()
        if self.type is not str:
            number = self._number(text)
            if self.choices:
                self._choice(str(number))
            return number
        if self.choices:
            return self._choice(text)
        if self.folders and text != INSTALL:
            folders = map(node_folder, text.split(FOLDER_SEPARATOR))
            return FOLDER_SEPARATOR.join(dict.fromkeys(folders))
        if self.path and not is_unseen(text, unseen_root):
            return self._located(text)
        return text

    def _choice(self, text: str) -> str:
        """Return the choice as declared. Case is ignored unless two choices differ only in it."""
        if text in self.choices:
            return text
        for choice in self.choices:
            if choice.lower() == text.lower():
                return choice
        raise self._refusal(text, f"one of {', '.join(self.choices)}", suggest(text, self.choices))

    def _number(self, text: str) -> float:
        try:
            number: float = self.type(text)
        except ValueError:
            number = math.nan
        if isinstance(number, float) and not math.isfinite(number):
            expected = "a whole number" if self.type is int else "a number"
            raise self._refusal(text, " or ".join([expected, *self.keywords]))
        if self.minimum is not None and number < self.minimum:
            raise self._refusal(text, f"at least {self.minimum:g}")
        if self.maximum is not None and number > self.maximum:
            raise self._refusal(text, f"at most {self.maximum:g}")
        return number

    def _located(self, text: str) -> str:
        """Make a path absolute, and leave a hub id or a stand-in's name as it is."""
        if text in (RANDOM, SYNTHETIC):
            return text
        if "://" in text:
            raise self._refusal(text, "a hub id or a path")
        try:
            path = user_path(text)
        except UserError as error:
            raise UserError(f"Parameter '{self.name}': {error}") from None
        # Megatron data sets are named by the prefix that their .bin and .idx share.
        if path.exists() or Path(f"{path}.idx").exists() or Path(f"{path}.bin").exists():
            return str(path.resolve())
        if set(text) & set("*?["):
            raise self._refusal(text, "one file or folder", " Patterns are not expanded.")
        if text.startswith(("/", ".", "~")) or text.count("/") > 1 or path.suffix in _DATA_SUFFIXES:
            raise UserError(
                f"Parameter '{self.name}': {path.absolute()} does not exist. "
                "Give a hub id, or a path that the compute nodes can read too."
            )
        return text

    def _refusal(self, text: str, expected: str, hint: str = "") -> UserError:
        shown = masked_value(self.name, text)
        return UserError(f"Parameter '{self.name}' must be {expected}, not '{shown}'.{hint}")


def is_unseen(path: str, unseen_root: str | None) -> bool:
    """Return whether a path is under the folder that only the job can see, if there is one."""
    return unseen_root is not None and path.startswith(f"{unseen_root}/")


def param(default: Any, help: str, **rules: Any) -> Any:
    """Declare a field of a ParamGroup; `rules` are Param's remaining fields."""
    return field(
        default=default, metadata={"param": Param("", type(default), default, help, **rules)}
    )


@dataclass(frozen=True)
class Problem:
    """Why a combination of parameters is refused. `--force` overrides a forceable one."""

    message: str
    forceable: bool = False


@dataclass(frozen=True)
class ParamGroup:
    """The parameters that every workload of one kind has, as typed attributes."""

    @classmethod
    def declared(cls) -> dict[str, Param]:
        """Return the group's parameters by name."""
        return {
            member.name: replace(member.metadata["param"], name=member.name)
            for member in fields(cls)
        }

    @classmethod
    def of(cls: type[Group], values: Mapping[str, Any]) -> Group:
        """Build the group from parsed values, ignoring those that it does not declare."""
        return cls(**{name: values[name] for name in cls.__dataclass_fields__.keys() & values})

    @classmethod
    def derived(cls, spec: JobSpec, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that depend on other values. The `given` ones override them."""
        return {}

    def problems(self, spec: JobSpec) -> Iterator[Problem]:
        """Yield what would make the job fail or give misleading results."""
        return iter(())

    def dataset_problems(self) -> Iterator[Problem]:
        """Yield problems with the data set's files. Called only if they are visible here."""
        return iter(())

    def warnings(self, spec: JobSpec) -> Iterator[str]:
        """Yield warnings about a job that will run."""
        return iter(())

    def modules(self, spec: JobSpec) -> list[str]:
        """Return the modules that the job's Python must be able to import."""
        return ["torch"]
