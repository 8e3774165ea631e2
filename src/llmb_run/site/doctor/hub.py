"""The doctor's checks that the jobs' models and data sets are in the cache, or can be fetched."""

import json
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from llmb_run.config.cluster.hub import HubSettings, hub_settings
from llmb_run.config.cluster.model import Cluster
from llmb_run.planning.job import NativeJob
from llmb_run.schedulers import commands
from llmb_run.schedulers.doctor.checks import FAIL, OK, WARN, DoctorCheck
from llmb_run.site.doctor import hub_probe
from llmb_run.site.doctor.hub_probe import Lookup

_CACHE_SCAN_TIMEOUT_S = 60


@dataclass(frozen=True)
class _NeededRepo:
    # The parameter that names it: `model` or `dataset`.
    param: str
    name: str
    # The first workload and size that needs it.
    target: str
    # Whether the user has named or configured that workload, and not only installed it.
    is_wanted: bool

    @property
    def repo_type(self) -> str:
        return "model" if self.param == "model" else "dataset"

    @property
    def severity(self) -> str:
        # A job can use other data, but a different model would be a different benchmark.
        return FAIL if self.repo_type == "model" else WARN


def hub_checks(
    cluster: Cluster, jobs: Sequence[NativeJob], are_named: bool
) -> Iterator[DoctorCheck]:
    """Check each model and data set once for each set of hub settings that needs it."""
    configured = cluster.config.workloads.config
    groups: dict[HubSettings, dict[str, _NeededRepo]] = {}
    for job in sorted(jobs, key=lambda job: job.recipe.key not in configured):
        is_wanted = are_named or job.recipe.key in configured
        settings = hub_settings(cluster, job.recipe.key, job.environment)
        for param, name in job.recipe.schema.downloads(job.spec).items():
            download = _NeededRepo(param, name, f"{job.recipe.key}_{job.model_size}", is_wanted)
            groups.setdefault(settings, {}).setdefault(name, download)
    for settings, downloads in groups.items():
        yield from _probe(list(downloads.values()), dict(settings))


def _probe(downloads: Sequence[_NeededRepo], settings: Mapping[str, str]) -> Iterator[DoctorCheck]:
    repositories = [f"{download.repo_type}:{download.name}" for download in downloads]
    result = commands.run(
        [sys.executable, "-m", hub_probe.__name__, *repositories],
        env={**os.environ, **settings},
        timeout_s=_CACHE_SCAN_TIMEOUT_S + hub_probe.REQUEST_TIMEOUT_S * len(downloads),
    )
    if not result.ok:
        for download in downloads:
            detail = f"{download.name} could not be looked up: {result.last_error_line}"
            fix = "Check HF_HOME, HF_ENDPOINT and the other HF_ variables."
            yield DoctorCheck(download.param, download.severity, detail, fix)
        return
    for download, fields in zip(downloads, json.loads(result.out), strict=True):
        yield _report(download, Lookup(**fields))


def _report(download: _NeededRepo, lookup: Lookup) -> DoctorCheck:
    param = download.param
    name = download.name
    fetch = (
        f"Run `llmb-install express --workloads {download.target}`, as compute nodes are often "
        "offline."
    )
    if lookup.outcome == "cached":
        return DoctorCheck(param, OK, f"{name} is in the cache")
    if lookup.outcome == "available":
        return DoctorCheck(param, WARN, f"{name} can be fetched, but is not in the cache", fetch)
    if lookup.outcome == "unreachable":
        detail = f"{name} is not in the cache, and the hub cannot be reached"
        fix = f"Use a machine that can reach the hub. {fetch}"
        if not download.is_wanted:  # the user may have fetched only another size
            return DoctorCheck(param, WARN, detail, fix)
    elif lookup.outcome == "invalid_name":
        detail = f"{name} is neither a path nor a valid name on the hub"
        fix = f"Set `{param}` of {download.target} to OWNER/NAME or an absolute path."
    else:
        token = "with this HF_TOKEN" if lookup.has_token else "without an HF_TOKEN"
        detail = f"the hub returned HTTP {lookup.http_status} for {name} {token}"
        fix = (
            f"Accept its licence on the hub and set a valid HF_TOKEN, or set `{param}` of "
            f"{download.target} to a path."
        )
    return DoctorCheck(param, download.severity, detail, fix)
