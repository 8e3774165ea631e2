"""The Cluster Toolkit blueprint."""

import json
import re
import subprocess
import sys
import time

import pytest
import yaml
from wheel.wheelfile import WheelFile

from llmb_run.site.gcp.blueprint import escaped
from llmb_run.site.gcp.files import write_wheel

LINE = "cluster gcp --project my-project --bucket results --output out"
LARGE = (
    "--gpus h100,a100,t4 --machine-type a2-highgpu-4g --nodes 3 --nodes h100=16 --zones "
    "europe-west4-b"
)
MIXED = "--gpus h200,h100 --reservation h100=projects/owner/reservations/ours --zones us-east4-b"


def generated(site, more=""):
    site.call(f"{LINE} {more}")
    blueprint = yaml.safe_load((site.dir / "out/blueprint.yaml").read_text())
    return blueprint, {
        m["id"]: m for group in blueprint["deployment_groups"] for m in group["modules"]
    }


@pytest.mark.parametrize("more", ["", LARGE, f"{MIXED} --spot", f"{MIXED} --flex-start"])
def test_modules_and_inputs_exist_in_the_toolkit(install, test_data, more):
    facts = json.loads((test_data / "data/cluster-toolkit-inputs.json").read_text())
    blueprint, modules = generated(install(), more)
    variables = {*blueprint["vars"], "labels"}
    used = set(re.findall(r"\$\(vars\.(\w+)\)", json.dumps(blueprint)))
    for name, module in modules.items():
        source, settings = module["source"], module["settings"].keys()
        inputs = facts["modules"][source]
        assert settings <= inputs.keys() - set(facts["deprecated_inputs"].get(source, ())), name
        filled = {*settings, facts["input_filled_from_module_id"].get(source)}
        for other in module.get("use", ()):
            assert list(modules).index(other) < list(modules).index(name)
            given = set(facts["outputs"][modules[other]["source"]]) & inputs.keys() - settings
            assert given, f"{name} gets nothing from {other}"
            filled |= given
        used |= variables & inputs.keys() - filled
        assert {key for key, required in inputs.items() if required} <= filled | variables, name
        assert source not in facts["must_be_used"] or any(
            name in m.get("use", ()) for m in modules.values()
        )
    assert used >= variables


def test_the_defaults_are_safe(install):
    blueprint, modules = generated(install())
    settings = [
        (key, value) for module in modules.values() for key, value in module["settings"].items()
    ]
    assert [value for key, value in settings if "public_ips" in key] == [False] * 5
    assert [value for key, value in settings if key == "is_default"] == [True, False, False]
    assert modules["data_bucket"]["settings"]["force_destroy"] is False
    assert re.findall(r"mode=(\d+)", json.dumps(blueprint)) == ["0755", "0644"]
    assert modules["l4_nodes"]["settings"]["disk_type"] == "pd-balanced"
    assert (
        json.loads(modules["gpu_dashboard"]["settings"]["widgets"][1])["title"] == "GPU utilisation"
    )


def test_a_project_whose_apis_are_off_gets_them(install):
    site = install()
    blueprint, modules = generated(site)
    assert {"validator": "test_apis_enabled", "skip": True} in blueprint["validators"]
    assert blueprint["deployment_groups"][0]["modules"] == [modules["apis"]]
    before_deploying = (site.dir / "out/README.md").read_text().partition("gcluster deploy")[0]
    for needed in ("compute.googleapis.com", "iam.serviceAccountUser", "450 GB of SSD", "16 GPUs"):
        assert needed in before_deploying


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--spot", {"enable_spot_vm": True}), ("--flex-start", {"dws_flex": {"enabled": True}})],
)
def test_each_partition_has_one_kind_of_capacity(install, flag, expected):
    blueprint, modules = generated(install(), f"{MIXED} {flag}")
    # Of these, the Toolkit's nodeset allows only `zones` with Spot VMs.
    exclusive = ("enable_spot_vm", "dws_flex", "reservation_name", "zones")
    h200, h100, cpu = (
        {key: value for key, value in modules[name]["settings"].items() if key in exclusive}
        for name in ("h200_nodes", "h100_nodes", "cpu_nodes")
    )
    assert (h200, h100, cpu) == (expected, {"reservation_name": "$(vars.h100_reservation)"}, {})
    assert blueprint["vars"]["h100_reservation"] == "projects/owner/reservations/ours"
    assert blueprint["vars"]["zone"] == "us-east4-b"


