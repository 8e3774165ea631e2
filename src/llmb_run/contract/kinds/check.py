"""The kind of any workload that runs one process on each node, with no process group."""

from llmb_run.contract.kinds.base import WorkloadKind
from llmb_run.contract.params.checks import CheckParams


class CheckKind(WorkloadKind):
    params = CheckParams
    process_group = False
