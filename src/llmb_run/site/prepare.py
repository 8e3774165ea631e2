"""Getting a workload's libraries, model and data ahead of time, since nodes are often offline."""

import importlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from llmb_run.config.cluster import Cluster
from llmb_run.config.recipe import Recipe, SupportedScales
from llmb_run.contract.errors import UserError
from llmb_run.launch.preflight import EXTRA_OF_MODULE, missing_modules
from llmb_run.launch.runtime import hf_home, job_python
from llmb_run.runs.snapshot import Snapshot
from llmb_run.runs.store import Store


def prepare(cluster: Cluster, recipe: Recipe, supported: SupportedScales) -> None:
    """The installers and the hub's client draw their own progress bars on our terminal."""
    config = cluster.config
    in_image = cluster.container(recipe.key) is not None
    python = sys.executable if in_image else job_python(cluster, recipe.key)
    spec = recipe.smallest_spec(supported, config.gpu_type, config.hardware)
    needed = ["torch", "transformers"] if in_image else recipe.schema.modules(spec)
    extras = {
        extra
        for module in missing_modules(python, needed)
        if (extra := EXTRA_OF_MODULE.get(module))
    }
    if extras:
        _install(python, sorted(extras))
    if not recipe.schema.downloads(spec):
        return
    code = Snapshot(recipe.folder, Store(config.llmb_install).private)
    code.install()
    usual_home = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    env = {
        "HF_HOME": str(hf_home(cluster)),
        "HF_TOKEN_PATH": f"{usual_home}/token",
        **os.environ,
        **({"HF_HOME": str(hf_home(cluster))} if in_image else {}),
        **config.environment,
        **cluster.workload(recipe.key).environment,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONPATH": str(code.dir),
    }
    command = [
        python,
        str(code.dir / "workload" / recipe.script),
        "--model_size",
        supported.size,
        "--download_only",
    ]
    if subprocess.run(command, env=env, check=False).returncode:
        raise UserError(f"{recipe.key}_{supported.size} is not ready; the message above says why.")


def _install(python: str, extras: Sequence[str]) -> None:
    wanted = [
        requirement.partition(";")[0].strip()
        for requirement in importlib.metadata.requires("llmb-run") or ()
        if any(f"extra == '{extra}'" in requirement.replace('"', "'") for extra in extras)
    ]
    uv = os.environ.get("UV") or shutil.which("uv")
    installer = (
        [uv, "pip", "install", "--compile-bytecode", "--python", python]
        if uv
        else [python, "-m", "pip", "install"]
    )
    if subprocess.run([*installer, *wanted], check=False).returncode:
        raise UserError(f"Could not install {' '.join(wanted)} for {python}. Install them by hand.")
    importlib.invalidate_caches()
