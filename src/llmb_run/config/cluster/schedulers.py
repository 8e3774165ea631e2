"""The registry of schedulers. Adding one takes a folder `schedulers/NAME` and an entry here.

Code outside `schedulers` tests `config.traits`, never a scheduler's name. The traits are kept here
so that a dry run can plan its jobs without importing any scheduler.
"""

from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from llmb_run.config.models import Model
from llmb_run.config.placement import PLACEMENT_FIELDS, Placement


class SchedulerTraits(NamedTuple):
    """The ways in which schedulers differ for planning and installing."""

    # Its folder has a `settings.py`, with the model of its own section of the config.
    has_settings: bool = False
    # Every job runs on the machine that submits it.
    single_machine: bool = False
    # The nodes see the submitting machine's paths: the install, Python environments and data.
    shared_filesystem: bool = True
    # Where jobs have their volume mounted, if they do not see those paths.
    volume_path: str | None = None
    # It honours a `Placement`'s nodelist, exclude, partition and reservation.
    takes_placement: bool = False
    # `--slurm-arg`, the other Slurm flags and SBATCH_* variables have an effect.
    takes_sbatch_options: bool = False
    # Outside recipes call sbatch and srun themselves.
    runs_outside_recipes: bool = False
    # A job always runs in an image, which llmb-run chooses if the config names none.
    has_default_images: bool = False

    def ignored_options(self, placement: Placement) -> list[str]:
        """Return the names of the placement's options that have no effect on this scheduler."""
        if self.takes_sbatch_options:
            return []
        # The variables of `export` reach a job on any scheduler.
        used = ("export", *PLACEMENT_FIELDS) if self.takes_placement else ("export",)
        return [name for name in placement.as_options() if name not in used]


POD_VOLUME = "/llmb-volume"

# The installer proposes the first scheduler that it detects.
SCHEDULERS = {
    "slurm": SchedulerTraits(
        takes_placement=True, takes_sbatch_options=True, runs_outside_recipes=True
    ),
    "local": SchedulerTraits(single_machine=True),
    "kubeflow": SchedulerTraits(
        has_settings=True, shared_filesystem=False, volume_path=POD_VOLUME, has_default_images=True
    ),
}
WITH_SETTINGS = [name for name, traits in SCHEDULERS.items() if traits.has_settings]
# Runs jobs as steps of the current Slurm allocation. Only `Scheduler.in_allocation` selects it.
SLURM_STEP = "slurm_step"
# Every scheduler that a run's record may name.
ALL_SCHEDULERS = SCHEDULERS | {SLURM_STEP: SchedulerTraits(takes_placement=True)}


class SchedulerSettings(Model):
    """The base of a scheduler's own section of the config."""

    # Keys that hold the user's own names, which are never reported as a misspelt `secrets`.
    free_form_keys: ClassVar[tuple[str, ...]] = ()

    def job_image(self) -> str | None:
        """Return the image for workloads that name none, if the section sets one."""
        return None

    def has_volume(self) -> bool:
        """Whether jobs get a persistent volume at the traits' `volume_path`."""
        return False


def settings_class(name: str) -> type[SchedulerSettings]:
    """Import the model of a scheduler's section: `NameSettings` in its `settings.py`.

    That module is a plug-in of the config, so it must not import the rest of its scheduler.
    """
    found: type[SchedulerSettings] = import_class(name, "settings", suffix="Settings")
    return found


def import_class(name: str, module: str, suffix: str = "") -> Any:
    """Import the class that is named after a scheduler from one of the modules in its folder."""
    class_name = name.title().replace("_", "") + suffix
    return getattr(import_module(f"llmb_run.schedulers.{name}.{module}"), class_name)
