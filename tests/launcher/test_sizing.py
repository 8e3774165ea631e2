"""The scale that planning advises, and that --min-scale chooses, is the smallest that fits."""

import json
import re

import pytest

H100 = {"gpu_type": "h100", "gpus_per_node": 8, "slurm": {"gpu_partition": "gpu"}}
LLAMA = "-w pretrain_llama3.1_70b -d bf16"
CUSTOM = "-w pretrain_custom --set model=config.json"
QWEN3_32B = {
    "model_type": "qwen3",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 25600,
    "vocab_size": 151936,
}


def fits(site, line, scale):
    done = site.call(f"submit --dry-run --json {line} --scale {scale}", code=None)
    return done.code == 0 and json.loads(done.out)[0]["estimated_memory_gb"] <= 0.9 * 85


@pytest.mark.parametrize(
    ("line", "scale"),
    [
        (f"{LLAMA} --set layout=manual", 24),
        # Its own ep=32 is invalid at scale 8, so there is no estimate of its memory there.
        ("-w pretrain_qwen3_235b -d bf16", 56),
        # 24 have the memory, but do not divide the batch.
        (f"{LLAMA} --set layout=manual --set global_batch_size=80", 32),
    ],
)
def test_the_advised_scale_plans_and_one_node_less_does_not_fit(install, line, scale):
    site = install(**H100)
    error = site.call(f"submit --dry-run {line} --scale 8", code=1).err
    assert re.findall(r"--scale (\d+)", error) == [str(scale)]
    assert fits(site, line, scale) and not fits(site, line, scale - 8)


def test_no_scale_is_advised_that_the_machine_lacks_or_that_does_not_help(install):
    one_box = install("one", gpu_type="h100", gpus_per_node=8)
    assert "--scale" not in one_box.call(f"submit --dry-run {LLAMA} --scale 8", code=1).err
    line = "submit --dry-run -w pretrain_llama3.1_8b -d bf16 --scale 8 --set strategy=ddp"
    assert "--scale" not in install(**H100).call(line, code=1).err


def test_min_scale_finds_where_an_own_model_fits(install):
    site = install(**H100)
    site.write("config.json", json.dumps(QWEN3_32B))
    assert [job["scale"] for job in site.plan(f"{CUSTOM} --min-scale")] == [8]
    assert fits(site, CUSTOM, 8) and not fits(site, CUSTOM, 7)
    assert [job["scale"] for job in site.plan(f"{CUSTOM} --min-scale --set pp=3")] == [24]
    assert "Try --scale 8" in site.call(f"submit {CUSTOM} --min-scale --max-scale 4", code=1).err


def test_min_scale_keeps_a_listed_scale_unless_the_settings_outgrow_it(install):
    site = install(**H100)
    line = f"{LLAMA} --min-scale --set layout=manual --set seq_len=[8192,65536]"
    large, listed = site.plan(line)
    assert listed["scale"] == 32 < large["scale"] and large["estimated_memory_gb"] <= 0.9 * 85
