"""A set-up that fails or is stopped leaves nothing running, and leaves what worked before."""

import json
import os
import signal
import subprocess
import sys

import pytest

from llmb_run import api
from llmb_run.config.cluster.edit import set_value
from llmb_run.contract.errors import UserError
from llmb_run.recipes.launch.checks import check_recipe
from llmb_run.recipes.setup import backup
from support import eventually, is_alive
from support.install import BIN
from support.recipe_setup import KEY, RecipeSite, commit, hub_of, write_files

# Takes the architecture, the file and the address, which it writes after a squashfs's header.
ENROOT = '#!/bin/bash\n{ printf hsqs; head -c 44 /dev/zero; echo "$6"; } >"$5"'


@pytest.fixture
def site(install, tmp_path, monkeypatch):
    programs = write_files(tmp_path / "bin", {"enroot": ENROOT, "squeue": "#!/bin/sh"})
    monkeypatch.setenv("PATH", f"{programs}:{os.environ['PATH']}")
    monkeypatch.setenv("UV_PYTHON", sys.executable)
    return RecipeSite(install, tmp_path / "tree")


def tasks(*commands):
    return {"tasks": [{"name": "task", "cmd": command} for command in commands]}


def contents(site):
    """Every file of the install that a job may use."""
    return {
        str(path.relative_to(site.dir)): path.read_bytes()
        for path in site.dir.rglob("*")
        if path.is_file() and not {".llmb", ".git", ".llmb-copy.json"} & set(path.parts)
    }


def can_be_submitted(site):
    install = api.open_install(site.dir)
    try:
        check_recipe(install._cluster, install.plan(f"{KEY}_1b", scale=2)._jobs[0], print)
    except UserError:
        return False
    return True


def test_a_failed_update_leaves_every_file_as_it_was(site, tmp_path):
    def declare(version, *commands):
        site.declare(
            {"notes": version, f"only-{version}": ""},
            repositories={"lib": commit(tmp_path / "Lib", {"a": version})},
            container={"images": [{"url": f"a#b:{version}", "name": "same.sqsh"}]},
            setup=tasks(f'echo {version} | tee made >"$LLMB_WORKLOAD/data"', *commands),
        )
        write_files(site.tree, {"common.sh": version})

    declare("1")
    site.set_up()
    write_files(site.dir / "llmb_repo", {"common.sh": "edited"})
    before = contents(site)
    declare("2", "exit 1")
    assert f"{KEY} was not updated" in site.set_up().failures[0].message
    assert contents(site) == before and can_be_submitted(site)
    [changed] = site.dir.glob(f".llmb/setup/{KEY}.failed/workloads/*/data")
    assert changed.read_text() == "2\n"

    # Nothing that was rolled back counts as done, or as a user's edit.
    declare("3")
    site.warnings.clear()
    assert site.set_up().failures == () and can_be_submitted(site) and not changed.exists()
    after = contents(site)
    for name in ("llmb_repo/heron/notes", "llmb_repo/heron/made", "images/same.sqsh"):
        assert after[name].strip().endswith(b"3")
    assert after[f"workloads/{KEY}/Lib/a"] == b"3" and "llmb_repo/heron/only-1" in after
    assert sorted({name.partition("-1")[0] for name in after if "replaced" in name}) == [
        "llmb_repo/common.sh.replaced",
        f"workloads/{KEY}/Lib.replaced",
    ]
    assert not [name for name in after if ".old-" in name]


def test_of_two_recipes_only_the_one_that_fails_is_put_back(site):
    names = (KEY, "pretrain_stork")
    for version, last in (("1", "true"), ("2", "exit 1")):
        site.declare({"notes": version}, setup=tasks(last))
        site.declare({"notes": version}, "stork", setup=tasks(f"echo {version}"))
        outcome = site.set_up(names)
    assert outcome.fetched == ("pretrain_stork",) and can_be_submitted(site)
    notes = [(site.dir / "llmb_repo" / name / "notes").read_text() for name in ("heron", "stork")]
    assert notes == ["1", "2"]


