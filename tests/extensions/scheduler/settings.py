"""The config's `spool` section."""

from llmb_run.config.cluster.schedulers import SchedulerSettings
from llmb_run.config.models import Count


class SpoolSettings(SchedulerSettings):
    queue: str = "batch"
    priority: Count = 1
