"""The kind of the serving benchmark, and the names of what it measures."""

from llmb_run.contract.errors import UserError
from llmb_run.contract.kinds.base import JobDraft, Resolved, WorkloadKind
from llmb_run.contract.params.serving import ServingParams

# Of each server at the highest concurrency. It is the only figure that the gate judges.
OUTPUT_THROUGHPUT = "output_throughput"
PER_DEVICE = "tokens/s/device"
# Of the whole job at one level, which the label `concurrency` gives.
LEVEL_THROUGHPUT = "throughput"
MEDIAN_TPOT = "tpot_p50"
CONCURRENCY = "concurrency"


class ServingKind(WorkloadKind):
    params = ServingParams
    process_group = False
    main_metric = OUTPUT_THROUGHPUT
    can_tune = True

    def resolve(self, draft: JobDraft) -> Resolved:
        resolved = super().resolve(draft)
        tp, per_node = resolved.spec.params["tp"], draft.hardware.per_node
        if per_node and per_node < resolved.spec.scale and per_node % tp:
            raise UserError(
                f"tp={tp} does not divide a node's {per_node} device(s), and a server cannot span "
                "nodes. Lower tp."
            )
        return resolved
