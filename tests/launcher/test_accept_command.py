"""The `accept` command on a simulated Slurm: its flags, its records and its formats."""

import hashlib
import io
import json
import re
import shlex
import shutil
import sys
import tarfile
from xml.etree import ElementTree

import pytest
import yaml
import zstandard

from llmb_run import api
from llmb_run.accept.jobs import cluster_for_stages
from llmb_run.config.cluster.model import read_cluster
from llmb_run.schedulers.base import Unavailable
from llmb_run.schedulers.scripts.runtime import job_python
from llmb_run.topology.hostlist import expand
from support import in_browser
from support.accepting import SETTINGS, AcceptingSlurm
from support.clusters import Simulation, faulty
from support.install import Install
from support.recipes import recipe

pytestmark = pytest.mark.slow


@pytest.fixture
def stored(install):
    """An install with one acceptance, which has found a device, a link and a switch."""
    site = install(**SETTINGS, cluster_name="<b>orion")
    cluster = faulty(
        links={"s3": 0.5},
        flaps={"n5": (0.2, 2, 10)},
        slow={("matmul", "n7", "cuda:1"): 0.8},
        unavailable={"n2": Unavailable("drained", "<script>\x07")},
    )
    site.slurm = AcceptingSlurm(cluster)
    site.verdict = site.slurm.accept(site)
    site.folder = site.dir / "acceptance" / site.verdict["id"]
    return site


def configure(site, **settings):
    site.config.write_text(yaml.safe_dump(yaml.safe_load(site.config.read_text()) | settings))


def test_every_format(stored):
    answer = stored.slurm.call(stored, "accept --resume --json --junit out.xml -o out.html", code=3)
    verdict = json.loads(answer.out)
    assert verdict == json.loads((stored.folder / "verdict.json").read_text())
    assert (verdict["verdict"], verdict["nodes"]["n2"]) == ("fail", "untested")
    assert [
        (item["part"], item["kind"], item["nodes"], item["switch"]) for item in verdict["findings"]
    ] == [
        ("device", "slow", ["n7"], None),
        ("link", "unsteady", ["n5"], None),
        ("switch", "slow", [], "s3"),
    ]
    assert verdict["exclude"] == "--exclude 'n[5,7]'"
    assert verdict["drain"][0].startswith("scontrol update NodeName=n5 State=DRAIN Reason=")
    suite = ElementTree.parse(stored.dir / "out.xml").getroot()
    failed = [case.get("name") for case in suite if case.find("failure") is not None]
    assert (failed, suite.get("errors")) == (["n5", "n7", "s3", "verdict"], "1")
    page = (stored.dir / "out.html").read_text()
    assert "<script>" not in page and "<b>orion" not in page and "GPU-n7-1" in page
    text = stored.call("accept --resume", code=3).out
    assert text.startswith("FAIL  device n7") and "FAIL: 3 faults" in text.splitlines()[-1]


def test_a_finding_has_what_it_takes_to_check_it(stored, install):
    device, link, switch = stored.verdict["findings"]
    assert device["hardware"] == {"n7 cuda:1 UUID": "GPU-n7-1"}
    ports = {f"n5 rail {rail} port": f"mlx5_{rail}" for rail in range(8)}
    assert link["hardware"] == {"n5 addresses": "ib0 address-of-n5", **ports}
    assert min(link["course"]) == pytest.approx(0.2 * 48, rel=0.1) and link["course_s"] >= 16
    jobs = {job["job_id"] for job in json.loads(stored.call("jobs --json").out)}
    for finding in (device, link, switch):
        assert finding["job_id"] in jobs and finding["time"] and finding["partners"]
        assert finding["measured"] < finding["limit"] < finding["expected"]
    stored.slurm.cluster.unavailable = {}
    for number, finding in enumerate((device, link, switch)):
        elsewhere = install(f"vendor{number}", **SETTINGS)
        again = stored.slurm.accept(elsewhere, shlex.join(shlex.split(finding["reproduce"])[2:]))
        names = [(item["kind"], item["nodes"], item["switch"]) for item in again["findings"]]
        assert (finding["kind"], finding["nodes"], finding["switch"]) in names


