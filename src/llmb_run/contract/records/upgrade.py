"""Upgrades what earlier releases stored to the current formats, in memory, as it is read.

This is the only module that knows about older formats. The files themselves are left as they are.
A field that was only added needs no code here, just a default. Jobs read specs and events too, so
this module is on the job side.
"""

import contextlib
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, cast

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import Json, damaged, plain, read_json, read_stored_bytes
from llmb_run.contract.records.event_types import Event
from llmb_run.contract.records.hang import Hang
from llmb_run.contract.records.measurement import Finding, Measurement
from llmb_run.contract.records.result import Rank
from llmb_run.contract.records.slow_parts import (
    ALL_REDUCE,
    MATMUL,
    PAIR_BANDWIDTH,
    SPEED_CHECKS,
    device_labels,
    slow_device,
    slow_link,
)
from llmb_run.contract.secrets.forms import form_spans, hidden
from llmb_run.contract.secrets.masking import (
    masked_overrides,
    masked_texts,
    scrubbed,
    secret_values,
    unmistakable,
    value_spans,
)

# Earlier releases masked every variable with one of these in its name, even MAX_TOKEN_LEN.
NAMES_ONCE_MASKED = "(?i)TOKEN|SECRET|PASSWORD|CREDENTIALS|KEY"
# The configurations of an earlier report repeated their findings in these. A baseline ignores them.
REMOVED_REPORT_FIELDS = frozenset({"slow_ranks", "slow_nodes", "slow_links"})
# A finding had no `kind`. Those of all other checks are errors.
_KIND_OF_CHECK = {
    **dict.fromkeys(SPEED_CHECKS, "slow"),
    **dict.fromkeys(("wrong_answer", "matmul_answer"), "wrong_answer"),
    **dict.fromkeys(("collective_answer", "wrong_transfer"), "wrong_answer"),
    "inventory": "mismatch",
}
_STAGE_OF_CHECK = {
    **dict.fromkeys(
        (PAIR_BANDWIDTH, "uplink_bandwidth", "wrong_transfer", "port_errors"), "fabric"
    ),
    **dict.fromkeys(
        (ALL_REDUCE, "all_gather", "reduce_scatter", "all_to_all", "collective_answer"),
        "collectives",
    ),
    "training": "training",
    "device_speed": "training",
    "weak_scaling": "scaling",
    "burn_in": "burn-in",
}
_WRONG_SHAPE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


def record(path: str, stored: Json) -> None:
    """Upgrade a record's fields in place. Its file's name says which kind of record it is."""
    folder, _, name = path.rpartition("/")
    if step := _BY_FILE_NAME.get("given-up-N.json" if name.startswith("given-up-") else name):
        try:
            step(stored, folder)
        except _WRONG_SHAPE:
            raise damaged(path, "a field has the wrong type") from None


def events(stored: Iterable[Event]) -> Iterator[Event]:
    """Upgrade a run's events. `end` events had no `kind`, and held the node benchmark's figures."""
    places: list[Any] = []
    for event in stored:
        if event["event"] == "start":
            places = event["ranks"]
        elif event["event"] == "finding" and "finding" in event:
            _add_kind(event["finding"])
        elif event["event"] == "end":
            end = cast(Json, event)
            if checks := end.pop("node_checks", None):
                ranks = [Rank(place["rank"], place["host"], place["device"]) for place in places]
                slow = [rank for rank in ranks if rank.rank in (end.get("slow_ranks") or ())]
                measurements, findings = _node_benchmark(checks, ranks, slow)
                for item in measurements:
                    yield {"event": "measurement", "measurement": vars(item)}
                for finding in findings:
                    yield {"event": "finding", "finding": vars(finding)}
            if "kind" not in end and (reason := end.get("reason")):
                if reason.startswith("the check took over"):
                    event["kind"] = "timeout"
                elif reason == "the job was stopped":
                    event["kind"] = "stopped"
        yield event


def hang_in(lines: Iterable[str]) -> Hang | None:
    """Return the hang in the log of a job that reported it only as a sentence."""
    for line in lines:
        if " hangs" not in line:
            continue
        if found := re.search(r"ERROR: ([^:]*: ((?:rank \d+ on [^\s,]+(?:, )?)+) hangs)", line):
            return Hang(found[1], sorted(set(re.findall(r"on ([^\s,]+)", found[2]))))
    return None


def unmasked_secrets(run_dir: Path, listed: Collection[str] = ()) -> set[str]:
    """Return the secrets that an earlier release left in a run's record, script and result."""
    values = _secrets_in(run_dir / "run.json", ("env", "overrides"), listed)
    values |= _secrets_in(run_dir / "result.json", ("environment",))
    for path in run_dir.glob("job.s*"):
        exported = {}
        with contextlib.suppress(UserError, OSError):
            script = read_stored_bytes(path).decode(errors="surrogateescape")
            for name, word in re.findall(r"(?m)^export (\w+)=(.*)$", script):
                with contextlib.suppress(ValueError):
                    exported[name] = " ".join(shlex.split(word))
        values.update(secret_values(exported))
    return values


