"""The stages of each level, in order."""

from collections.abc import Mapping

from llmb_run.accept.evidence import Level
from llmb_run.accept.stages.base import Stage
from llmb_run.accept.stages.collectives import CollectivesStage
from llmb_run.accept.stages.fabric import FabricBurnInStage, FabricStage
from llmb_run.accept.stages.nodes import BurnInStage, NodesStage
from llmb_run.accept.stages.nvlink import NvlinkStage
from llmb_run.accept.stages.reach import ReachStage
from llmb_run.accept.stages.site import SiteStage
from llmb_run.accept.stages.storage import StorageStage
from llmb_run.accept.stages.training import ScalingStage, TrainingStage
from llmb_run.accept.stages.witness import WitnessStage

_FIRST = (NodesStage(), ReachStage(), FabricStage())
# Below `standard`, it has paths to test only if the user names some.
_STORAGE = StorageStage()
_QUICK = (*_FIRST, NvlinkStage(), CollectivesStage(), _STORAGE)
_STANDARD = (*_QUICK, TrainingStage(), ScalingStage(), WitnessStage())
LEVELS: dict[Level, tuple[Stage, ...]] = {
    "smoke": (*_FIRST, _STORAGE),
    "quick": _QUICK,
    "standard": _STANDARD,
    "burn-in": (*_STANDARD, BurnInStage(), FabricBurnInStage()),
}


def stages_of(level: Level, has_fabric: bool, checks: Mapping[str, bool]) -> list[Stage]:
    """Return the stages that a node must pass. The site's own come before the long ones."""
    own = [stage for stage in LEVELS[level] if has_fabric or not stage.needs_fabric]
    short = [stage for stage in own if stage in _QUICK]
    return [*short, *(SiteStage(*item) for item in checks.items()), *own[len(short) :]]


def lowest_level_with(stage: str) -> Level:
    """Return the level at which to repeat a stage. Every level has the site's checks."""
    levels = (level for level in LEVELS if any(item.name == stage for item in LEVELS[level]))
    return next((level for level in levels if level != "smoke"), "quick")
