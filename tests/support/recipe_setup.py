"""A made-up recipe with every kind of set-up step, and what it downloads."""

import contextlib
import hashlib
import json
import os
import platform
import subprocess
import sys
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import yaml

from llmb_run.recipes.setup.runner import SetupOptions
from llmb_run.schedulers.installer import InstallOptions
from llmb_run.site.install import installer as workflow
from support.hub import serving

KEY = "pretrain_heron"
SUBMIT = f"submit -w {KEY} -s 1b --scale 2"
IMAGE = "birds+heron+1.0.sqsh"
NSYS = "2025.5.1.121-3638078"
CUPTI = "13.0.85"
_SYSTEM = "linux-sbsa" if platform.machine() == "aarch64" else "linux-x86_64"

# No package registry has enroot. Like the real one, this refuses a file that exists, and leaves a
# partial one if it dies. The folders in $REGISTRY are its images.
_ENROOT = """#!/bin/bash
set -eu
[[ $1 == import && $2 == --arch && $4 == --output ]]
echo "$3 $6 ${SLURM_JOB_PARTITION-here}" >>"$REGISTRY/pulls"
[[ ! -e $5 ]] || { echo "[ERROR] File already exists: $5" >&2; exit 1; }
root=$REGISTRY/${6##*#}
[[ -d $root ]] || { echo "[ERROR] URL $6 returned error code: 401 Unauthorized" >&2; exit 1; }
head -c 4096 /dev/zero >"$5"
while [[ -e $REGISTRY/slow ]]; do sleep 0.05; done
mksquashfs "$root" "$5" -noappend -quiet -no-progress -processors 1
"""
# A build backend in the package's own repository, so that building it downloads nothing.
_BACKEND = """
import zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    name = "heron_run-1-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{name}", "w") as wheel:
        wheel.write("heron_run.py")
        info = "heron_run-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\\nName: heron_run\\nVersion: 1")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
        wheel.writestr(f"{info}/RECORD", "")
    return name
"""
_PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
# Submits by itself and reports the job, as NeMo-Run does.
_LAUNCHER = """
import os, subprocess, sys, tempfile, six

def main():
    workload = os.environ["LLMB_INSTALL"] + "/workloads/pretrain_heron"
    os.makedirs(workload + "/experiments", exist_ok=True)
    folder = tempfile.mkdtemp(dir=workload + "/experiments")
    with open(folder + "/arguments", "w") as file:
        print(*sys.argv[1:], file=file)
    command = ["sbatch", "--parsable", f"--output={folder}/log-heron_%j_0.out"]
    job = subprocess.check_output([*command, workload + "/Bridge/train.sh"], text=True)
    print(f"Task 0: heron\\n- Job id: {job.strip()}\\n- Local Directory: {folder}")
"""
_TRAIN = """#!/bin/bash
set -eu
cd "$LLMB_INSTALL"
unsquashfs -cat images/birds+heron+1.0.sqsh etc/release
cat .cache/huggingface/hub/models--birds--heron/snapshots/*/{config,tokenizer}.json
cat datasets/songs/train.txt workloads/pretrain_heron/{weights/model.safetensors,converted}
for i in $(seq 50); do
    echo " iteration $i/ 50 | elapsed time per iteration (ms): ${STEP_MS:-2000}.0 |" \\
        "global batch size: 128 | lm loss: 7.5E+00 | grad norm: 1.0 |"
done
"""
_SCRIPTS = {
    "generate.sh": """set -eu
echo "generate $GREETING $(python -c 'import heron_run, built; print(built.BY)')" >>"$JOURNAL"
launch=$LLMB_INSTALL/llmb_repo/birds/heron/launch.sh
cat launch.in >"$launch" && chmod +x "$launch"
""",
    "launch.in": """CONFIG_OVERRIDES=
: "$LLMB_INSTALL/images/"
python -c 'import heron_run; heron_run.main()' ${RUN_CONF_MOUNTS-} ${LLMB_MBRIDGE_EXTRA_ARGS-}
""",
    "probe.sh": """
srun bash -c 'echo "$0 $SLURM_JOB_PARTITION ${SLURM_GPUS_PER_NODE-0}"' "$1" >>"$JOURNAL"
""",
    "convert.sh": """#SBATCH --comment=converting
set -eu
echo "convert $SLURM_JOB_PARTITION $(squeue -h -j "$SLURM_JOB_ID" -o %k)" >>"$JOURNAL"
while [[ -e $JOURNAL.hold ]]; do sleep 0.05; done
[[ ! -e $JOURNAL.fail ]] || { echo "no room, with HF_TOKEN=$HF_TOKEN"; exit 3; }
"$LLMB_INSTALL/bin/$(uname -m)/uv" --version >"$LLMB_WORKLOAD/converted"
""",
}
HUB_FILES = {
    "birds/heron": {
        "config.json": "{}",
        "tokenizer.json": "{}",
        "model.safetensors": "weights",
        "original/big.pth": "more",
    },
    "datasets/birds/songs": {"train.txt": "croak", "scratch/a.txt": "", "notes.md": ""},
}