def _secrets_in(path: Path, fields: Iterable[str], listed: Collection[str] = ()) -> set[str]:
    try:
        stored = read_json(path, 1)
    except (UserError, OSError):
        return set()
    parts = [stored[name] for name in fields if isinstance(stored.get(name), dict)]
    return {value for part in parts for value in secret_values(part, listed)}


def _run(stored: Json, folder: str) -> None:
    """Mask the kinds of secrets that earlier releases did not recognise."""
    if stored.get("env"):
        stored["env"] = masked_texts(stored["env"])
    if overrides := stored.get("overrides"):
        stored["overrides"] = masked_texts(overrides)
        stored["params"] |= masked_overrides(stored["params"], overrides)
    if tag := stored.get("tag"):
        stored["tag"] = scrubbed(tag)
    # A resume writes these to a new llmb-config file.
    job_config = stored.get("settings", {}).get("job_config")
    for name in ("env_overrides", "model_overrides") if isinstance(job_config, dict) else ():
        if job_config.get(name) and isinstance(job_config[name], dict):
            job_config[name] = masked_texts(job_config[name])


def _result(stored: Json, folder: str) -> None:
    """Turn `slow_ranks` and `node_checks` into findings and measurements, and mask secrets."""
    checks = stored.pop("node_checks", None)
    if checks or stored.get("slow_ranks"):
        if not stored.get("measurements") and not stored.get("findings"):
            known = Rank.__dataclass_fields__.keys()
            ranks = [
                Rank(**{name: rank[name] for name in rank.keys() & known})
                for rank in stored.get("ranks", [])
            ]
            slow = [rank for rank in ranks if rank.rank in stored.get("slow_ranks", ())]
            measurements, findings = _node_benchmark(checks, ranks, slow)
            stored["measurements"] = plain(measurements)
            stored["findings"] = plain([*map(slow_device, slow), *findings])
        for finding in stored.get("findings", []):
            if finding["check"] in SPEED_CHECKS:
                finding["severity"] = "fail"  # these used to be warnings
    for finding in stored.get("findings", []):
        _add_kind(finding)
    environment = stored.get("environment", {})
    if stored.get("invalid_reason") or stored.get("findings"):
        given = _secrets_in(Path(folder, "run.json"), ("env", "overrides"))
        values = unmistakable({*given, *secret_values(environment)})

        def mask(text: str) -> str:
            return hidden(text, [*form_spans(text), *value_spans(text, values)])

        if stored.get("invalid_reason"):
            stored["invalid_reason"] = mask(stored["invalid_reason"])
        for finding in stored.get("findings", []):
            finding["message"] = mask(finding["message"])
    environment.update(masked_texts(environment))


def _add_kind(finding: Json) -> None:
    finding.setdefault("kind", _KIND_OF_CHECK.get(finding["check"], "error"))


def _node_benchmark(
    checks: Any, ranks: list[Rank], slow_ranks: list[Rank]
) -> tuple[list[Measurement], list[Finding]]:
    """Convert `node_checks`. It gives nothing if a workload stored other things there."""
    try:
        rates = zip(device_labels(ranks), checks.get("matmul_tflops", []), strict=False)
        figures = [(MATMUL, rate, "TFLOPS", labels) for labels, rate in rates]
        for row in checks.get("all_reduce", []):
            figures.append(
                (ALL_REDUCE, row["busbw_gb_per_s"], "GB/s", {"bytes": int(row["bytes"])})
            )
        for pair in checks.get("pairs", []):
            node, peer = map(str, pair["nodes"])
            figures.append((PAIR_BANDWIDTH, pair["gb_per_s"], "GB/s", {"node": node, "peer": peer}))
        measurements = [
            Measurement(name, float(value), unit, "higher", labels, judged=False)
            for name, value, unit, labels in figures
        ]
        explained = {rank.host for rank in slow_ranks}
        links = [[node] for node in checks.get("slow_nodes", []) if node not in explained]
        links += checks.get("slow_links", [])
        return measurements, [slow_link(list(map(str, nodes))) for nodes in links]
    except _WRONG_SHAPE:
        return [], []


def _spec(stored: Json, folder: str) -> None:
    """Spell out what `norm_eps` and `gradient_checkpointing` used to imply."""
    params = stored.get("params", {})
    trains = "master_weights" in params
    if trains and params.get("gradient_checkpointing") and not params.get("recompute_layers"):
        params["recompute_layers"] = "all"
    architecture = stored.get("architecture") or {}
    if "norm_eps" in architecture:
        eps = architecture.pop("norm_eps")
        implied: Json
        if architecture.get("model_type") == "gpt2":
            implied = {"activation_function": "gelu", "tie_word_embeddings": False}
            implied |= dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
            architecture["layer_norm_epsilon"] = eps
        else:
            heads = architecture.get("num_attention_heads")
            implied = {"num_key_value_heads": heads, "sliding_window": None}
            architecture["rms_norm_eps"] = eps
        stored["architecture"] = implied | architecture


