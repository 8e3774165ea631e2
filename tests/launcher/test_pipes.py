"""Job files and data that arrive through a pipe, which can be read only once."""

import array
import fcntl
import json
import os
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from llmb_run.contract.errors import UserError
from llmb_run.contract.text import open_text
from support import eventually
from support.install import BIN
from support.recipes import recipe, recorded_run

pytestmark = pytest.mark.slow

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}
SUBMIT = "llmb-run submit --dry-run --json"
# The first job lies within a buffer's first 4,096 bytes, and the second beyond them.
PADDING = "# These tasks: padding\n" * 400
FILES = {
    "text": f"pretrain_gpt3_5b:\n('bf16', 16, 1)\n{PADDING}pretrain_gpt3_5b:\n('bf16', 8, 1)\n",
    "yaml": (
        f"pretrain_gpt3_5b:\n  tasks:\n    - {{dtypes: bf16, scales: 16}}\n{PADDING}"
        "pretrain_gpt3_5b:\n  tasks:\n    - {dtypes: bf16, scales: 8}\n"
    ),
    "json": json.dumps({"pretrain_gpt3_5b": {"tasks": [{"dtypes": "bf16", "scales": [8, 16]}]}}),
}


def shell(site, line):
    env = site.env | {"PATH": f"{BIN}{os.pathsep}{site.env['PATH']}"}
    return subprocess.run(
        ["bash", "-c", line], cwd=site.dir, env=env, capture_output=True, text=True, timeout=60
    )


def scales(output):
    return [job["scale"] for job in json.loads(output)]


def deliver_first_byte_alone(fifo, content):
    def is_drained():
        waiting = array.array("i", [0])
        fcntl.ioctl(pipe, termios.FIONREAD, waiting)
        return waiting[0] == 0

    with fifo.open("wb") as pipe:
        pipe.write(content[:1])
        pipe.flush()
        eventually(is_drained, pause=0.01)
        pipe.write(content[1:])


@pytest.mark.parametrize(
    ("line", "kind", "encoding"),
    [
        (f"cat jobs | {SUBMIT} -f /dev/stdin", "text", "utf-8"),
        (f"cat jobs | {SUBMIT} -f /dev/stdin", "yaml", "utf-16"),
        (f"cat jobs | {SUBMIT} -f /dev/stdin", "json", "utf-8"),
        (f"{SUBMIT} -f <(cat jobs)", "text", "utf-16"),
        (f"{SUBMIT} -f <(cat jobs)", "yaml", "utf-8-sig"),
    ],
)
def test_a_piped_job_file_gives_all_its_jobs(install, line, kind, encoding):
    site = install(**H100)
    site.write("jobs", FILES[kind].replace("\n", "\r\n").encode(encoding))
    done = shell(site, line)
    assert done.returncode == 0, done.stderr
    assert scales(done.stdout) == [16, 8]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_fifo_whose_first_byte_comes_alone(install, encoding):
    site = install(**H100)
    os.mkfifo(site.dir / "jobs.yaml")
    process = site.start("submit --dry-run --json -f jobs.yaml")
    deliver_first_byte_alone(site.dir / "jobs.yaml", FILES["yaml"].encode(encoding))
    assert scales(site.wait(process).out) == [16, 8]


def test_an_endless_pipe_is_refused(install):
    done = shell(install(**H100), f"yes '# more' | {SUBMIT} -f /dev/stdin")
    assert done.returncode == 1
    assert "/dev/stdin is larger than 4 MB" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_open_text_reads_a_pipe_as_it_does_a_file(tmp_path, encoding):
    text = "".join(f"row {number}, café\n" for number in range(20_000))
    content = text.replace("\n", "\r\n").encode(encoding)
    (tmp_path / "file").write_bytes(content)
    with open_text(tmp_path / "file") as file:
        assert file.read(3) == "row"
        file.seek(0)
        assert file.read() == text
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(deliver_first_byte_alone, tmp_path / "pipe", content)
        with open_text(tmp_path / "pipe") as file:
            assert "".join(file) == text


def test_open_text_refuses_an_endless_device():
    with pytest.raises(UserError, match="/dev/zero gives more than 256 MB"):
        open_text(Path("/dev/zero"))


def test_prune_learns_of_a_baseline_that_the_shell_writes(install, tmp_path):
    site = install()
    recorded_run(site, 1000)
    shell(site, f"llmb-run report --json >{tmp_path}/base.json")
    shell(site, f"(date; llmb-run report --json) >{tmp_path}/log; llmb-run report --json | cat")
    [note] = site.dir.glob(".llmb/referrers/*")
    assert json.loads(note.read_text())["path"] == str(tmp_path / "base.json")


def test_a_baseline_may_be_piped(install):
    site = install()
    recorded_run(site, 1000)
    site.call("report --output base.json")
    recorded_run(site, 1000)
    done = shell(site, "llmb-run compare --json --baseline <(iconv -t utf-16 base.json)")
    assert [verdict["verdict"] for verdict in json.loads(done.stdout)] == ["pass"]


@pytest.mark.parametrize("name", ["cluster_config.yaml", "exemplar.yaml"])
def test_the_config_and_the_exemplar_may_be_pipes(install, tmp_path, name):
    repo = tmp_path / "repo"
    site = install(**H100, **recipe(repo, "pretrain_out"))
    suite = {
        "config": {"scale": 2},
        "workloads": {"h100": [{"pretrain_out_1b": {"dtypes": "bf16"}}]},
    }
    (repo / "exemplar.yaml").write_text(json.dumps(suite))
    path = site.config if name == site.config.name else repo / name
    content = path.read_bytes()
    path.unlink()
    os.mkfifo(path)
    process = site.start("exemplar --dry-run --json")
    deliver_first_byte_alone(path, content)
    assert set(scales(site.wait(process).out)) == {2}