def test_judging_again_adds_a_revision_and_changes_no_earlier_one(install):
    site = install(**SETTINGS)
    slurm = AcceptingSlurm(faulty(slow={"matmul": 0.7}))
    first = slurm.accept(site)
    folder = site.dir / "acceptance" / first["id"]
    signed = {path: path.read_bytes() for path in (folder / "revision-01").iterdir()}
    configure(site, acceptance={"expect": {"matmul": "500 TFLOPS"}})
    second = slurm.accept(site, "--resume")
    assert (first["verdict"], first["revision"], second["revision"]) == ("fail", 1, 2)
    assert second["evidence_sha256"] == first["evidence_sha256"]
    assert second["settings"]["expect"]["matmul"]["value"] == 500 and not second["findings"]
    assert "matmul (500 TFLOPS, not 730)" in second["narrowed"]["expect"]
    assert [(item["number"], item["verdict"]) for item in second["revisions"]] == [(1, "fail")]
    assert {path: path.read_bytes() for path in signed} == signed
    assert json.loads(signed[folder / "revision-01/verdict.json"]) == first
    assert slurm.accept(site, "--retest")["verdict"] == "pass"


def test_deleting_its_runs_does_not_clear_a_fault(stored):
    stored.slurm.purge()
    shutil.rmtree(stored.dir / "workloads")
    configure(stored, acceptance={"oversubscription": "1:1"})
    verdict = stored.slurm.accept(stored, "--resume")
    assert verdict["evidence_sha256"] != stored.verdict["evidence_sha256"]
    assert [node for node, given in verdict["nodes"].items() if given != "untested"] == ["n5", "n7"]


def unpacked(path):
    with zstandard.open(path) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        return {item.name.partition("/")[2]: tar.extractfile(item).read() for item in tar}


def repack(path, files):
    with zstandard.open(path, "wb") as stream, tarfile.open(fileobj=stream, mode="w|") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"root/{name}")
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))


def test_a_bundle_is_judged_again_with_no_cluster_and_no_install(stored, tmp_path):
    secret = "MadeUpValue12345"
    configure(stored, environment={"SITE_TOKEN": secret})
    stored.slurm.cluster.flaps = {}
    verdict = stored.slurm.accept(stored, "--retest")
    log = next(stored.dir.glob("workloads/accept_node/experiments/*/*/slurm-*.out"))
    log.write_text(f"a line of the log, with {secret}\n")
    sent = len(stored.slurm.jobs)
    bundle = tmp_path / "for vendor.tar.zst"
    stored.slurm.call(stored, f"accept --bundle '{bundle}'", code=3)
    assert len(stored.slurm.jobs) == sent
    assert "already exists" in stored.call(f"accept --bundle '{bundle}'", code=1).err
    files = unpacked(bundle)
    assert not [name for name, content in files.items() if secret.encode() in content]
    assert sum(name.endswith("/run.json") for name in files) == sent
    assert b"a line of the log" in files[str(log.relative_to(stored.dir / "workloads"))]
    assert hashlib.sha256(files["evidence.json"]).hexdigest() == verdict["evidence_sha256"]
    for line in files["SHA256SUMS"].decode().splitlines()[1:]:
        assert hashlib.sha256(files[line[66:]]).hexdigest() == line[:64]

    vendor = Install(tmp_path / "vendor")
    vendor.config.unlink()
    shutil.rmtree(stored.dir)
    answer = vendor.run(f"accept --from '{bundle}' --json -o page.html", code=3)
    again = json.loads(answer.out)
    assert (
        "WARNING" not in answer.err
        and "again from a bundle" in (vendor.dir / "page.html").read_text()
    )
    same = verdict.keys() - {"revision", "revisions", "judged_at", "drain"}
    assert {name: again[name] for name in same} == {name: verdict[name] for name in same}

    edited = files["evidence.json"].replace(b"n7", b"n8")
    repack(bundle, files | {"evidence.json": edited})
    assert "has changed since" in vendor.call(f"accept --from '{bundle}'", code=1).err
    bundle.write_bytes(bundle.read_bytes()[:2000])
    assert "not a complete" in vendor.call(f"accept --from '{bundle}'", code=1).err
    assert "only --peers-only" in vendor.call("accept --from x --level quick", code=1).err


