"""The `submit` flags that apply to every job, whichever way the jobs were chosen."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmb_run.config.models import variable_name
from llmb_run.config.request import JobRequest
from llmb_run.config.slurm import Options
from llmb_run.contract.errors import UserError

_OWN_FLAGS = ("nodelist", "exclude", "reservation", "segment", "nice")


@dataclass(frozen=True)
class Flags:
    repeats: int = 1
    profile: bool = False
    proxy: bool = False
    exact_scales: bool = False
    force: bool = False
    skip_invalid: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Sequence[str]] = field(default_factory=dict)
    slurm_extras: Options = field(default_factory=dict)

    def applied_to(self, entry: JobRequest) -> JobRequest:
        return replace(
            entry,
            repeats=entry.repeats * self.repeats,
            profile=entry.profile or self.profile,
            proxy=entry.proxy or self.proxy,
            env={**entry.env, **self.env},
            params={**entry.params, **self.params},
            where_is={**entry.where_is, **dict.fromkeys(self.params, "--set: ")},
        )


def parse_env(assignments: Sequence[str]) -> dict[str, str]:
    env = _assigned("--env", assignments)
    for name in env:
        try:
            variable_name(name)
        except ValueError as error:
            raise UserError(f"--env: '{name}' {error}.") from None
    return env


def parse_params(assignments: Sequence[str]) -> dict[str, list[str]]:
    params = {}
    for name, value in _assigned("--set", assignments).items():
        sweep = re.fullmatch(r"\[(.*)\]", value.strip(), re.DOTALL)
        items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]+))""", sweep[1]) if sweep else None
        params[name] = [value] if items is None else ["".join(item).strip() for item in items]
        if not params[name]:
            raise UserError(f"--set {name}=[] sweeps nothing. Give it a value.")
    return params


def _assigned(flag: str, assignments: Sequence[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            # Not quoted back: it may be a bare secret.
            raise UserError(f"{flag} takes NAME=VALUE, and one of them has no name or no `=`.")
        if name.strip() in values:
            raise UserError(f"{flag} sets {name} twice. Keep one.")
        values[name.strip()] = value
    return values


def parse_slurm_extras(own: Mapping[str, object], slurm_args: Sequence[str]) -> Options:
    """`own` holds the values of the options that have a flag to themselves."""
    extras: Options = {name: str(own[name]) for name in _OWN_FLAGS if own.get(name) is not None}
    for argument in slurm_args:
        name, equals, value = argument.strip().partition("=")
        if name.startswith("-"):
            raise UserError(
                f"--slurm-arg takes no dashes. Write --slurm-arg {argument.lstrip('-')}"
            )
        if name in _OWN_FLAGS:
            raise UserError(f"--slurm-arg {name} has a flag of its own. Use --{name}.")
        if name in extras:
            raise UserError(f"--slurm-arg sets {name} twice. Keep one.")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or (equals and not value):
            raise UserError(f"--slurm-arg takes NAME or NAME=VALUE, not '{argument}'.")
        extras[name] = value if equals else None
    return extras
