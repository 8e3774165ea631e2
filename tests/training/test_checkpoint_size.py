"""The checkpoint's size that `estimate` computes, against the tensors in real checkpoints."""

import math

import pytest
from torch.distributed.checkpoint import FileSystemReader

from llmb_run.contract.estimate.checkpoint_size import checkpoint_bytes
from llmb_run.contract.kinds.schema import ParamSchema
from llmb_run.yamlfile import read_metadata
from support import WORKLOADS
from support.ranks import case, result, run_cases

pytestmark = [pytest.mark.train, pytest.mark.slow]

CASES = {
    "experts": ("pretrain_qwen3", "bf16", {"ep": 1}),
    "bf16": ("finetune_qwen", "bf16", {"master_weights": False}),
    "lora": ("finetune_qwen", "bf16", {"adapter": "lora", "lora_target_modules": "all-linear"}),
    "lora-bf16": ("finetune_qwen", "bf16", {"adapter": "lora", "master_weights": False}),
}


def test_the_modelled_size_is_that_of_the_saved_tensors(tmp_path):
    short = {"max_steps": 2, "checkpoint_interval": 2, "save_model": False, "backend": "gloo"}
    cases = {
        name: case(workload, dtype=dtype, **short, **given)
        for name, (workload, dtype, given) in CASES.items()
    }
    for name, run_dir in run_cases(tmp_path, 1, cases).items():
        workload, dtype, given = CASES[name]
        schema = ParamSchema(read_metadata(WORKLOADS / workload / "metadata.yaml"))
        modelled = checkpoint_bytes(schema.spec("tiny", dtype, 1, "cpu", given), schema.kind.params)
        on_disk = result(run_dir)["checkpoint"]["bytes"]
        stored = FileSystemReader(run_dir / "checkpoints/step-2").read_metadata()
        tensors = stored.state_dict_metadata.values()
        held = sum(math.prod(each.size) * each.properties.dtype.itemsize for each in tensors)
        assert modelled == pytest.approx(held, rel=0.005), name
        # The rest is a header for each tensor.
        assert 0 < on_disk - held < 3000 * len(tensors), name