def test_the_last_pass_is_a_reference(install, tmp_path):
    site = install(**SETTINGS)
    cluster = Simulation(spread=0.003)
    slurm = AcceptingSlurm(cluster)
    first = slurm.accept(site, f"--level quick --bundle {tmp_path}/first.tar.zst")
    cluster.slow = {"matmul": 0.88}  # within 15% of the published figure
    [finding] = slurm.accept(site)["findings"]
    assert (finding["check"], finding["limit_source"]) == ("matmul", first["id"])
    other = install("other", **SETTINGS)
    assert slurm.accept(other)["verdict"] == "pass"
    for given in (
        tmp_path / "first.tar.zst",
        site.dir / "acceptance" / first["id"] / "verdict.json",
    ):
        assert slurm.accept(other, f"--resume --baseline {given}")["verdict"] == "fail"
    assert slurm.accept(other, "--resume --baseline none")["verdict"] == "pass"
    failed = sorted((site.dir / "acceptance").iterdir())[-1].name
    assert "did not pass" in slurm.call(site, f"accept --baseline {failed}", code=1).err
    assert "neither a file" in slurm.call(site, "accept --baseline accept-1", code=1).err


def test_a_pass_against_peers_does_not_become_a_reference_by_itself(install):
    names = {(f"n{n}", "cuda:0"): {"device": "NVIDIA GeForce RTX 4090"} for n in range(1, 13)}
    site = install(**SETTINGS | {"gpu_type": "rtx4090"})
    slurm = AcceptingSlurm(faulty(Simulation(devices=1), facts=names))
    assert "matmul has no reference" in slurm.call(site, "accept --dry-run --level quick").out
    assert slurm.accept(site, "--level quick --peers-only")["narrowed"].keys() == {"peers_only"}
    assert slurm.accept(site)["verdict"] == "inconclusive"


def test_the_dry_run_says_how_long_it_takes_and_what_prevents_a_pass(stored):
    plan = json.loads(stored.slurm.call(stored, "accept --dry-run --json --level smoke").out)
    assert [stage["stage"] for stage in plan["stages"]] == ["nodes", "reach", "fabric"]
    assert 30 < plan["expected_s"] < 60
    drained, *earlier = plan["obstacles"]
    assert "n2 would be untested" in drained and len(earlier) >= 2
    stored.slurm.cluster.unavailable = {}
    text = stored.slurm.call(stored, "accept --dry-run --level quick").out
    assert "takes about 00:02:" in text and "No pass" not in text


def test_smoke_lists_the_good_nodes(install):
    site = install(**SETTINGS)
    slurm = AcceptingSlurm(faulty(slow={("matmul", "n3", "cuda:0"): 0.6}, cut={("n5", "n9")}))
    text = slurm.call(site, "accept --level smoke", code=3).out
    assert "Good nodes: n[1-2,4,6-8,10-12]\n" in text


def test_a_node_with_fewer_gpus_in_slurm_fails_and_gets_no_job(install):
    site = install(**SETTINGS, gpus_per_node=4)
    slurm = AcceptingSlurm(Simulation())
    slurm.gpus = {"n3": 7}
    [finding] = slurm.accept(site)["findings"]
    assert (finding["kind"], finding["nodes"]) == ("mismatch", ["n3"])
    assert not [job for _, _, job in slurm.ran if "n3" in job.nodes]
    assert all("--gpus-per-node=8" in job.script for job in slurm.jobs)


