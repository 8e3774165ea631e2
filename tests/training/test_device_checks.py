"""The tests that `accept` runs on one device."""

import itertools

import pytest
import torch

from llmb_run.checks.node.device import DeviceTests

pytestmark = pytest.mark.train


# The first product is the reference and the second a warm-up. A batch of 16 follows.
@pytest.mark.parametrize("wrong_call", [None, *range(3, 19)])
def test_any_one_wrong_product_is_counted(monkeypatch, wrong_call):
    calls, multiply = itertools.count(1), torch.mm

    def mm(*arguments, **options):
        product = multiply(*arguments, **options)
        if next(calls) == wrong_call:
            product[1, 1] += 0.001
        return product

    monkeypatch.setattr(torch, "mm", mm)
    outcome = DeviceTests("cpu", 0).matmul("fp32", 128, seconds=0)
    assert outcome.wrong_answers == (1 if wrong_call else 0) and next(calls) == 19
