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
from llmb_run.site.gcp.staged_wheel import write_wheel

LINE = "cluster gcp --project my-project --bucket results --output out"
LARGE = (
    "--gpus h100,a100,t4 --machine-type a2-highgpu-4g --nodes 3 --nodes h100=16 --zones "
    "europe-west4-b"
)


def generated(site, more=""):
    site.call(f"{LINE} {more}")
    blueprint = yaml.safe_load((site.dir / "out/blueprint.yaml").read_text())
    return blueprint, {
        m["id"]: m for group in blueprint["deployment_groups"] for m in group["modules"]
    }


@pytest.mark.parametrize("more", ["", LARGE])
def test_modules_and_inputs_are_the_toolkits(install, test_data, more):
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


def test_the_wheel_is_whole_and_the_same_on_another_day(install, monkeypatch):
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
