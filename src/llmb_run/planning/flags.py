"""The `submit` flags that apply to every job, whichever way the jobs were chosen."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmb_run.config.models import variable_name
from llmb_run.config.request import JobRequest
from llmb_run.config.slurm import Options
from llmb_run.contract.errors import UserError

# The sbatch options that have a flag of the same name.
DEDICATED_FLAGS = ("nodelist", "exclude", "reservation", "segment", "nice")


@dataclass(frozen=True)
class Flags:
    """Parsed flags. Each of `params` has its alternatives, which make a sweep."""

    repeats: int = 1
    profile: bool = False
    proxy: bool = False
    exact_scales: bool = False
    force: bool = False
    skip_invalid: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Sequence[str]] = field(default_factory=dict)
    slurm_extras: Options = field(default_factory=dict)

    def applied_to(self, request: JobRequest) -> JobRequest:
        """Return the request with the flags on top: they win, and repeats multiply."""
        return replace(
            request,
            repeats=request.repeats * self.repeats,
            profile=request.profile or self.profile,
            proxy=request.proxy or self.proxy,
            env={**request.env, **self.env},
            params={**request.params, **self.params},
            where_is={**request.where_is, **dict.fromkeys(self.params, "--set: ")},
        )


def parse_env(assignments: Sequence[str]) -> dict[str, str]:
    """Parse the values of --env."""
    env = _parse_assignments("--env", assignments)
    for name in env:
        try:
            variable_name(name)
        except ValueError as error:
            raise UserError(f"--env: '{name}' {error}.") from None
    return env


def parse_params(assignments: Sequence[str]) -> dict[str, list[str]]:
    """Parse the values of --set into each parameter's alternatives."""
    params = {}
    for name, value in _parse_assignments("--set", assignments).items():
        params[name] = _alternatives(value)
        if not params[name]:
            raise UserError(f"--set {name}=[] sweeps nothing. Give it a value.")
    return params


def _alternatives(value: str) -> list[str]:
    """Split a sweep such as [a, "b,c"]. Any other value is the only alternative."""
    sweep = re.fullmatch(r"\[(.*)\]", value.strip(), re.DOTALL)
    if not sweep:
        return [value]
    # One of the three groups matches: double-quoted, single-quoted or bare.
    items = re.findall(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]+))""", sweep[1])
    return ["".join(groups).strip() for groups in items]


def _parse_assignments(flag: str, assignments: Sequence[str]) -> dict[str, str]:
    values = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.strip():
            # The text is not shown, since it may be a bare secret.
            raise UserError(f"{flag} takes NAME=VALUE, and one of them has no name or no `=`.")
        if name.strip() in values:
            raise UserError(f"{flag} sets {name} twice. Keep one.")
        values[name.strip()] = value
    return values


def parse_slurm_extras(dedicated: Mapping[str, object], slurm_args: Sequence[str]) -> Options:
    """Merge the values of flags such as --nodelist, in `dedicated`, with those of --slurm-arg."""
    extras: Options = {
        name: str(dedicated[name]) for name in DEDICATED_FLAGS if dedicated.get(name) is not None
    }
    for argument in slurm_args:
        name, equals, value = argument.strip().partition("=")
        if name.startswith("-"):
            raise UserError(
                f"--slurm-arg takes no dashes. Write --slurm-arg {argument.lstrip('-')}"
            )
        if name in DEDICATED_FLAGS:
            raise UserError(f"--slurm-arg {name} has a flag of its own. Use --{name}.")
        if name in extras:
            raise UserError(f"--slurm-arg sets {name} twice. Keep one.")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or (equals and not value):
            raise UserError(f"--slurm-arg takes NAME or NAME=VALUE, not '{argument}'.")
        extras[name] = value if equals else None
    return extras
