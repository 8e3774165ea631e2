"""Installing outside recipes and keeping them up to date, where no Slurm is needed."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from llmb_run.config.cluster.edit import set_value
from llmb_run.contract.errors import UserError
from llmb_run.recipes.declarations import RecipeImage
from llmb_run.recipes.setup.journal import TREE
from llmb_run.recipes.setup.session import SetupSession
from llmb_run.recipes.setup.steps.tools import download_url
from llmb_run.recipes.setup.tree import copy_tree
from support.install import BIN
from support.recipe_setup import (
    HUB_FILES,
    KEY,
    RecipeSite,
    commit,
    git,
    hub_of,
    write_files,
)

COUNT = {"name": "count", "cmd": 'echo >>"$LLMB_INSTALL/count"'}


@pytest.fixture
def site(install, tmp_path):
    return RecipeSite(install, tmp_path / "tree")


def test_a_recipe_is_not_listed_before_its_setup_and_the_bundled_ones_stay(site):
    site.declare(setup={"tasks": [COUNT]})
    outcome = site.set_up(fetch=False)
    assert KEY not in outcome.installed and "pretrain_gpt3" in outcome.installed
    assert KEY in site.warnings[-1] and not (site.dir / "llmb_repo").exists()
    assert KEY in site.set_up().installed and site.count == 1


def test_a_new_pin_is_refused_until_it_is_installed_and_loses_no_edit(site, tmp_path):
    first = commit(tmp_path / "Lib", {"a": "1"})
    second = commit(tmp_path / "Lib", {"a": "2"})
    git(tmp_path / "Lib", "tag", "v2")
    clone = site.dir / "workloads" / KEY / "Lib"
    site.declare(repositories={"lib": first}, setup={"tasks": [COUNT]})
    site.set_up()
    (clone / "mine").write_text("kept")
    site.set_up()
    assert ((clone / "a").read_text(), site.count) == ("1", 1)

    site.declare(repositories={"lib": second | {"commit": "0" * 40}}, setup={"tasks": [COUNT]})
    site.set_up(names=[])
    assert f"The set-up of {KEY} has changed" in site.warnings[-1]
    assert re.search("set-up for h100 in .* has changed", site.refusal())
    assert "has 000000" in site.set_up().failures[0].message
    assert "has changed since installation" in site.refusal() and (clone / "mine").exists()

    site.declare(repositories={"lib": second | {"commit": "v2"}}, setup={"tasks": [COUNT]})
    assert site.set_up().failures == site.set_up().failures == ()
    assert ((clone / "a").read_text(), site.count) == ("2", 2)
    assert sorted(path.name for path in clone.parent.iterdir()) == ["Lib", "Lib.replaced-1"]
    assert (clone.with_name("Lib.replaced-1") / "mine").read_text() == "kept"


def test_tasks_run_again_for_an_edited_script_or_a_lost_launcher(site):
    tasks = [COUNT, {"name": "make", "cmd": "bash make.sh"}]
    site.declare({"make.sh": "true"}, setup={"tasks": tasks})
    (site.tree / "heron/launch.sh").unlink()
    assert "no task created it" in site.failure()
    site.declare({"make.sh": f"{COUNT['cmd']}; touch launch.sh"}, setup={"tasks": tasks})
    (site.tree / "heron/launch.sh").unlink()
    site.set_up()
    assert site.count == 3
    write_files(site.tree / "heron", {"make.sh": f"{COUNT['cmd']}; touch ./launch.sh"})
    site.set_up()
    assert site.count == 4
    (site.dir / "llmb_repo/heron/launch.sh").unlink()
    assert "If a set-up task creates it" in site.refusal()
    site.set_up()
    assert site.count == 6


@pytest.mark.parametrize(
    ("sections", "line", "problem"),
    [
        ({"tools": {"ncu": "1"}}, "ncu:", "unknown key 'ncu'"),
        ({"setup": {"tasks": [COUNT | {"job_type": "ssh"}]}}, "job_type:", "must be 'local'"),
        ({"setup": {"by_gpu": {"h100": {"venv_req": "maybe"}}}}, "venv_req:", "true or false"),
        ({"container": {"images": [{"url": "a#b", "name": "../c"}]}}, "name:", "without a folder"),
        ({"repositories": {"a": {"url": "/a/..", "commit": "v1"}}}, "url:", "ends in a name"),
        (
            {"setup": {"dependencies": {"git": {"a": {"repo_key": "b"}}}}},
            "dependencies:",
            "repo_key 'b' is not under",
        ),
    ],
)
def test_a_step_that_cannot_be_carried_out_is_named_with_its_line(site, sections, line, problem):
    site.declare(**sections)
    lines = (site.tree / "heron/metadata.yaml").read_text().splitlines()
    [number] = [number for number, text in enumerate(lines, 1) if f" {line}" in text]
    message = site.failure()
    assert f"metadata.yaml:{number}: " in message and problem in message


def test_an_unavailable_tool_may_be_skipped(site, monkeypatch):
    monkeypatch.setenv("LLMB_TOOLS_MIRROR", site.dir.as_uri())
    site.declare(tools={"cuda_cupti_lib": "13.0.85"})
    assert "--skip-tools" in site.failure()
    assert list(site.dir.glob("tools/*/*")) == []
    assert KEY in site.set_up(skip_tools=True).installed


def test_an_nvidia_install_keeps_its_venv_and_gets_our_link(site, tmp_path):
    theirs = write_files(tmp_path / "theirs", {"bin/python3": "", "bin/llmb-run": ""})
    (site.dir / "llmb-run").symlink_to(theirs / "bin/llmb-run")
    set_value(site.site.config, ["workloads", "config", KEY, "venv_path"], str(theirs))
    task = {"name": "a", "cmd": f'test "$VIRTUAL_ENV" = {theirs}'}
    site.declare(setup={"dependencies": {"pip": ["six"]}, "tasks": [task]})
    assert KEY in site.set_up().installed
    assert any("uses its own venv_path" in warning for warning in site.warnings)
    settings = yaml.safe_load(site.site.config.read_text())["workloads"]["config"][KEY]
    assert settings == {"venv_path": str(theirs), "venv_type": "venv"}
    assert (site.dir / "llmb-run").resolve() == (BIN / "llmb-run").resolve()


@pytest.mark.train
def test_doctor_warns_of_a_link_to_another_llmb_run(install):
    site = install()
    doctor = "doctor -w microbenchmark_nodes"
    (site.dir / "llmb-run").symlink_to("llmb_venv/bin/llmb-run")
    assert "points to another llmb-run, llmb_venv/bin/llmb-run" in site.call(doctor).out
    site.run("express --workloads microbenchmark_nodes", site.dir, program="llmb-install")
    assert "another llmb-run" not in site.call(doctor).out


@pytest.mark.slow
def test_a_download_that_is_missing_or_would_mix_repositories_fails(site, monkeypatch):
    heron = {"repo_id": "birds/heron", "repo_type": "model", "name": "both"}
    songs = {"repo_id": "birds/songs", "repo_type": "dataset", "name": "both"}
    with hub_of(HUB_FILES) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_good_token")
        site.declare(downloads={"huggingface": {"repos": [heron | {"include": ["*.bin"]}]}})
        assert "The download exited with 1" in site.failure()
        site.declare(downloads={"huggingface": {"repos": [heron, songs]}})
        assert "two different entries" in site.failure()
        site.declare(downloads={"huggingface": {"repos": [heron | {"include": ["*.json"]}]}})
        assert site.set_up().failures == ()
        site.declare(downloads={"huggingface": {"repos": [songs]}})
        assert site.set_up().failures and not list(site.dir.glob("workloads/*/both/*.txt"))
        # The hub now refuses, and the folder has only some of the requested files.
        monkeypatch.setenv("HF_TOKEN", "hf_expired")
        site.declare(downloads={"huggingface": {"repos": [heron]}})
        assert site.set_up().failures


@pytest.mark.slow
@pytest.mark.train
def test_a_real_tokenizer_and_config_load_offline(site):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    site.declare(downloads={"hf_tokenizers": [model]})
    assert site.set_up().failures == ()
    home = site.dir / ".cache/huggingface"
    assert not list(home.rglob("*.safetensors"))
    script = (
        f"import transformers as t; print(t.AutoConfig.from_pretrained('{model}').vocab_size, "
        f"len(t.AutoTokenizer.from_pretrained('{model}')))"
    )
    env = {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", script], env=env) == b"49152 49152\n"


def test_the_copy_follows_its_source_and_keeps_what_was_made_or_edited(tmp_path):
    names = ("same", "edited", "changed", "both", "gone", ".git/HEAD", "install/.llmb/run")
    source = write_files(tmp_path / "tree", dict.fromkeys(names, "1") | {"run.sh": "#!/bin/sh"})
    (source / "same").chmod(0o444)
    install = source / "install"
    copy = write_files(install / "llmb_repo", {"theirs": "0"})
    warnings = []

    def update(source, install):
        with SetupSession(install, warnings.append) as session:
            session.begin()
            copy_tree(source, install, session.journal, warnings.append)
            session.journal.commit(TREE)

    update(source, install)
    assert (install / "llmb_repo.replaced-1/theirs").exists()
    assert os.access(copy / "run.sh", os.X_OK) and (copy / "same").stat().st_mode & 0o200
    write_files(copy, dict.fromkeys(("edited", "both", "made"), "mine"))
    (source / "gone").unlink()
    write_files(source, dict.fromkeys(("changed", "both", "gone/new"), "2"))
    update(source, install)
    files = {str(p.relative_to(copy)): p.read_text() for p in copy.rglob("[!.]*") if p.is_file()}
    assert files == {
        **dict.fromkeys(("edited", "both.replaced-1", "made"), "mine"),
        **dict.fromkeys(("changed", "both", "gone/new"), "2"),
        "same": "1",
        "run.sh": "#!/bin/sh",
    }
    assert len(warnings) == 3
    shutil.rmtree(copy)
    with pytest.raises(UserError, match="another folder"):
        update(install, install)


@pytest.mark.parametrize(
    ("url", "uri", "name"),
    [
        # The names are those in the launch scripts of NVIDIA's recipes.
        ("nvcr.io#nvidia/nemo:26.06.01", None, "nvidia+nemo+26.06.01"),
        ("nvcr.io/nvidia/nemo:25.04.01", "nvcr.io#nvidia/nemo:25.04.01", "nvidia+nemo+25.04.01"),
        ("nvcr.io#nvidia/tensorrt-llm/release:1.1.0rc5", None, "tensorrt-llm+release+1.1.0rc5"),
        ("lmsysorg/sglang:v0.5.3", None, "lmsysorg+sglang+v0.5.3"),
    ],
)
def test_an_image_gets_the_name_that_its_recipe_expects(url, uri, name):
    image = RecipeImage(url=url)
    assert (image.enroot_uri, image.file_name) == (f"docker://{uri or url}", f"{name}.sqsh")


def test_the_tools_addresses_are_as_published():
    assert download_url("nsys", "2024.6.1.90-3490548", "x86_64") == (
        "https://developer.nvidia.com/downloads/assets/tools/secure/nsight-systems/2024_6/"
        "NsightSystems-linux-public-2024.6.1.90-3490548.run"
    )
    assert download_url("cuda_cupti_lib", "13.0.85", "aarch64").endswith(
        "/redist/cuda_cupti/linux-sbsa/cuda_cupti-linux-sbsa-13.0.85-archive.tar.xz"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x: 010  # mine\n", "x: 010  # mine\na:\n  b:\n    c: /v\n"),
        ("a:\nx: 1\n", "a:\n  b:\n    c: /v\nx: 1\n"),
        ("a:\n    # note\n    x: 1\n", "a:\n    # note\n    b:\n      c: /v\n    x: 1\n"),
        ("a:\n  b:\n    c: 'old'  # mine\n", "a:\n  b:\n    c: /v  # mine\n"),
        ("a:\n  b:\n    c:\n    x: é\n", "a:\n  b:\n    c: /v\n    x: é\n"),
        ("a: {}  # mine\n", "a:  # mine\n  b:\n    c: /v\n"),
        ("{a: {}}\n", "{a: {b: {c: /v}}}\n"),
        ("a:\n  b:\n    c:\n      old\n", "a:\n  b:\n    c:\n      /v\n"),
        ("a:\n  b:\n    c: [x]\n", "a:\n  b:\n    c: /v\n"),
        ("a: {b: {x: 1}}\n", "a: {b: {c: /v, x: 1}}\n"),
    ],
)
def test_setting_a_value_changes_nothing_else(tmp_path, before, after):
    path = write_files(tmp_path, {"config.yaml": before}) / "config.yaml"
    set_value(path, ["a", "b", "c"], "/v")
    assert path.read_text() == after


def test_a_value_that_others_share_is_not_set(tmp_path):
    text = "x: &shared {b: 1}\na: *shared\n"
    path = write_files(tmp_path, {"config.yaml": text}) / "config.yaml"
    with pytest.raises(UserError, match=r"set a\.b to 2 by hand"):
        set_value(path, ["a", "b"], "2")
    assert path.read_text() == text
