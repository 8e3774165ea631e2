"""No job runs code from a hub, or from a model's folder, unless it is asked to."""

import json
import os
import subprocess
import sys

import pytest

from llmb_run.train.finetune.random_model import write_random_model
from support import WORKLOADS

pytestmark = [pytest.mark.train, pytest.mark.slow]

LLAMA = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16, "vocab_size": 258}
LLAMA |= {"num_attention_heads": 2, "intermediate_size": 16}


def test_no_library_finds_the_hubs_loader_of_kernels():
    script = (
        "import importlib.util, sys; assert importlib.util.find_spec('kernels'); "
        "import llmb_run.train.entry, bitsandbytes, peft, transformers.integrations.hub_kernels; "
        "assert not [name for name in sys.modules if name.startswith('kernels.')]"
    )
    env = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    subprocess.run([sys.executable, "-c", script], env=env | {"HF_HUB_OFFLINE": "1"}, check=True)


def test_a_models_own_code_is_refused_even_if_stdin_says_yes(tmp_path):
    model = write_random_model(tmp_path / "model", LLAMA, seed=0)
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = LLAMA | {"model_type": "own", "auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    train = [WORKLOADS / "finetune_qwen/train.py", "--model_size=tiny", f"--model={model}"]
    done = subprocess.run(
        [sys.executable, *train, f"--output_dir={tmp_path / 'run'}"],
        env=os.environ | {"HF_HOME": str(tmp_path / "cache")},
        input="y\n" * 9,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr and "never runs" in done.stderr
    assert not (tmp_path / "ran").exists()
