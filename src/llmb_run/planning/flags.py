"""The `submit` flags that apply to every job, whichever way the jobs were chosen."""

import csv
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.models import variable_name
from llmb_run.config.placement import Options, Placement
from llmb_run.config.request import JobRequest
from llmb_run.contract.errors import UserError, Warn
from llmb_run.contract.secrets.masking import scrubbed
from llmb_run.planning.storable import value_problems

# The sbatch options that have a flag of the same name.
DEDICATED_FLAGS = ("nodelist", "exclude", "reservation", "segment", "nice")
# Carries --mbridge-arg. As a job's variable it is recorded, and so distinguishes configurations.
MBRIDGE_VARIABLE = "LLMB_MBRIDGE_EXTRA_ARGS"
# Ends the message of a problem that --force overrides.
FORCE_HINT = " --force submits it anyway."
_BRACKETED = re.compile(r"\[(.*)\]", re.DOTALL)


@dataclass(frozen=True)
class Flags:
    """Parsed flags. Each entry of `params` and `env_sweeps` lists the values to sweep."""

    repeats: int = 1
    profile: bool = False
    proxy: bool = False
    exact_scales: bool = False
    force: bool = False
    skip_invalid: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, Sequence[str]] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    env_sweeps: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if problems := [
            *value_problems("The variable", {**self.env, **self.env_sweeps}),
            *value_problems("Parameter", self.params),
            *value_problems("The sbatch option", self.placement.as_options()),
        ]:
            raise UserError(*dict.fromkeys(problems))
        for name in self.env_sweeps:
            if name in self.env:
                raise UserError(f"--sweep-env sweeps {name}, which is also set. Keep one.")

    def applied_to(self, request: JobRequest) -> JobRequest:
        """Return the request overridden by the flags. The two repeat counts are multiplied."""
        return replace(
            request,
            repeats=request.repeats * self.repeats,
            profile=request.profile or self.profile,
            proxy=request.proxy or self.proxy,
            env={**request.env, **self.env},
            env_sweeps=self.env_sweeps,
            params={**request.params, **self.params},
            where_is={**request.where_is, **dict.fromkeys(self.params, "--set: ")},
        )

    def with_exports_as_env(self) -> "Flags":
        """Return the flags with the variables of `--slurm-arg export` moved to those of --env.

        Otherwise they would not reach containers, distinguish configurations, or be masked as
        secrets.
        """
        exported = self.placement.options.get("export") or ""
        if exported.upper() in ("", "NONE", "NIL"):
            return self
        env = dict(self.env)
        for name, value in _exported_variables(exported).items():
            if env.setdefault(name, value) != value:
                raise UserError(f"--env and --slurm-arg export both set {name}. Keep one.")
        return replace(self, env=env, placement=self.placement | Placement.of({"export": "ALL"}))


def _exported_variables(text: str) -> dict[str, str]:
    """Read sbatch's `ALL,NAME=VALUE,NAME`, in which a bare name has the shell's value."""
    import shlex  # here, to keep it out of a plain dry run

    # No message shows the text, since any part of it may be a secret.
    advice = "Give each variable with --env NAME=VALUE."
    items = shlex.shlex(text, posix=True)
    items.whitespace = ","
    items.whitespace_split = True
    items.commenters = ""
    items.escape = ""
    try:
        words = [word for word in items if word.upper() != "ALL"]
    except ValueError:
        raise UserError(f"--slurm-arg export has a quote that is not closed. {advice}") from None
    variables = {}
    for number, word in enumerate(words, 1):
        name, equals, value = word.partition("=")
        try:
            variables[variable_name(name)] = value if equals else os.environ[name]
        except (ValueError, KeyError):
            raise UserError(
                f"--slurm-arg export: variable {number} is neither NAME=VALUE nor set in your "
                f"shell. {advice}"
            ) from None
    return variables


def parse_env(assignments: Sequence[str], mbridge_args: Sequence[str] = ()) -> dict[str, str]:
    """Parse the values of --env and of --mbridge-arg into a job's variables."""
    env = _parse_assignments("--env", assignments)
    _check_variable_names("--env", env)
    if not all(re.fullmatch(r"\S+", argument) for argument in mbridge_args):
        raise UserError(
            "--mbridge-arg takes one word, as in --mbridge-arg=--micro_batch_size=2. Repeat it "
            "for more."
        )
    if mbridge_args:
        if MBRIDGE_VARIABLE in env:
            raise UserError(f"--mbridge-arg and --env both set {MBRIDGE_VARIABLE}. Keep one.")
        env[MBRIDGE_VARIABLE] = " ".join(mbridge_args)
    return env


