"""The kind of any workload whose ranks form a process group and run code of its own."""

from llmb_run.contract.kinds.base import WorkloadKind
from llmb_run.contract.params.ranks import RankParams


class RanksKind(WorkloadKind):
    params = RankParams
