"""`slurm.omit`: the Slurm options that llmb-run adds by default, and that a site may ban."""

from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.text import as_list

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


def omitted_options(value: object, where: str) -> set[str]:
    """Read the setting, whose names may have dashes in front. `where` prefixes any error."""
    names = as_list(value) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{where}slurm.omit must be a list of options, such as [mem, segment].")
    options = {option_named(word) for name in names for word in name.split()}
    for option in sorted(options - LOSSES.keys()):
        if option in _NEEDED:
            raise UserError(f"{where}--{option} cannot be left out: {_NEEDED[option]}.")
        hint = suggest(option, LOSSES) or f" It adds: {', '.join(LOSSES)}."
        raise UserError(f"{where}slurm.omit has '{option}', which llmb-run does not add.{hint}")
    return options


def option_named(name: str) -> str:
    """Return the key of LOSSES for one of an option's spellings."""
    option = name.partition("=")[0].lstrip("-").lower().replace("_", "-")
    return _OTHER_NAMES.get(option, option)
