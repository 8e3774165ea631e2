"""Our MPI backend, memory use during loading, and the node benchmark's rules."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import WORKLOADS
from support.install import losses
from support.ranks import (
    MPIRUN,
    assert_lag_is_communication,
    case,
    launcher,
    load_module,
    result,
    run_cases,
)

pytestmark = pytest.mark.train


@pytest.mark.mpi
def test_collectives_in_half_precision_and_beyond_32_bit_counts():
    command = [*launcher(2, mpi=True), Path(__file__).with_name("on_ranks.py"), "collectives"]
    done = subprocess.run(
        command, env={**os.environ, "MASTER_ADDR": "127.0.0.1"}, capture_output=True, text=True
    )
    assert done.stdout.count("checked") == 2, done.stderr


@pytest.mark.mpi
def test_half_precision_and_checkpoints_over_mpi(tmp_path):
    def qwen(**flags):
        return case("finetune_qwen", backend="mpi", seq_len=128, timing_warmup_steps=1, **flags)

    cases = {
        "fp32": qwen(lagging=True),
        "fp16": qwen(dtype="fp16"),
        "bf16": qwen(dtype="bf16", master_weights=False),
    }
    cut = qwen(checkpoint_interval=1, checkpoint_background=True, stop_at=2)
    runs = run_cases(tmp_path, 2, cases | {"cut": cut}, mpi=True)
    run_cases(tmp_path, 2, {"cut": qwen()}, mpi=True)
    assert_lag_is_communication(runs["fp32"])
    for name, within in (("fp16", 0.03), ("bf16", 0.03), ("cut", 1e-6)):
        assert result(runs[name])["valid"]
        assert losses(runs[name]) == pytest.approx(losses(runs["fp32"]), abs=within)


@pytest.mark.mpi
def test_ranks_with_different_settings_stop(tmp_path):
    train = [
        sys.executable,
        WORKLOADS / "finetune_qwen/train.py",
        "--model_size=tiny",
        "--backend=mpi",
        f"--output_dir={tmp_path}",
    ]
    command = [*MPIRUN, "-np", "1", *train, ":", "-np", "1", "env", "BENCH_BATCH_SIZE=3", *train]
    assert subprocess.run(
        command, env={**os.environ, "MASTER_ADDR": "127.0.0.1"}, capture_output=True
    ).returncode
    assert "Rank 1 has different settings" in result(tmp_path)["invalid_reason"]


@pytest.mark.slow
def test_loading_keeps_no_whole_copy_of_the_model_on_a_rank(tmp_path):
    command = [*launcher(2), Path(__file__).with_name("on_ranks.py"), "loading", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    shares = [
        float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("share")
    ]
    # Half of the model, plus briefly the whole embedding.
    assert len(shares) == 2 and max(shares) < 0.9, done.stderr


@pytest.mark.slow
def test_peak_memory_leaves_out_that_of_the_parent():
    ballast = b"x" * 2 * 10**9
    script = "from llmb_run.train.device import peak_resident_gb; print(peak_resident_gb())"
    assert 0.1 < float(subprocess.check_output([sys.executable, "-c", script])) < len(ballast) / 1e9


@pytest.mark.parametrize("count", [1, 2, 5, 8])
def test_every_pair_of_nodes_meets_once(count):
    rounds = list(load_module("microbenchmark_nodes", "transfers").pairings(count))
    assert sorted(pair for pairs in rounds for pair in pairs) == list(
        itertools.combinations(range(count), 2)
    )
    assert all(len({node for pair in pairs for node in pair}) == 2 * len(pairs) for pairs in rounds)


def test_a_slow_node_is_told_from_a_slow_link():
    def blamed(is_slow):
        pairs = [
            {"nodes": list(pair), "gb_per_s": 10 if is_slow(pair) else 45}
            for pair in itertools.combinations("abcd", 2)
        ]
        return load_module("microbenchmark_nodes").blame(pairs)

    assert blamed(lambda pair: "c" in pair)[0] == ["c"]
    assert blamed(lambda pair: pair == ("a", "d")) == ([], [["a", "d"]])
    assert blamed(lambda pair: False) == ([], [])


def test_transfers_that_the_processors_limit_blame_no_link():
    # As measured between four healthy nodes on loopback.
    rates = {"ad": 1.85, "bc": 3.0, "ac": 2.41, "bd": 2.56, "ab": 2.39, "cd": 2.55}
    pairs = [{"nodes": list(pair), "gb_per_s": rate} for pair, rate in rates.items()]
    blame = load_module("microbenchmark_nodes").blame
    assert blame(pairs, on_cpu=True) == ([], [])
    shaped = [pair | {"gb_per_s": 0.019 if "c" in pair["nodes"] else 0.024} for pair in pairs]
    assert blame(shaped, on_cpu=True)[0] == ["c"]