def write_files(folder, files):
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)
    return folder


def git(folder, *words):
    settings = ("user.name=a", "user.email=a@example.org", "protocol.file.allow=always")
    options = [word for setting in settings for word in ("-c", setting)]
    return subprocess.check_output(["git", *options, *words], cwd=folder, text=True).strip()


def commit(folder, files):
    """Commits the files, and returns the repository's entry for a metadata.yaml."""
    write_files(folder, files)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "More")
    return {"url": str(folder), "commit": git(folder, "rev-parse", "HEAD")}


def metadata(**sections):
    configs = {"model_configs": [{"model_size": "1b", "dtypes": "bf16", "scales": [2]}]}
    return {
        "general": {
            "workload": "heron",
            "workload_type": "pretrain",
            "framework": "megatron_bridge",
        },
        "run": {"launcher_type": "megatron_bridge", "gpu_configs": {"h100": configs}},
        **sections,
    }


class RecipeSite:
    """An install and a tree with one recipe, which is set up in this process."""

    def __init__(self, install, tree, **settings):
        self.site = install(gpu_type="h100", **(settings or {"slurm": {"gpu_partition": "gpu"}}))
        self.dir = self.site.dir
        self.workload = self.dir / "workloads" / KEY
        self.tree = tree
        self.warnings = []
        # Saves copying 50 MB.
        write_files(self.dir / "bin" / os.uname().machine, {"uv": ""})

    def declare(self, files=None, name="heron", **sections):
        declared = metadata(**sections)
        declared["general"]["workload"] = name
        declared["run"]["launcher_type"] = "sbatch"
        text = yaml.safe_dump(declared, sort_keys=False)
        files = {"metadata.yaml": text, "launch.sh": "#!/bin/sh", **(files or {})}
        write_files(self.tree / name, files)

    def set_up(self, names=(KEY,), fetch=True, **options):
        warn = self.warnings.append
        cluster = workflow.set_up(self.dir, InstallOptions(repo=self.tree), warn)
        progress = workflow.InstallProgress()
        with workflow.installing(cluster, self.tree, warn) as installer:
            return installer.add_workloads(names, fetch, progress, SetupOptions(**options))

    def failure(self, **options):
        outcome = self.set_up(**options)
        assert KEY not in outcome.installed and KEY not in self.site.config.read_text()
        return outcome.failures[0].message

    def refusal(self):
        return self.site.call(SUBMIT, code=1).err

    @property
    def count(self):
        return len((self.dir / "count").read_text())


def _repositories(folder):
    core = commit(folder / "core", {"core.txt": "core"})
    commit(folder / "Bridge.git", {"train.sh": _TRAIN})
    git(folder / "Bridge.git", "submodule", "add", "-q", core["url"], "core")
    build = 'cd "$VIRTUAL_ENV"/lib/python*/site-packages && echo "BY = 7" >built.py'
    bridge = commit(folder / "Bridge.git", {"tools/build.sh": build})
    commit(folder / "Bridge.git", {"train.sh": "#!/bin/sh\nexit 1  # later than the pin"})
    files = {"pyproject.toml": _PYPROJECT, "backend.py": _BACKEND, "heron_run.py": _LAUNCHER}
    return {"bridge": bridge | {"submodules": True}, "run": commit(folder / "Run", files)}


def _tools(folder):
    """The tools in the forms in which NVIDIA publishes them."""
    installer = 'my ($to) = map /^-targetpath=(.*)/, @ARGV; exit system("cp", "-r", "pkg/.", $to);'
    write_files(folder / "nsys", {"pkg/bin/nsys": "#!/bin/sh", "install-linux.pl": installer})
    name = f"NsightSystems-{_SYSTEM.removesuffix('-x86_64')}-public-{NSYS}.run"
    subprocess.run(["makeself", "-q", "nsys", name, "nsys", "false"], cwd=folder, check=True)
    name = f"cuda_cupti-{_SYSTEM}-{CUPTI}-archive"
    lib = write_files(folder / name / "lib", {"libcupti.so.2025.3.1": ""})
    (lib / "libcupti.so.13").symlink_to("libcupti.so.2025.3.1")
    (lib / "libcupti.so").symlink_to("libcupti.so.13")
    subprocess.run(["tar", "-cJf", f"{name}.tar.xz", name], cwd=folder, check=True)


