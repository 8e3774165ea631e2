"""A site's own check as a stage. It sets its own limits, and fails a part by flagging it."""

from collections.abc import Mapping

from llmb_run.accept.rules.assessment import COMPLETION, Assessment
from llmb_run.accept.stages.base import START_UP_S, Stage


class SiteStage(Stage):
    repeats = False
    proves = COMPLETION

    def __init__(self, key: str, is_solo: bool) -> None:
        self.name = self.workload = key
        self.is_solo = is_solo

    def expected_s(self, params: Mapping[str, float], devices: int) -> float:
        return START_UP_S

    def add_samples(self, assessment: Assessment) -> None:
        super().add_samples(assessment)
        latest = {item.key: item for _, job in assessment.jobs() for item in job.measurements}
        assessment.measurements += latest.values()
