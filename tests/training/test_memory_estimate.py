"""Which jobs get an estimate of their memory."""

from dataclasses import replace

import pytest
import yaml

from llmb_run.contract.kinds.schema import ParamSchema
from support import WORKLOADS


def planned(workload, **general):
    metadata = yaml.safe_load((WORKLOADS / workload / "metadata.yaml").read_text())
    metadata["general"] |= general
    tiny = {"architecture": metadata["sizes"]["tiny"]["architecture"]}
    schema = ParamSchema({"general": metadata["general"], "sizes": {"tiny": tiny}})
    return schema.kind, schema.spec("tiny", "bf16", 1, "h100", {})


@pytest.mark.parametrize("workload", ["pretrain_llama3.1", "finetune_qwen"])
def test_the_kind_decides_and_not_the_name(workload):
    kind, spec = planned(workload)
    assert kind.memory(spec).total > 0
    assert kind.memory(replace(spec, workload="other_name")) == kind.memory(spec)

    kind, lookalike = planned(workload, workload_type=f"{workload.partition('_')[0]}_foo")
    assert kind.memory(lookalike) is None