def whole_recipe(folder):
    """Writes a tree to `recipes`, and returns the variables with which it can be installed."""
    task = {"requires_gpus": True}
    declared = metadata(
        container={
            "images": {"by_gpu": {"default": "none#a/b", "h100": "registry.test#birds/heron:1.0"}}
        },
        repositories=_repositories(folder / "git"),
        downloads={
            "huggingface": {
                "cache": [{"repo_id": "birds/heron"}],
                "repos": [
                    {
                        "repo_id": "birds/heron",
                        "repo_type": "model",
                        "name": "weights",
                        "exclude": ["original/*"],
                    },
                    {
                        "repo_id": "birds/songs",
                        "repo_type": "dataset",
                        "target": "shared",
                        "include": ["*.txt"],
                        "exclude": ["scratch/*"],
                    },
                    {"repo_id": "birds/absent", "repo_type": "model", "when": {"gpu": ["b200"]}},
                ],
            }
        },
        tools={"nsys": {"by_gpu": {"h100": NSYS}}, "cuda_cupti_lib": CUPTI},
        setup={
            "venv_req": True,
            "dependencies": {
                "git": {
                    "bridge": {
                        "repo_key": "bridge",
                        "install_method": {"type": "script", "path": "tools/build.sh"},
                    }
                },
                "pip": ["six==1.16.0", {"package": "heron_run", "repo_key": "run"}],
            },
            "tasks": [
                {"name": "generate", "cmd": "./generate.sh", "env": {"GREETING": "for $GPU_TYPE"}},
                {"name": "probe", "cmd": "./probe.sh srun", "job_type": "srun"},
                {"name": "probe", "cmd": "./probe.sh nemo2", "job_type": "nemo2", **task},
                {"name": "convert", "cmd": "./convert.sh", "job_type": "sbatch", **task},
            ],
        },
    )
    scripts = {name: f"#!/bin/bash\n{text}" for name, text in _SCRIPTS.items()}
    write_files(
        folder / "recipes/birds/heron", {"metadata.yaml": yaml.safe_dump(declared), **scripts}
    )
    nsys = "usr/local/cuda-13.0/NsightSystems-cli-2025.3.1"
    names = (
        "etc/release",
        f"{nsys}/bin/nsys",
        f"{nsys}/target-linux-x64/nsys",
        "usr/local/cuda-13.0/targets/x86_64-linux/lib/libcupti.so.13",
    )
    write_files(folder / "registry/birds/heron:1.0", dict.fromkeys(names, "heron 1.0\n"))
    write_files(folder / "bin", {"enroot": _ENROOT})
    _tools(folder / "tools")
    return {
        "REGISTRY": str(folder / "registry"),
        "JOURNAL": str(folder / "journal"),
        "LLMB_TOOLS_MIRROR": (folder / "tools").as_uri(),
        "UV_PYTHON": sys.executable,
        "HF_TOKEN": "hf_good_token",
        # git takes submodules from local paths only if it is told to.
        "GIT_ALLOW_PROTOCOL": "file",
    }


@contextlib.contextmanager
def hub_of(repositories, token="hf_good_token"):
    """Yields the address of a hub that has these files, for this token alone."""

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            path = unquote(urlsplit(self.path).path).removeprefix("/api").removeprefix("/models")
            name = next((name for name in repositories if path.startswith(f"/{name}")), None)
            if name is None:
                return self.answer(404, "", {"X-Error-Code": "RepoNotFound"})
            if self.headers.get("Authorization") != f"Bearer {token}":
                return self.answer(401, "", {"X-Error-Code": "GatedRepo"})
            files = repositories[name]
            revision = _oid(json.dumps(files))
            verb, _, rest = path.removeprefix(f"/{name}").strip("/").partition("/")
            if verb == "resolve":
                text = files[rest.partition("/")[2]]
                return self.answer(200, text, {"X-Repo-Commit": revision, "ETag": _oid(text)})
            if verb == "tree":
                listed = [
                    {"type": "file", "path": file, "size": len(text), "oid": _oid(text)}
                    for file, text in files.items()
                ]
                return self.answer(200, json.dumps(listed), {})
            siblings = [{"rfilename": file} for file in files]
            return self.answer(
                200, json.dumps({"id": name, "sha": revision, "siblings": siblings}), {}
            )

        do_HEAD = do_GET

        def answer(self, status, text, headers):
            self.send_response(status)
            for header in (headers | {"Content-Length": len(text)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(text.encode())

    with serving(Hub) as port:
        yield f"http://127.0.0.1:{port}"


def _oid(text):
    return hashlib.sha1(f"blob {len(text)}\0{text}".encode()).hexdigest()