def test_a_tree_that_lacks_the_recipe_is_not_kept(site):
    site.declare(setup=tasks("true"))
    site.set_up()
    before = contents(site)
    site.declare(name="stork")
    (site.tree / "heron/metadata.yaml").unlink()
    with pytest.raises(UserError, match=KEY):
        site.set_up()
    assert contents(site) == before


def test_a_file_whose_name_is_not_utf8_is_restored(site):
    name = os.fsdecode(b"caf\xe9.txt")
    site.declare(setup=tasks("true"))
    (site.tree / "heron" / name).write_text("old")
    assert not site.set_up().failures
    site.declare(setup=tasks("for f in caf*; do echo task >$f; done; exit 1"))
    (site.tree / "heron" / name).write_text("new")
    assert "exited with 1" in site.set_up().failures[0].message
    assert (site.dir / "llmb_repo/heron" / name).read_text() == "old" and can_be_submitted(site)


def test_a_recipe_that_was_set_up_by_other_means_stays_usable(site, tmp_path):
    site.declare(setup=tasks("true"))
    theirs = site.tree.rename(tmp_path / "theirs")
    set_value(site.site.config, ["llmb_repo"], str(theirs))
    set_value(site.site.config, ["workloads", "installed"], KEY)
    config = site.site.config.read_text()
    site.declare(setup=tasks("true", "exit 1"))
    assert site.set_up().failures
    assert site.site.config.read_text() == config and can_be_submitted(site)


def test_a_bundled_workload_is_not_lost_to_a_recipe_that_fails(site):
    site.declare(name="gpt3", setup=tasks("exit 1"))
    assert site.set_up(["pretrain_gpt3"]).failures
    assert site.site.plan("-w pretrain_gpt3_tiny -d bf16 --scale 1")


def test_a_file_that_cannot_be_put_back_blocks_the_recipe(site, monkeypatch):
    monkeypatch.setattr(backup, "_MAX_COPIED_FILE_BYTES", 0)
    data = '"$LLMB_WORKLOAD/data"'
    site.declare(setup=tasks(f"echo 1 >{data}"))
    site.set_up()
    site.declare(setup=tasks(f"rm {data}; echo 22 >{data}; exit 1"))
    assert site.set_up().failures and can_be_submitted(site)
    assert (site.workload / "data").read_text() == "1\n"
    site.declare(setup=tasks(f"echo 22 >{data}; exit 1"))
    assert site.set_up().failures and "has not finished" in site.refusal()
    assert "data, which could not be backed up" in site.warnings[-1]


@pytest.mark.slow
def test_jobs_keep_the_old_venv_until_the_whole_update_is_done(site, tmp_path):
    venv = site.dir / "venvs" / f"{KEY}_venv"
    show = "import built; print(built.VERSION)"

    def declare(version, *commands, pip=()):
        build = f'cd "$VIRTUAL_ENV"/lib/*/site-packages && echo VERSION = {version} >built.py'
        git = {"lib": {"repo_key": "lib", "install_method": {"type": "script", "path": "b.sh"}}}
        site.declare(
            repositories={"lib": commit(tmp_path / "Lib", {"b.sh": build})},
            setup={"dependencies": {"git": git, "pip": list(pip)}, **tasks(*commands)},
        )

    def version():
        # pip's script holds the path of its Python.
        subprocess.run([venv / "bin/pip", "--version"], check=True)
        return int(subprocess.check_output([venv / "bin/python", "-c", show]))

    declare(1)
    site.set_up()
    # The released version made a folder here.
    build = venv.resolve()
    venv.unlink()
    build.rename(venv)
    (venv / "bin/pip").write_text((venv / "bin/pip").read_text().replace(str(build), str(venv)))
    declare(2, pip=["./no-such-folder"])
    assert site.set_up().failures and version() == 1 and can_be_submitted(site)
    both = f'(python -c "{show}"; {venv}/bin/python -c "{show}") >"$LLMB_INSTALL/seen"'
    declare(3, both, "exit 1")
    assert site.set_up().failures and version() == 1 and not list(build.parent.iterdir())
    assert (site.dir / "seen").read_text() == "3\n1\n"
    declare(4)
    assert site.set_up().failures == () and version() == 4

    # A task may change a venv that the update has not rebuilt.
    metadata = site.tree / "heron/metadata.yaml"
    spoil = "cd $VIRTUAL_ENV/lib/*/site-packages; rm built.py; touch extra.py; exit 1"
    task = json.dumps(tasks(spoil)["tasks"])
    metadata.write_text(metadata.read_text().replace("tasks: []", f"tasks: {task}"))
    assert site.set_up().failures and version() == 4 and not list(venv.glob("lib/*/*/extra.py"))