def _examples_report(stored: Json, folder: str) -> None:
    """A fine-tune's report on its rows had no warnings."""
    stored.setdefault("warnings", [])


def _acceptance(stored: Json, folder: str) -> None:
    """Version 1 stored why a node was unavailable as text, such as `drained: bad DIMM`."""
    if stored["schema_version"] > 1:
        return
    for name in stored.keys() & {"unavailable", "skipped"}:
        for node, text in stored[name].items():
            kind, _, detail = text.partition(": ")
            is_known = kind in ("busy", "drained", "down", "reserved")
            stored[name][node] = {
                "kind": kind if is_known else "other",
                "detail": detail if is_known else text,
            }


def _acceptance_request(stored: Json, folder: str) -> None:
    """Before version 3, the cluster's name was in the verdict, and a node's size in the jobs."""
    _acceptance(stored, folder)
    if stored["schema_version"] > 2:
        return
    stored |= {"cluster": None, "devices": 1, "is_partial": stored["nodelist"] is not None}
    with contextlib.suppress(FileNotFoundError, UserError):
        stored["cluster"] = read_json(Path(folder, "verdict.json"), 1).get("cluster")
    # The first step of the first attempt tests each node by itself.
    first = Path(folder)
    with contextlib.suppress(FileNotFoundError, UserError, *_WRONG_SHAPE):
        while earlier := read_json(first / "request.json", 2)["retest_of"]:
            first = first.with_name(earlier) if earlier < first.name else first / "damaged"
        step = read_json(first / "step-01/step.json", 2)
        batch = read_json(first.parents[1] / ".llmb/batches" / step["batch"] / "batch.json", 1)
        stored["devices"] = batch["jobs"]["job0"]["scale"] // len(step["groups"][0])


def _verdict(stored: Json, folder: str) -> None:
    """A verdict had no revision, and no status.json beside it. Any later pass cleared a fault."""
    if "revision" in stored or "nodes" not in stored:
        return
    finished_at = stored["finished_at"]
    time = datetime.fromisoformat(finished_at).timestamp()
    faults = []
    for finding in stored.setdefault("findings", []):
        _add_kind(finding)
        if finding["measured"] and finding["unit"]:
            finding["kind"] = "slow"
        if finding["severity"] == "fail":
            faults += _faults_of(finding, time, Path(folder))
    named = {fault["subject"][1] for fault in faults}
    for node in (
        node for node, verdict in stored["nodes"].items() if verdict == "fail" and node not in named
    ):
        faults += _faults_of(
            plain(
                Finding(
                    "fail",
                    "host",
                    [node],
                    None,
                    "completion",
                    None,
                    None,
                    None,
                    f"{node} failed.",
                    None,
                )
            ),
            time,
            Path(folder),
        )
    for fault in faults if stored.get("overrides") else ():
        fault["sizes"] = {}  # its tests may have been shorter still
    for check in stored.get("checks", ()):
        labels = (
            item["labels"] for item in stored["measurements"] if item["name"] == check["check"]
        )
        places = ("node", "device", "rail")
        check["labels"] = {
            name: value for name, value in next(labels, {}).items() if name not in places
        }
        check["has_reference"] = check["reference"] is not None
    stored |= {
        "judged_at": finished_at,
        "replaces": [item["id"] for item in stored.get("history", ())],
        "narrowed": ["nodes"] * bool(stored.get("nodelist"))
        + ["set"] * bool(stored.get("overrides")),
        "tested_nodes": {
            name: given for name, given in stored["nodes"].items() if given != "untested"
        },
        "tested_switches": {
            item["name"]: item["verdict"]
            for item in stored["switches"]
            if item["verdict"] in ("pass", "fail")
        },
        "unreached": [name for name, given in stored["nodes"].items() if given == "untested"],
        "faults": faults,
        "cleared": None,
    }


def _faults_of(finding: Json, time: float, folder: Path) -> list[Json]:
    """The scope of its test is not known, so any that is not a smoke test can clear it."""
    stage = _STAGE_OF_CHECK.get(finding["check"], "nodes")
    subjects = [("node", node, "") for node in finding["nodes"]] or [("cluster", "", "")]
    check = "completion"
    if finding["switch"]:
        subjects, check = [("switch", finding["switch"], "")], "uplink_bandwidth"
    elif not finding["nodes"] and stage == "nodes":
        stage = "collectives"
    attempt = folder.parent if folder.name.startswith("revision-") else folder
    common = {
        "stage": stage,
        "check": check,
        "finding": finding,
        "time": time,
        "acceptance": attempt.name,
    }
    sizes = {"nodes": {"matmul_seconds": 4}, "fabric": {"pair_seconds": 1}}.get(stage, {})
    return [common | {"subject": subject, "sizes": sizes} for subject in subjects]


_BY_FILE_NAME: dict[str, Callable[[Json, str], None]] = {
    "run.json": _run,
    "spec.json": _spec,
    "result.json": _result,
    "report.json": _examples_report,
    "request.json": _acceptance_request,
    "verdict.json": _verdict,
    "step.json": _acceptance,
    "given-up-N.json": _acceptance,
}
