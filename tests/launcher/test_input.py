"""Configs and job files as people save them, and as they get them wrong."""

import json
import resource
import subprocess
import sys

import jsonschema
import pytest
import yaml

from llmb_run.config.schemas import schemas
from support import ROOT, WORKLOADS
from support.install import BIN

H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}
CONFIG = """\
launcher:
  llmb_install: .
  gpu_type: h100
slurm:
  gpu_partition: gpu
  gpu_gres: 8
environment:
  A: 010
"""
TEXT = """\
pretrain_llama3.1_70b:
('fp8', [64, 128], 2)

pretrain_gpt3_5b:
(['bf16'], [8], 1, True)
"""
YAML = """\
pretrain_llama3.1_70b:
  dtypes: fp8
  scales: [64, 128]
  tasks:
    - repeats: 2
pretrain_gpt3_5b:
  tasks:
    - dtypes: [bf16]
      scales: [8]
      profile: true
"""
EXPECTED = [
    *[("70b", "fp8", 128, False)] * 2,
    *[("70b", "fp8", 64, False)] * 2,
    ("5b", "bf16", 8, True),
]
SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "comments": lambda text: text.replace("\n", "  # café\n").encode("cp1252"),
    "blank lines": lambda text: text.replace("\n", "\n\n").encode(),
    "no blank lines": lambda text: text.replace("\n\n", "\n").rstrip().encode(),
    "capitals": lambda text: (
        text.replace("fp8", "FP8").replace("70b", "70B").replace("h100", "H100").encode()
    ),
    "quoted numbers": lambda text: text.replace("64", '"64"').replace(": 8", ": '8'").encode(),
}


def planned(site, name):
    return [
        (j["model_size"], j["dtype"], j["scale"], j["profile"]) for j in site.plan(f"-f {name}")
    ]


@pytest.mark.parametrize("variant", SAVED_AS)
def test_variants_give_the_clean_result(install, variant):
    site, saved = install(), SAVED_AS[variant]
    site.config.write_bytes(saved(CONFIG))
    for name, text in (("jobs.txt", TEXT), ("jobs.YAML", YAML)):
        site.write(name, saved(text))
        assert planned(site, name) == EXPECTED
    script = site.call("submit -w pretrain_gpt3_5b --scale 8 --show-script").out
    assert "\nexport A=010\n" in script and "\n#SBATCH --gpus-per-node=8\n" in script


@pytest.mark.parametrize(("name", "text"), [("a.txt", TEXT), ("a.yml", YAML)])
def test_a_repeated_header_adds_its_jobs(install, name, text):
    site = install(**H100)
    site.write(name, text + text)
    assert sorted(planned(site, name)) == sorted(EXPECTED * 2)


def test_joined_files_may_use_the_same_anchor(install):
    site = install(**H100)
    text = "pretrain_gpt3_5b:\n  dtypes: bf16\n  tasks: [&task {scales: %d}, *task]\n"
    site.write("a.yaml", text % 8 + text % 16)
    assert [scale for _, _, scale, _ in planned(site, "a.yaml")] == [16, 16, 8, 8]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "", "a.yaml:1: the file is empty"),
        ("a.txt", "# nothing\n", "a.txt:1: the file is empty"),
        (
            "a.yaml",
            YAML.replace("  scales: [64", "\tscales: [64"),
            "a.yaml:3: the line is indented with a tab",
        ),
        (
            "a.yaml",
            YAML.replace("  scales: [64, 128]", "  dtypes: bf16"),
            "a.yaml:3: 'dtypes' is already set on line 2",
        ),
        (
            "a.yaml",
            YAML.replace("repeats: 2", "repeats: 0"),
            "a.yaml:5: repeats must be at least 1",
        ),
        ("a.yaml", YAML.replace("[8]", "[-8]"), "a.yaml:9: scales must be greater"),
        (
            "a.yaml",
            YAML.replace("repeats", "repeat"),
            "a.yaml:5: unknown key 'repeat'. Did you mean 'repeats'?",
        ),
        ("a.yaml", YAML.replace("gpt3", "gpt4"), "a.yaml:6: Invalid Workload"),
        ("a.yaml", YAML.replace(": [64", ":\xa0[64"), "a.yaml:3: the line contains a non-breaking"),
        ("a.yaml", YAML.replace(": fp8", ":\xa0fp8"), "a.yaml:2: the line contains a non-breaking"),
        ("a.yaml", YAML + "---\n" + YAML, "a.yaml:12: a second YAML document"),
        ("a.yaml", YAML.replace("fp8", "*fp8"), "a.yaml:2: this alias has no matching anchor"),
        ("a.yaml", YAML.replace("fp8", "&a [*a]"), "a.yaml:2: this alias has no matching anchor"),
        ("a.yaml", YAML.replace("fp8", "!fp8 x"), "a.yaml:2: '!' starts a YAML tag"),
        ("a.yaml", YAML.replace("repeats", "<<"), "a.yaml:5: `<<` merges mappings only"),
        ("a.yaml", YAML.replace("repeats", "[repeats]"), "a.yaml:5: a key must be a name"),
        ("a.yaml", YAML.replace("fp8", "fé8").encode("cp1252"), "a.yaml:2: this line is not UTF-8"),
        ("a", YAML.replace("tasks", "task"), "If the file is YAML, give each header its `tasks:`"),
        ("a.txt", TEXT.replace("2)", "0)"), "a.txt:2: repeats must be"),
        ("a.txt", TEXT.replace("[8]", "[8"), "a.txt:5: this is neither"),
        ("a.txt", TEXT.replace("[8]", "[__import__('os')]"), "a.txt:5: this is neither"),
    ],
)
def test_a_mistake_names_its_line_and_submits_nothing(install, name, text, message):
    site = install(**H100)
    site.write(name, text)
    assert message in site.call(f"submit -f {name}", code=1).err
    assert not (site.dir / "workloads").exists()