@pytest.mark.slow
def test_a_failed_update_leaves_the_old_download(site, monkeypatch):
    files = {"a.txt": "old", "b.txt": "same"}
    folder = site.dir / "datasets/songs"

    def update(revision, *commands):
        songs = {"repo_id": "birds/songs", "repo_type": "dataset", "target": "shared"}
        repos = [songs | {"revision": revision}]
        site.declare(downloads={"huggingface": {"repos": repos}}, setup=tasks(*commands))
        failures = site.set_up().failures
        return bool(failures), {path.name: path.read_text() for path in folder.glob("*.txt")}

    with hub_of({"datasets/birds/songs": files}) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setenv("HF_TOKEN", "hf_good_token")
        old = dict(files)
        assert update("v1") == (False, old)
        unchanged = (folder / "b.txt").stat().st_ino
        files |= {"a.txt": "newer", "c.txt": "added"}
        assert update("v2", "exit 1") == (True, old)
        assert update("v2") == (False, files)
    assert (folder / "b.txt").stat().st_ino == unchanged
    assert list(folder.parent.iterdir()) == [folder]


def test_a_task_is_done_when_its_background_processes_are(site):
    # Each starts its work only when the task's own shell has gone.
    later = "(while kill -0 $$ 2>/dev/null; do sleep 0.02; done; {}) &"
    site.declare(setup=tasks(later.format("exit 7")))
    assert "a background process, which exited with 7" in site.failure()
    site.declare(setup=tasks(later.format("sleep 0.3; touch late"), "test -e late"))
    assert site.set_up().failures == ()
    site.declare(setup=tasks("env -i setsid sleep 600 & echo $! >$LLMB_INSTALL/pid; exit 1"))
    assert site.set_up().failures and not is_alive(int((site.dir / "pid").read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL", "with its guard"])
def test_a_stopped_update_ends_its_processes_and_is_undone(site, name):
    site.declare(setup=tasks('echo 1 >"$LLMB_WORKLOAD/data"'))
    site.set_up()
    before = contents(site)
    pid = site.tree.with_name("pid")
    site.declare(
        setup=tasks(f'echo 2 >"$LLMB_WORKLOAD/data"; setsid sleep 600 & echo $! >{pid}; wait')
    )
    command = [BIN / "llmb-install", "express", site.dir, "--repo", site.tree, "-w", KEY]
    # Under nohup or in the background, the tests would pass on signals that are ignored.
    installer = subprocess.Popen(["env", "--default-signal", *command], start_new_session=True)
    sleeper = int(eventually(lambda: pid.exists() and pid.read_text()))
    assert "has not finished" in site.refusal()
    number = getattr(signal, name, signal.SIGKILL)
    if name == "with its guard":
        guard = subprocess.check_output(["pgrep", "-P", str(installer.pid), "-x", "sh"])
        os.kill(int(guard), number)
    # A terminal signals the whole group, and `kill` one process.
    (os.kill if name == "SIGTERM" else os.killpg)(installer.pid, number)
    assert installer.wait() == (-number if number == signal.SIGKILL else 128 + number)
    if name == "with its guard":
        site.tree = None
        site.set_up(names=[])
    elif name == "SIGKILL":
        eventually(lambda: not (site.dir / ".llmb/setup/work").exists())
    assert not is_alive(sleeper) and contents(site) == before and can_be_submitted(site)
