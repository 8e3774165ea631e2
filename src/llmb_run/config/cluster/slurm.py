"""The config's `slurm` section, in either style, as variables and as sbatch options."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmb_run.config.placement import Options
from llmb_run.config.resources import RESOURCE_NAMES
from llmb_run.contract.errors import UserError, Warn, suggest
from llmb_run.contract.sections import Section
from llmb_run.contract.text import FALSE_WORDS, as_list

GPU_REQUESTS = ("gpus-per-node", "gres", "typed-gres", "gpus", "none")
GRES_VARIABLE = "SBATCH_GPUS_PER_NODE"

_SBATCH_OPTIONS = """account acctg-freq batch begin clusters comment constraint core-spec cpu-freq
    cpus-per-gpu deadline delay-boot distribution exclude exclusive gpu-bind gpu-freq gpus
    gpus-per-node gpus-per-task gres gres-flags hint job-name licenses mail-type mail-user
    mcs-label mem mem-bind mem-per-cpu mem-per-gpu network nice nodelist partition prefer priority
    qos reservation segment switches threads-per-core time time-min tmp wait-all-nodes
    wckey""".split()  # noqa: SIM905
# Variables that sbatch names differently from their option.
_RENAMED_OPTIONS = {"timelimit": "time", "mem-per-node": "mem", "segment-size": "segment"}
# Options that set one of our resources.
_AS_RESOURCE = {"time": "time_limit", "mem": "memory"} | {
    name.replace("_", "-"): name for name in RESOURCE_NAMES
}
_FLAT_STYLE = ("gpu_partition", "gpu_gres", "cpu_partition", "cpu_gres")
_OWN_KEYS = ("gpu_request", "omit")
# Setting an option that llmb-run would add to one of these values leaves it out.
_NONE = ("none", *FALSE_WORDS)
# What is lost without each option.
LOSSES = {
    "account": "jobs are charged to your default account",
    "partition": "Slurm chooses the partition",
    "job-name": "squeue shows every job by its script's name",
    "nodes": "no job can have more than one node",
    "ntasks-per-node": "no job can use backend=mpi",
    "ntasks": "nothing, as Slurm's default is the one task that is needed",
    "gpus-per-node": "jobs have only the GPUs that come with their nodes",
    "gres": "jobs have only the GPUs that come with their nodes",
    "gpus": "jobs have only the GPUs that come with their nodes",
    "cpus-per-task": "jobs get the site's default cores, and at least one for each rank",
    "mincpus": "a job may get fewer cores than it has ranks",
    "exclusive": "other jobs may share a job's nodes, and disturb its timing",
    "mem": "jobs get the site's default memory, which may be too little",
    "time": "jobs get the partition's default time, whatever their time_limit",
    "signal": "a job has only Slurm's KillWait to save a checkpoint at its time limit",
    "requeue": "the site decides whether a preempted job starts again",
    "segment": "a job's nodes may be spread over NVLink domains unevenly",
    "chdir": "nothing, as sbatch is called in the job's directory",
    "output": "nothing, unless the site moves Slurm's default log",
    "open-mode": "a requeued job may overwrite its earlier log",
    "export": "nothing, unless the site does not pass your variables to jobs",
    "dependency": "repeats may share a node, and the next llmb-run command finalises the results",
    "immediate": "doctor waits longer for a busy cluster",
    "wait-all-nodes": "doctor may give up on a node that is booting",
    "mpi": "MPI ranks start with the site's MpiDefault",
    "kill-on-bad-exit": "the site decides whether a job's other nodes end when one fails",
    "wait": "the site's WaitTime may end a check's slower nodes early",
    "container-workdir": "ranks start in the image's working directory",
    "container-writable": "the container's root may be read-only",
    "no-container-mount-home": "your home and its Python packages may be in the container",
}
# The options that cannot be left out, each with the reason.
_NEEDED = {
    "nodelist": "`accept` needs it to choose its nodes, and no other job gets it by default",
    "container-image": "it starts the container; remove `container` to run without one",
    "container-mounts": "the container would not see the job's code or its run directory",
    "container-env": "the image's variables would replace the job's",
}
_OTHER_NAMES = {
    "memory": "mem",
    "mem-per-node": "mem",
    "time-limit": "time",
    "timelimit": "time",
    "segment-size": "segment",
    "no-requeue": "requeue",
    "cpus-per-node": "cpus-per-task",
}


@dataclass(frozen=True)
class SlurmSettings:
    """The `slurm` section. `gpu` and `cpu` hold the SBATCH_* variables for each partition."""

    gpu: Mapping[str, str] = field(default_factory=dict)
    cpu: Mapping[str, str] = field(default_factory=dict)
    # If it is None, jobs request GPUs only if a GPU count is configured.
    gpu_request: str | None = None
    resources: Section = field(default_factory=Section)
    # The options that llmb-run must not add.
    omitted: frozenset[str] = frozenset()

    @property
    def gres(self) -> tuple[str | None, int | None]:
        """The GPU type and count in a value such as `8`, `h100:8` or `gpu:h100:8`.

        Several entries, as in `gpu:a:1,gpu:b:3`, give their sum and no type.
        """
        text = self.gpu.get(GRES_VARIABLE, "")
        if "gpu:" not in text:
            text = "gpu:" + text.replace(",", ",gpu:")
        counts = gpus_by_type(text)
        gpu_type = next(iter(counts)) if len(counts) == 1 else None
        has_count = re.search(r":\d+($|[,(])", text)
        return gpu_type or None, counts.total() if counts and has_count else None

    def omits(self, option: str) -> bool:
        """Whether llmb-run must not add this option."""
        return _option_named(option) in self.omitted

    def without_omitted(self, options: Options) -> Options:
        """Return the options without those that the site omits."""
        return {name: value for name, value in options.items() if not self.omits(name)}


def gpus_by_type(gres: str) -> Counter[str | None]:
    """Count the GPUs in a GRES list such as `gpu:a100:1(S:0,1),nvme:1`. The key None is untyped."""
    counts: Counter[str | None] = Counter()
    for entry in re.sub(r"\(.*?\)", "", gres).split(","):
        name, *fields = (field for field in entry.strip().split(":") if field != "no_consume")
        if name == "gpu":
            count = int(fields.pop()) if fields and fields[-1].isdecimal() else 1
            counts[fields[0] if fields else None] += count
    return +counts


def options_of(variables: Mapping[str, str]) -> Options:
    """Return the sbatch options that SBATCH_* variables stand for."""
    named = {
        option_of(variable): text
        for variable, text in variables.items()
        if variable.startswith("SBATCH_")
    }
    return {name: text or None for name, text in named.items() if name in _SBATCH_OPTIONS}


def flags(options: Options) -> list[str]:
    """Return the options as command-line arguments."""
    return [f"--{name}" + ("" if value is None else f"={value}") for name, value in options.items()]


def option_of(variable: str) -> str:
    """Return the sbatch option that an SBATCH_* variable stands for, without its dashes."""
    name = variable.removeprefix("SBATCH_").lower().replace("_", "-")
    return _RENAMED_OPTIONS.get(name, name)


def read_slurm(section: Section, path: Path, warn: Warn) -> SlurmSettings:
    """Read the section. Unknown options go to `warn`, and are still set as variables."""
    blocks = _partition_blocks(section, path)
    layers: dict[str, dict[str, Any]] = {"shared": {}, "gpu": {}, "cpu": {}}
    resources = Section(section.line)
    omitted = _omitted_options(section.get("omit"), f"{path}:{section.lines.get('omit')}: ")
    for layer, source in (("shared", section), *blocks.items()):
        for key, line, value in source.entries:
            if source is section and key in (*blocks, *_OWN_KEYS):
                continue
            if key == "omit":
                raise UserError(f"{path}:{line}: omit applies to all jobs. Put it under `slurm:`.")
            if not isinstance(value, str | None):
                raise UserError(f"{path}:{line}: slurm.{key} must be one value.")
            target = layer
            name = key
            if key in _FLAT_STYLE:
                target, name = key.split("_")
            variable = _variable(name)
            option = option_of(variable)
            if target != "cpu" and _asks_to_omit(option, value):
                omitted.add(_option_named(option))
                continue
            if option in _AS_RESOURCE and target != "cpu":
                resources.put(_AS_RESOURCE[option], line, value)
            elif variable.startswith("SBATCH_") and option not in (*_SBATCH_OPTIONS, *_AS_RESOURCE):
                hint = suggest(key, [*_SBATCH_OPTIONS, *_FLAT_STYLE, *_OWN_KEYS])
                warn(f"{path}:{line}: unknown key '{key}'; it is only set as {variable}.{hint}")
            elif variable == GRES_VARIABLE and _has_more_than_gpus(value or ""):
                warn(f"{path}:{line}: only the GPUs in slurm.{key} are requested.")
            layers[target][variable] = value
    gpu = layers["shared"] | layers["gpu"]
    has_cpu = any(layers["cpu"].values())
    cpu = layers["shared"] | layers["cpu"] if has_cpu else gpu | {GRES_VARIABLE: None}
    gpu_request = _gpu_request(section, path)
    if gpu_request is None and GRES_VARIABLE in gpu and gpu[GRES_VARIABLE] in (None, "", "0"):
        gpu_request = "none"
    if (gpu_request or "gpus-per-node").removeprefix("typed-") in omitted:
        gpu_request = "none"
    return SlurmSettings(
        gpu={name: value for name, value in gpu.items() if value},
        cpu={name: value for name, value in cpu.items() if value},
        gpu_request=gpu_request,
        resources=resources,
        omitted=frozenset(omitted),
    )


def _has_more_than_gpus(gres: str) -> bool:
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return "gpu:" in gres and not all(entry.strip().startswith("gpu:") for entry in entries)


def _asks_to_omit(option: str, value: str | None) -> bool:
    """Whether a line such as `segment: none` stands for an entry of `omit`."""
    word = (value or "").lower()
    if option in ("account", "partition", "job-name", "export", "no-requeue"):
        return False  # for these options, such a word is an ordinary value
    if option in ("exclusive", "requeue"):
        return word == "none"
    return _option_named(option) in LOSSES and (word in _NONE or (option, word) == ("segment", "0"))


def _partition_blocks(section: Section, path: Path) -> dict[str, Section]:
    """Return the `gpu:` and `cpu:` blocks, which are empty in the flat style."""
    blocks = {kind: section.get(kind) or Section() for kind in ("gpu", "cpu")}
    flat = [key for key in _FLAT_STYLE if key in section]
    for kind, block in blocks.items():
        if not isinstance(block, Section):
            raise UserError(
                f"{path}:{section.lines[kind]}: slurm.{kind} must contain indented keys."
            )
        if flat and kind in section:
            raise UserError(
                f"{path}:{section.lines[flat[0]]}: slurm mixes `{flat[0]}` with a `{kind}:` block. "
                "Use flat keys or blocks, not both."
            )
    return blocks


def _variable(key: str) -> str:
    name = "GPUS_PER_NODE" if key == "gres" else key.upper().replace("-", "_")
    return name if name.startswith(("SBATCH_", "SLURM_")) else f"SBATCH_{name}"


def _gpu_request(section: Section, path: Path) -> str | None:
    if section.get("gpu_request") is None:
        return None
    style = str(section["gpu_request"]).lower().replace("_", "-").replace(" ", "-")
    if style not in GPU_REQUESTS:
        raise UserError(
            f"{path}:{section.lines['gpu_request']}: slurm.gpu_request must be one of "
            f"{', '.join(GPU_REQUESTS)}."
        )
    return style


def _omitted_options(value: object, where: str) -> set[str]:
    """Read the setting, whose names may have dashes in front. `where` prefixes any error."""
    names = as_list(value) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{where}slurm.omit must be a list of options, such as [mem, segment].")
    options = {_option_named(word) for name in names for word in name.split()}
    for option in sorted(options - LOSSES.keys()):
        if option in _NEEDED:
            raise UserError(f"{where}--{option} cannot be left out: {_NEEDED[option]}.")
        hint = suggest(option, LOSSES) or f" It adds: {', '.join(LOSSES)}."
        raise UserError(f"{where}slurm.omit has '{option}', which llmb-run does not add.{hint}")
    return options


def _option_named(name: str) -> str:
    """Return the key of LOSSES for one of an option's spellings."""
    option = name.partition("=")[0].lstrip("-").lower().replace("_", "-")
    return _OTHER_NAMES.get(option, option)