def test_an_unknown_key_in_the_config_is_a_warning(install):
    answer = install(gpus_per_nod=2).call("list")
    assert "unknown key 'gpus_per_nod'. Did you mean 'gpus_per_node'?" in answer.err


def test_inheritance_cross_products_and_add_profile(install):
    site = install(**H100)
    section = {
        "dtypes": ["bf16"],
        "scales": [8],
        "defaults": {"params": {"seed": 7, "max_steps": 9}},
        "tasks": [
            {"add_profile": True, "overrides": {"params": {"seed": [1, 2]}}},
            {"scales": [16]},
        ],
    }
    site.write("a.yaml", yaml.safe_dump({"pretrain_gpt3_5b": section}))
    jobs = [
        (j["scale"], j["params"]["seed"], j["params"]["max_steps"], j["profile"])
        for j in site.plan("-f a.yaml")
    ]
    assert jobs == [(16, 7, 9, False), *((8, seed, 9, p) for seed in (1, 2) for p in (False, True))]


BOMB = "a0: &a0 [x, x, x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)
)
ALIAS_CHAIN = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(600))
SWEEP = {f"p{n}": list(range(50)) for n in range(8)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOMB, "aliases expanded"),
        ("a:\n" + "- " * 500_000, "a.yaml:2: nested more than 40 deep"),
        (ALIAS_CHAIN, "a.yaml:41: nested more than 40 deep"),
        ("# padding\n" * 500_000, "larger than 4 MB"),
        (YAML + f"      overrides: {json.dumps({'params': SWEEP})}\n", "more than 10,000 jobs"),
    ],
    ids=["aliases", "depth", "depth by aliases", "size", "sweep"],
)
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_boundless_input_is_refused_in_bounded_memory(install, text, message):
    site = install(**H100)
    site.write("a.yaml", text)
    done = subprocess.run(
        [BIN / "llmb-run", "submit", "-f", "a.yaml"],
        cwd=site.dir,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (200_000_000,) * 2),
    )
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_the_published_schemas_are_current_and_judge_our_own_files():
    published = {path.name: json.loads(path.read_text()) for path in (ROOT / "schemas").iterdir()}
    assert published.keys() == schemas().keys()
    if sys.version_info >= (3, 11):  # the pydantic of an older Python may word them otherwise
        assert published == schemas(), "run: python -m llmb_run.config.schemas schemas"
    documents = {
        "cluster_config": [CONFIG, (ROOT / "cluster_config.example.yaml").read_text()],
        "job_file": [YAML, *(path.read_text() for path in (ROOT / "examples").glob("*.yaml"))],
        "metadata": [path.read_text() for path in WORKLOADS.glob("*/metadata.yaml")],
    }
    for name, texts in documents.items():
        for text in texts:
            jsonschema.validate(yaml.safe_load(text), published[f"{name}.schema.json"])
    with pytest.raises(jsonschema.ValidationError, match="repeat"):
        jsonschema.validate(
            yaml.safe_load(YAML.replace("repeats", "repeat")), published["job_file.schema.json"]
        )