def test_the_api_packs_a_bundle(install, tmp_path):
    site = install(**SETTINGS)
    with AcceptingSlurm(Simulation(each=2)).installed():
        acceptance = api.open_install(site.dir).accept(
            level="smoke", baseline="none", bundle=tmp_path / "b.tar.zst"
        )
    assert acceptance and expand(acceptance.good_nodes) == list(acceptance.nodes)
    assert json.loads(unpacked(tmp_path / "b.tar.zst")["verdict.json"])["id"] == acceptance.id


def test_its_runs_are_listed_but_are_no_benchmarks(stored):
    assert {job["tag"] for job in json.loads(stored.call("jobs --json").out)} == {
        stored.folder.name
    }
    answer = stored.call("report --json")
    assert json.loads(answer.out)["configurations"] == [] and "left out" in answer.err
    assert json.loads(stored.call(f"report --json --tag {stored.folder.name}").out)[
        "configurations"
    ]


@pytest.mark.parametrize("name", ["request.json", "step-01/step.json", "events"])
def test_damage_is_named_and_never_passes(stored, name):
    path = stored.folder / name
    if name == "events":
        path = next(stored.dir.glob("workloads/accept_node/experiments/*/*/events-0.jsonl"))
    path.write_text(
        path.read_text().replace('"nodes"', "7", 1).replace('"value": ', '"value": x', 1)
    )
    error = stored.call("accept --resume", code=1).err
    assert path.name in error and "damaged" in error


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--level fast", "smoke, quick, standard, burn-in"),
        ("--level quick --duration 1h", "--level burn-in"),
        ("--duration soon", "90s, 30m"),
        ("--nodelist n[1-", "is not a valid node list"),
        ("--nodelist elsewhere", "this machine has no elsewhere"),
        ("--partition gpu", "no effect with this scheduler"),
        ("--nodes 2", "Choose the nodes with --nodelist"),
        ("--set matmul_second=1", "matmul_seconds"),
        ("--set matmul_seconds=[1,2]", "not a sweep"),
        ("--set matmul_seconds=never", "matmul_seconds"),
        ("--retest", "no acceptance"),
        ("-o report.pdf", ".html"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_stored(install, line, words):
    site = install()
    assert words in site.call(f"accept {line}", code=1).err
    assert not (site.dir / "acceptance").exists()


def test_bad_settings_name_their_line(install):
    site = install(acceptance={"expect": {"matmull": 700, "pair_bandwidth": -1}})
    error = site.call("accept --dry-run", code=1).err
    assert re.search(r"yaml:\d+: acceptance.expect.matmull is not a known check.*matmul", error)
    assert re.search(r"yaml:\d+: acceptance.expect.pair_bandwidth.value must be greater", error)


@pytest.mark.parametrize(
    ("written", "words"),
    [
        ("tolerance: {matmul: 0.95}", "To ask for 95% of the speed, write 5%"),
        ("tolerance: {matmul: 95%}", "at most 50%"),
        ("tolerance: {matmul: 5}", "write 5%"),
        ("tolerance: {matmul: 0}", "above 0"),
        ("tolerance: {matmul: nan}", "such as 5%"),
        ("expect: {matmul: {value: 700, tolerance: 0.9}}", "at most 50%"),
        ("expect: {matmul: 700 GB/s}", "a number in TFLOPS"),
        ("expect: {weak_scaling: 0.9}", "a percentage"),
        ("oversubscription: 1:2", "greater than or equal to 1"),
        ("oversubscription: 2:0", "a ratio"),
        ("contract: {port_gbit: 50 GB/s}", "a number in Gb/s"),
        ("contract: {port_gbit: 400000}", "less than or equal to"),
        ("contract: {mtu: 9}", "greater than or equal to"),
        ("contract: {driver: latest}", "a version"),
        ("contract: {port: 8}", "Did you mean 'ports'?"),
        ("expected: {storage_write: 20}", "Did you mean 'expect'?"),
    ],
)
def test_an_implausible_figure_is_refused_with_its_line(install, written, words):
    site = install()
    before = site.config.read_text()
    site.config.write_text(f"{before}acceptance:\n  {written}\n")
    error = site.call("accept --dry-run", code=1).err
    assert f"{site.config}:{before.count(chr(10)) + 2}: " in error and words in error


def test_figures_are_read_as_people_write_them(install):
    site = install()
    site.config.write_text(
        f"""{site.config.read_text()}acceptance:
  tolerance: {{matmul: 5%, training: .1, storage_read: 80 %, pair_latency: any}}
  expect:
    matmul: 1,550 TFLOPS
    pair_bandwidth: {{value: 400 Gb/s, tolerance: 12.5%}}
    storage_write: 500 MB/s
    weak_scaling: 90%
  oversubscription: 3:2
  contract: {{port_gbit: 400G, driver: 535.10, order: 0042}}
"""
    )
    settings = read_cluster(site.config, print).config.acceptance
    assert settings.tolerance == {
        "matmul": 0.05,
        "training": 0.1,
        "storage_read": 0.8,
        "pair_latency": 1,
    }
    assert [item.value for item in settings.expect.values()] == [1550, 50, 0.5, 90]
    assert (settings.expect["pair_bandwidth"].tolerance, settings.oversubscription) == (0.125, 1.5)
    contract = settings.contract
    assert (contract.port_gbit, contract.driver, contract.order) == (400, "535.10", "0042")


@pytest.mark.parametrize(
    ("gpu_type", "devices", "model"), [("h100", 8, "8b"), ("gb200", 4, "8b"), ("t4", 1, "tiny")]
)
def test_the_plan_for_one_machine(install, gpu_type, devices, model):
    site = install(gpu_type=gpu_type, gpus_per_node=devices)
    plan = json.loads(site.call("accept --dry-run --json --duration 2h").out)
    assert [(stage["stage"], stage["workload"]) for stage in plan["stages"]] == [
        ("nodes", "accept_node_default"),
        ("storage", "microbenchmark_storage_default"),
        ("training", f"pretrain_llama3.1_{model}"),
        ("burn-in", "accept_node_default"),
    ]
    burn_in = plan["stages"][-1]
    assert burn_in["time_limit_s"] > burn_in["params"]["hang_timeout_s"] > 7200
    assert burn_in["params"]["burn_in_s"] == 7200
    assert "accept" not in site.call("list").out and not (site.dir / "acceptance").exists()


def test_an_outside_recipe_of_the_same_name_does_not_lend_its_python(install, tmp_path):
    recipe(tmp_path / "repo", "pretrain_llama3.1")
    settings = {"pretrain_llama3.1": {"venv_path": str(tmp_path / "theirs")}}
    site = install(llmb_repo=str(tmp_path / "repo"), workloads={"config": settings})
    cluster = cluster_for_stages(read_cluster(site.config, print), 1, print)
    assert job_python(cluster, "pretrain_llama3.1") == sys.executable


@pytest.mark.program("chromium")
def test_the_report_in_a_browser(stored, tmp_path):
    page = in_browser(stored.folder / "report.html", tmp_path)
    assert re.findall(r"<h2>(.*?)</h2>", page) == [
        "FAIL: 3 faults (1 device, 1 link, 1 switch)",
        "Faults and warnings",
        "Fabric",
        "Pairs",
        "Nodes",
        "Criteria",
        "Not judged",
        "What most nodes have",
        "Sign-off",
    ]
    assert "<polyline" in page and 'class="matrix"' in page
