"""Several users in one group-writable install, each with their own uid and umask."""

import json
import os
import stat
import subprocess
import sys

import pytest

from llmb_run import api
from llmb_run.contract.sharing import writing_in
from support import ROOT, eventually
from support.recipes import own_workload

GROUP = 61_000
ALICE, BOB, READER = 61_001, 61_002, 61_003
CHECK = """
import os, time
from llmb_run.checks import Check, main

class Gate(Check):
    def run(self):
        while not os.path.exists(os.environ.get("GATE", "/")):
            time.sleep(0.05)
        self.session.measure("rate", 5, "GB/s", better="higher")

main(Gate)
"""
SUBMIT = "submit -w check_gate -s 1b -d fp32 --scale 1"


class Team:
    """An install that root has made for a group, and commands run as any uid."""

    def __init__(self, folder):
        self.scratch = folder
        self.dir = folder / "install"
        self.dir.mkdir()
        os.chown(self.dir, 0, GROUP)
        self.dir.chmod(0o2775)
        (folder / "tmp").mkdir()
        (folder / "tmp").chmod(0o1777)
        own_workload(folder / "repo", "check_gate", CHECK, process_group=False)
        flags = f"--scheduler local --gpu-type cpu --repo {folder / 'repo'} --dir {self.dir}"
        self.run(ALICE, f"express {flags}", module="cli.install")

    def run(self, uid, line, code=0, module="cli.main"):
        scratch = str(self.scratch / "tmp")
        program = f"from llmb_run.{module} import main; main()"
        done = subprocess.run(
            [sys.executable, "-c", program, *line.split()],
            cwd=self.dir,
            env=os.environ | {"HOME": scratch, "TMPDIR": scratch, "PYTHONPATH": str(ROOT / "src")},
            user=uid,
            group=uid,
            extra_groups=[] if uid == READER else [GROUP],
            umask=0o077 if uid == ALICE else 0o022,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert code in (None, done.returncode), done.stdout + done.stderr
        return done

    def jobs(self, uid):
        listed = self.run(uid, "jobs --json")
        return [(job["state"], job["failure"]) for job in json.loads(listed.stdout)]

    def sharing_check(self, uid):
        checks = json.loads(self.run(uid, "doctor --json", code=None).stdout)
        return next(check for check in checks if check["name"] == "sharing")


@pytest.fixture
def team(short_tmp, other_users):
    return Team(short_tmp)


@pytest.mark.slow
def test_users_submit_and_finalise_in_one_install_and_a_reader_gets_right_answers(team):
    team.run(ALICE, SUBMIT)
    eventually(lambda: any('ended_at": 1' in p.read_text() for p in team.dir.rglob("local-1.json")))
    assert team.jobs(READER) == [("COMPLETED", None)]
    assert not list(team.dir.rglob("result.json"))
    team.run(BOB, f"{SUBMIT} --wait")
    assert team.jobs(BOB) == [("COMPLETED", None)] * 2
    assert [path.stat().st_uid for path in team.dir.rglob("result.json")] == [BOB, BOB]
    assert team.run(ALICE, "jobs rebuild").stderr == ""
    team.run(ALICE, "report --json -o baseline.json")
    assert "no run since" in team.run(BOB, "compare --baseline baseline.json", code=3).stdout
    assert team.sharing_check(BOB)["status"] == "ok"
    team.run(ALICE, f"report -o {team.scratch}/tmp/mine.csv")
    assert stat.S_IMODE((team.scratch / "tmp/mine.csv").stat().st_mode) == 0o600


@pytest.mark.slow
def test_what_another_user_has_closed_is_reported_and_left_alone_until_the_doctor_s_fix(team):
    team.run(ALICE, f"{SUBMIT} -r 4 --wait")
    _, record, result, folder = sorted(team.dir.glob("workloads/*/experiments/*/*"))
    closed = [record / "run.json", result / "result.json", folder]
    for path in closed:
        path.chmod(0o700)
    for line in ("jobs", "report", "jobs rebuild"):
        warnings = team.run(BOB, line).stderr
        assert [path for path in closed if str(path) not in warnings] == []
    assert [path.stat().st_uid for path in closed] == [ALICE] * 3
    assert team.jobs(BOB) == [("COMPLETED", None)]
    check = team.sharing_check(BOB)
    assert check["status"] == "warn" and "and 2 more" in check["detail"]
    subprocess.run(check["fix"].partition(" run ")[2], shell=True, check=True)
    assert team.jobs(BOB) == [("COMPLETED", None)] * 4
    assert team.sharing_check(BOB)["status"] == "ok"


@pytest.mark.parametrize(
    ("folder_mode", "file_mode"),
    [(0o2775, 0o664), (0o2770, 0o660), (0o2755, 0o600), (0o1777, 0o600)],
)
def test_the_umask_follows_only_a_shared_folder_and_only_for_a_while(
    tmp_path, folder_mode, file_mode
):
    tmp_path.chmod(folder_mode)
    before = os.umask(0o077)
    try:
        with writing_in(tmp_path / "not made yet"):
            (tmp_path / "file").touch()
    finally:
        after = os.umask(before)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == file_mode and after == 0o077


@pytest.mark.slow
def test_the_python_interface_keeps_a_shared_install_open(install, tmp_path):
    site = install(**own_workload(tmp_path / "repo", "check_gate", CHECK, process_group=False))
    site.dir.chmod(0o2770)
    before = os.umask(0o077)
    try:
        opened = api.open_install(site.dir)
        opened.wait(opened.submit(opened.plan("check_gate_1b", scale=1)))
    finally:
        os.umask(before)
    written = [*site.dir.glob(".llmb/**/*"), *site.dir.glob("workloads/**/*")]
    assert written and [path for path in written if not path.stat().st_mode & stat.S_IWGRP] == []