def test_the_home_disk_is_modest_and_changes_only_when_asked(install):
    site = install()

    def home(more):
        settings = generated(site, f"--force {more}")[1]["home"]["settings"]
        return settings["disk_size"], settings["type"]

    assert home("") == (200, "pd-balanced")
    assert home("--home-gb 2560") == home("--nodes 4") == (2560, "pd-balanced")
    # A blueprint that names no type has the module's default.
    path = site.dir / "out/blueprint.yaml"
    path.write_text(re.sub(r"\n +type: pd-balanced", "", path.read_text()))
    assert home("") == (2560, "pd-ssd")
    assert home("--home-disk-type pd-standard") == (2560, "pd-standard")


def test_each_config_matches_its_partition(install):
    site = install()
    _, modules = generated(site, LARGE)
    assert [
        modules[f"{kind}_nodes"]["settings"]["node_count_dynamic_max"] for kind in ("h100", "cpu")
    ] == [16, 3]
    for name, partition, gpus in (("", "h100", 8), (".a100", "a100", 4), (".t4", "t4", 4)):
        site.config.write_bytes((site.dir / f"out/cluster_config{name}.yaml").read_bytes())
        answer = site.call(
            "submit -w finetune_llama2_7b -d fp16 --scale 8 --show-script",
            env={"HOME": str(site.dir)},
        )
        assert f"--partition={partition}\n" in answer.out and f"--gres=gpu:{gpus}\n" in answer.out
        assert "WARNING" not in answer.err


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("--project '$(x)'", "--project must be"),
        ("--region us-east4 --zones us-west1-a", "zones of us-east4"),
        ("--machine-type g2-standard-97", "Did you mean"),
        ("--nodes 0", "--nodes must be"),
        ("--gpus h200", "Use --spot or --flex-start or --reservation NAME"),
        ("--gpus h200,l4 --reservation l4=r --zones us-east4-b", "a3-ultragpu-8g on demand"),
        ("--machine-type a3-highgpu-2g", "Use --spot or --flex-start."),
        ("--spot --flex-start", "not both"),
        ("--gpus h100 --spot --reservation r --zones us-east4-b", "Leave one out"),
        ("--gpus h100 --reservation r", "Set --zones"),
        ("--flex-start --zones us-east4-a,us-east4-b", "single zone"),
        ("--gpus cpu --flex-start", "with GPUs"),
        ("--reservation r --zones us-east4-b", "--reservation t4=r"),
        ("--reservation h100=r --zones us-east4-b", "names an unknown partition"),
        ("--gpus l4 --reservation a --reservation l4=b", "only one"),
        ("--gpus l4 --reservation '$(x)'", "--reservation must be"),
        ("--home-gb 0", "--home-gb must be"),
        ("--home-disk-type ssd", "pd-ssd"),
    ],
)
def test_a_bad_request_writes_nothing(install, more, message):
    site = install()
    assert message in site.call(f"{LINE} {more}", code=1).err
    assert not (site.dir / "out").exists()


def test_an_edited_blueprint_is_kept(install):
    site = install()
    generated(site)
    generated(site)
    edited = site.write("out/blueprint.yaml", "mine")
    assert "--force" in site.call(LINE, code=1).err and edited.read_text() == "mine"


def test_the_wheel_is_complete_and_the_same_on_another_day(install, monkeypatch):
    site = install()
    generated(site)
    [path] = site.dir.glob("out/*.whl")
    first = path.read_bytes()
    with WheelFile(path) as wheel:  # which checks each file that is read against RECORD
        files = {name: wheel.read(name) for name in wheel.namelist()}
    assert b"workload: qwen" in files["llmb_run/workloads/finetune_qwen/metadata.yaml"]
    assert b"llmb-install" in files[f"{wheel.dist_info_path}/entry_points.txt"]
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    path.unlink()
    write_wheel(path.parent)
    assert path.read_bytes() == first


def test_escaping():
    assert escaped(r"$(a) ${b} \$(c)") == r"\$(a) ${b} \\\$(c)"


@pytest.mark.slow
@pytest.mark.program("shellcheck")
def test_the_embedded_script_and_wheel(install, uv, tmp_path):
    site = install()
    wheel, script = generated(site)[1]["image_script"]["settings"]["runners"]
    assert not re.search(r"(?<!\\)\$\(", script["content"])
    subprocess.run(
        ["shellcheck", "-"], input=script["content"].replace("\\$(", "$("), text=True, check=True
    )
    uv("venv", "--python", sys.executable, tmp_path / "env")
    uv(
        "pip",
        "install",
        "--python",
        tmp_path / "env",
        site.dir / "out" / wheel["source"].split('"')[1],
    )
    assert "finetune_llama2" in site.run("list", program=tmp_path / "env/bin/llmb-run").out
