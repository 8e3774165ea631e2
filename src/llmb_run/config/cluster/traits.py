"""What the code below and above `launch` needs to know about a scheduler.

That code asks `config.traits` and never tests a scheduler's name. A dry run can then plan its
jobs without importing any scheduler.
"""

from typing import NamedTuple


class SchedulerTraits(NamedTuple):
    """The ways in which schedulers differ for planning and installing."""

    # Every job runs on the machine that submits it.
    single_machine: bool = False
    # The nodes see the submitting machine's paths: the install, Python environments and data.
    shared_filesystem: bool = True
    # `--slurm-arg`, the other Slurm flags and SBATCH_* variables have an effect.
    takes_sbatch_options: bool = False
    # Outside recipes call sbatch and srun themselves.
    runs_outside_recipes: bool = False
    # A job always runs in an image, which llmb-run chooses if the config names none.
    has_default_images: bool = False


SCHEDULER_TRAITS = {
    "slurm": SchedulerTraits(takes_sbatch_options=True, runs_outside_recipes=True),
    "local": SchedulerTraits(single_machine=True),
    "kubeflow": SchedulerTraits(shared_filesystem=False, has_default_images=True),
}
