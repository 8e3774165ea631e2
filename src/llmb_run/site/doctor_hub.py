"""The doctor's checks that models and data sets are at hand, or can be had."""

import os
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from llmb_run.config.cluster import Cluster
from llmb_run.launch.checks import FAIL, OK, WARN, Check
from llmb_run.launch.runtime import hf_home
from llmb_run.planning.job import NativeJob

_FETCH = "Run `llmb-install express --workloads {}`, as compute nodes are often offline."


def hub_checks(cluster: Cluster, jobs: Sequence[NativeJob]) -> Iterator[Check]:
    seen, is_reachable = set[str](), True
    for job in jobs:
        env = {"HF_HOME": str(hf_home(cluster)), **os.environ, **job.environment}
        target = f"{job.recipe.key}_{job.model_size}"
        for kind, name in job.recipe.schema.downloads(job.spec).items():
            if name in seen:
                continue
            seen.add(name)
            cache = Path(
                env.get("HF_HUB_CACHE") or f"{env['HF_HOME']}/hub",
                f"{kind}s--{name.replace('/', '--')}",
            )
            if any(cache.glob("snapshots/*/*.safetensors" if kind == "model" else "snapshots/*/*")):
                yield Check(kind, OK, f"{name} is in the cache")
                continue
            # A job can be given other data, but another model is another benchmark.
            token, gravity = _token(env), FAIL if kind == "model" else WARN
            status = _ask_hub(kind, name, env, token) if is_reachable else None
            is_reachable = status is not None
            if status == 200:
                yield Check(
                    kind,
                    WARN,
                    f"{name} can be fetched, but is not in the cache",
                    _FETCH.format(target),
                )
            elif status is None:
                fix = f"Where the hub is in reach: {_FETCH.format(target)}"
                yield Check(
                    kind, gravity, f"{name} is not in the cache, and the hub cannot be reached", fix
                )
            else:
                who = "this HF_TOKEN" if token else "a request with no HF_TOKEN"
                fix = (
                    f"Accept its licence on the hub and set a valid HF_TOKEN, or give {target} a "
                    f"path as `{kind}`."
                )
                yield Check(kind, gravity, f"the hub answers {status} for {name} to {who}", fix)


def _token(env: Mapping[str, str]) -> str:
    home = os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface"
    saved = Path(env.get("HF_TOKEN_PATH") or Path(home, "token"))
    return (env.get("HF_TOKEN") or (saved.read_text() if saved.is_file() else "")).strip()


def _ask_hub(kind: str, name: str, env: Mapping[str, str], token: str) -> int | None:
    if env.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        return None
    path = (
        f"{name}/resolve/main/config.json"
        if kind == "model"
        else f"datasets/{name}/resolve/main/README.md"
    )
    try:
        request = urllib.request.Request(
            f"{env.get('HF_ENDPOINT', 'https://huggingface.co').rstrip('/')}/{path}"
        )
        if token:  # and not to wherever the hub may redirect us
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.urlopen(request, timeout=10):
            return 200
    except urllib.error.HTTPError as refusal:
        return refusal.code
    except (OSError, ValueError):
        return None
