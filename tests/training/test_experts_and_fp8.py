"""The hand-written passes of the experts and of FP8 layers give what autograd and torchao give."""

import copy

import pytest
import torch
from torch import nn

from llmb_run.train.models.grouped_matmul import Sorted
from support.experts import check_experts
from support.install import losses
from support.ranks import case, result, run_cases

pytestmark = pytest.mark.train


@pytest.mark.parametrize("counts", [(3, 0, 21, 1), (0, 0, 0, 0), None], ids=str)
@pytest.mark.parametrize("has_kernel", [True, False], ids=["H100", "A100"])
def test_each_way_to_multiply_the_experts_rows(monkeypatch, has_kernel, counts):
    monkeypatch.setattr(Sorted, "has_kernel", lambda rows: has_kernel)
    # Fills new tensors with NaN, so that an idle expert's gradient cannot be zero by luck.
    torch.use_deterministic_algorithms(True)
    try:
        check_experts("cpu", "fp32", counts)
    finally:
        torch.use_deterministic_algorithms(False)


def test_weights_cast_once_a_step_train_to_the_same_bits_as_torchaos():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    from llmb_run.train.models.fp8_weights import cast_once_a_step

    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32, bias=False))
    theirs = convert_to_float8_training(
        nn.Sequential(block).bfloat16(), config=Float8LinearConfig(emulate=True)
    )
    ours = copy.deepcopy(theirs)
    cast_once_a_step(ours, compile_casts=False)
    before = [weight.clone() for weight in ours.parameters()]
    steps = torch.randn(3, 2, 4, 16, 32, dtype=torch.bfloat16)
    for model in (theirs, ours):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        for micro_batches in steps:
            for batch in micro_batches:
                model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for mine, torchaos, first in zip(ours.parameters(), theirs.parameters(), before, strict=True):
        assert torch.equal(mine, torchaos) and not torch.equal(mine, first)


@pytest.mark.slow
@pytest.mark.long
def test_keeping_the_casts_changes_no_loss_in_any_layout(tmp_path):
    fp8 = case("pretrain_llama3.1", dtype="fp8", grad_accum=2, split="8,1,0", eval_interval=2)
    fp8 |= {"eval_iters": 1, "recompute_layers": 1}
    cases = {
        f"{tp}-{reshards}": fp8 | {"tp": tp, "reshard_weights": reshards}
        for tp in (1, 2)
        for reshards in (True, False)
    }
    runs = run_cases(tmp_path, 2, cases)
    for tp in (1, 2):
        kept, torchaos = runs[f"{tp}-False"], runs[f"{tp}-True"]
        assert result(kept)["evaluation"] == pytest.approx(result(torchaos)["evaluation"], abs=1e-6)
        assert len(losses(kept)) == 4 and losses(kept) == pytest.approx(losses(torchaos), abs=1e-6)
