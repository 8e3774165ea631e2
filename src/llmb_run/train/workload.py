"""The base class that a workload's train.py extends."""

from abc import ABC, abstractmethod
from typing import ClassVar

from llmb_run.contract.records.spec import JobSpec
from llmb_run.train.arguments import Aliases
from llmb_run.train.session import Session


class Workload(ABC):
    """The base class of a workload whose ranks share a process group."""

    flag_aliases: ClassVar[Aliases] = {}

    def __init__(self, session: Session) -> None:
        self.session = session
        self.spec = session.spec
        self.world = session.world

    @classmethod
    def download(cls, spec: JobSpec) -> None:
        """Fetch what the job needs, on a machine that is online."""

    @abstractmethod
    def run(self) -> int:
        """Run the workload on this rank, and return the exit status."""
