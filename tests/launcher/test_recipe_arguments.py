"""What outside recipes of NVIDIA's release 26.08 are given."""

import sys
from pathlib import Path

import pytest
import yaml

from support.recipes import recipe

SUBMIT = "submit -w pretrain_x_1b --scale 2"
REPORT = "printf 'Task 0:\\n- Job id: 7\\n- Local Directory: %s\\n' \"$LLMB_INSTALL/out\""
NEWER = 'CONFIG_OVERRIDES=; echo "$CONFIG_OVERRIDES|$LLMB_MBRIDGE_EXTRA_ARGS"'
OLDER = 'echo "$CONFIG_OVERRIDES"'


def site_with(install, tmp_path, script, launcher="megatron_bridge"):
    script = f'{{ {script}; }} >"$LLMB_INSTALL/seen"; {REPORT}'
    settings = recipe(tmp_path / "repo", "pretrain_x", script, launcher, proxy_scales=[2])
    settings["workloads"]["config"] = {"pretrain_x": {"venv_path": sys.prefix, "venv_type": "uv"}}
    return install(gpu_type="h100", slurm={"gpu_partition": "gpu"}, **settings)


def seen(site, flags, env=None):
    err = site.call(f"{SUBMIT} {flags}", env={"PATH": "/nowhere", **(env or {})}).err
    return Path(site.dir, "seen").read_text().strip(), err


@pytest.mark.parametrize(("script", "start"), [(NEWER, "|"), (OLDER, "")])
def test_arguments_go_where_the_script_reads_them_and_the_users_come_last(
    install, tmp_path, script, start
):
    site = site_with(install, tmp_path, script)
    flags = "--mbridge-arg=--micro_batch_size=2 --mbridge-arg 'a.b=[1,2]' --env A=1 --dump-env"
    words, err = seen(site, flags)
    assert words == f"{start}--dump_env -E A=1 --micro_batch_size=2 a.b=[1,2]"
    assert ("may override it" in err) == (script == OLDER)


def test_arguments_make_another_job_and_their_secrets_are_not_stored(install, tmp_path):
    site = site_with(install, tmp_path, NEWER)
    assert seen(site, "--mbridge-arg=--hf_token=hf_abcdef123")[0] == "|--hf_token=hf_abcdef123"
    [record] = site.dir.glob("workloads/*/experiments/*/*/run.json")
    assert "--hf_token=***" in record.read_text()
    stored = [path for path in site.dir.rglob("*") if path.is_file() and path.name != "seen"]
    assert not any(b"hf_abcdef123" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("argument", ["''", "'--mbs 2'"])
def test_an_argument_is_one_word(install, tmp_path, argument):
    site = site_with(install, tmp_path, NEWER)
    assert "takes one word" in site.call(f"{SUBMIT} --mbridge-arg={argument}", code=1).err


def test_another_launcher_does_not_claim_the_arguments(install, tmp_path):
    site = site_with(install, tmp_path, "echo $LLMB_MBRIDGE_EXTRA_ARGS", "nemo")
    words, err = seen(site, "--mbridge-arg=a=1")
    assert words == "" and "has no effect on pretrain_x" in err


def test_a_proxy_job_is_marked_and_the_user_is_the_person_behind_the_account(install, tmp_path):
    site = site_with(install, tmp_path, "echo $PROXY_WORKLOAD")
    nobody = dict.fromkeys(("GITLAB_USER_LOGIN", "GITHUB_ACTOR", "SUDO_USER"), "")
    for flags, env, proxy, user in (
        ("", {"LOGNAME": "runner"}, "", "runner"),
        ("--proxy", {"GITHUB_ACTOR": "actor", "SUDO_USER": "sudoer"}, "true", "actor"),
    ):
        assert seen(site, flags, nobody | env)[0] == proxy
        written = yaml.safe_load((site.dir / "out/llmb-config_7.yaml").read_text())
        assert (written["job_info"]["user"], written["job_info"]["job_id"]) == (user, "7")