def parse_env_sweeps(assignments: Sequence[str]) -> dict[str, list[str]]:
    """Parse the values of --sweep-env into each variable's alternatives."""
    sweeps = {}
    for name, text in _parse_assignments("--sweep-env", assignments).items():
        _check_variable_names("--sweep-env", [name])
        bracketed = _BRACKETED.fullmatch(text.strip())  # as --set has them
        rows = csv.reader([bracketed[1] if bracketed else text], skipinitialspace=True, strict=True)
        try:
            sweeps[name] = [value.strip() for value in next(rows)]
        except csv.Error:
            raise UserError(
                f"--sweep-env {name} cannot be split. Put a value that has commas in double "
                f"""quotes, as in '{name}="a,b",c'."""
            ) from None
    return checked_env_sweeps(sweeps)


def checked_env_sweeps(sweeps: dict[str, list[str]]) -> dict[str, list[str]]:
    """Refuse a sweep of a variable that has a bad name, no value, or one value twice."""
    _check_variable_names("--sweep-env", sweeps)
    for name, values in sweeps.items():
        if not any(values):
            raise UserError(f"--sweep-env {name} has no value. Write {name}=a,b.")
        if len(set(values)) < len(values):
            raise UserError(f"--sweep-env {name} has the same value twice. Use -r to repeat jobs.")
    return sweeps


def looks_like_sweep(value: str) -> bool:
    """Return whether --set would read this value as a sweep."""
    return len(_alternatives(value)) > 1


def _check_variable_names(flag: str, names: Iterable[str]) -> None:
    for name in names:
        try:
            variable_name(name)
        except ValueError as error:
            raise UserError(f"{flag}: '{scrubbed(name)}' {error}.") from None


def parse_params(assignments: Sequence[str]) -> dict[str, list[str]]:
    """Parse the values of --set into each parameter's alternatives."""
    params = {}
    for name, value in _parse_assignments("--set", assignments).items():
        params[name] = _alternatives(value)
        if not params[name]:
            raise UserError(f"--set {name}=[] is an empty sweep. Give it a value.")
    return params


def _alternatives(value: str) -> list[str]:
    """Split a sweep such as [a, "b,c"]. Any other value is the only alternative."""
    sweep = _BRACKETED.fullmatch(value.strip())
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


def parse_placement(dedicated: Mapping[str, object], slurm_args: Sequence[str]) -> Placement:
    """Merge the values of flags such as --nodelist, in `dedicated`, with those of --slurm-arg."""
    extras: Options = {
        name: str(dedicated[name]) for name in DEDICATED_FLAGS if dedicated.get(name) is not None
    }
    for argument in slurm_args:
        name, equals, value = argument.strip().partition("=")
        if name.startswith("-"):
            shown = f"{name.lstrip('-')}=VALUE" if equals else scrubbed(name.lstrip("-"))
            raise UserError(f"--slurm-arg takes no dashes. Write --slurm-arg {shown}")
        if name in DEDICATED_FLAGS:
            raise UserError(f"--slurm-arg {name} has its own flag. Use --{name}.")
        if name in extras:
            raise UserError(f"--slurm-arg sets {name} twice. Keep one.")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name) or (equals and not value):
            raise UserError(f"--slurm-arg takes NAME or NAME=VALUE, not '{scrubbed(argument)}'.")
        extras[name] = value if equals else None
    return Placement.of(extras)


def hint_at_sweeps(flags: Flags, warn: Warn) -> None:
    """Warn that a list in --env, unlike one in --set, is not a sweep."""
    for name, value in flags.env.items():
        if looks_like_sweep(value):
            warn(
                f"--env {name} looks like a list, but is passed to the job unchanged. To run one "
                f"job for each value, use --sweep-env {name}=a,b."
            )


def warn_of_unused_flags(cluster: Cluster, flags: Flags, warn: Warn) -> None:
    """Say so if the scheduler has no use for the Slurm flags that were given."""
    if ignored := cluster.config.traits.ignored_options(flags.placement):
        warn(
            f"Slurm flags have no effect with scheduler {cluster.config.scheduler}. "
            f"Ignored: {', '.join(ignored)}."
        )
