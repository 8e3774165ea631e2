"""What a site's rules change in a script: omitted options, GRES lists and shared nodes."""

import re

import pytest

from llmb_run.config.cluster.slurm import gpus_by_type

SLURM = {"gpu_partition": "gpu", "gpu_gres": 4}
LLAMA = "-w pretrain_llama3.1_8b -d bf16"
PART_OF_A_NODE = "-w finetune_granite_2b -d bf16 --scale 2"


def script(site, line):
    return site.call(f"submit --show-script {line}").out


def options(text):
    lines = [line for line in text.splitlines() if line.startswith("#SBATCH --")]
    return dict(line.removeprefix("#SBATCH --").partition("=")[::2] for line in lines)


@pytest.mark.parametrize(
    ("settings", "gone"),
    [
        ({"resources": {"memory": "none"}}, {"mem"}),
        ({"slurm": SLURM | {"mem": "None", "segment": False}}, {"mem", "segment"}),
        ({"slurm": SLURM | {"omit": "--signal, time_limit"}}, {"signal", "time"}),
        (
            {"slurm": SLURM | {"omit": ["gpus_per_node", "partition"]}},
            {"gpus-per-node", "partition"},
        ),
    ],
)
def test_an_omitted_option_goes_and_no_other(install, settings, gone):
    line = f"{LLAMA} --scale 8"
    usual = options(script(install(gpu_type="gb200", slurm=SLURM), line))
    left = options(script(install(gpu_type="gb200", **{"slurm": SLURM} | settings), line))
    assert gone <= usual.keys()
    assert left == {name: value for name, value in usual.items() if name not in gone}


def test_a_flag_sends_what_the_site_omits(install):
    site = install(gpu_type="gb200", slurm=SLURM | {"omit": ["segment", "time"]})
    sent = options(script(site, f"{LLAMA} --scale 8 --segment 2 --slurm-arg time=2h"))
    assert (sent["segment"], sent["time"]) == ("2", "02:00:00")


@pytest.mark.parametrize(
    ("omit", "message"),
    [
        (["segmnet"], "Did you mean 'segment'"),
        (["container-mounts"], "cannot be left out: the container would not see"),
        ({"mem": True}, "must be a list of options"),
    ],
)
def test_what_cannot_be_omitted_is_refused_with_its_line(install, omit, message):
    site = install(slurm=SLURM | {"omit": omit})
    error = site.call("list", code=1).err
    line = [text.strip()[:5] for text in site.config.read_text().splitlines()].index("omit:") + 1
    assert f"{site.config}:{line}: " in error and message in error


def test_only_one_way_to_ask_for_memory_or_cores_is_sent(install):
    site = install(gpu_type="h100", slurm=SLURM | {"mem_per_gpu": "40G", "cpus_per_gpu": 6})
    for flags, expected in (("", "mem-per-gpu"), ("--slurm-arg mem-per-cpu=2G", "mem-per-cpu")):
        text = script(site, f"{PART_OF_A_NODE} {flags}")
        assert [name for name in options(text) if name.startswith("mem")] == [expected]
        assert options(text)["cpus-per-gpu"] == "6" and "--cpus-per-task" not in text


@pytest.mark.parametrize(
    ("gres", "expected"),
    [
        ("(null)", {}),
        ("gpu", {None: 1}),
        ("gpu:8(S:0-1)", {None: 8}),
        ("gpu:a100:1(S:0,1),gpu:t4:3(S:1),gpu:a100:2", {"a100": 3, "t4": 3}),
        ("gpumem:no_consume:80G,shard:gpu:64,gpu:3g.20gb:2,mps:200", {"3g.20gb": 2}),
        ("gpu:h100:no_consume:4", {"h100": 4}),
    ],
)
def test_every_gpu_entry_is_read(gres, expected):
    assert gpus_by_type(gres) == expected


def test_the_config_may_list_several_entries(install):
    site = install(gpu_type="h100", slurm=SLURM | {"gpu_gres": "gpu:a:1,gpu:b:3"})
    sent = options(script(site, f"{LLAMA} --scale 8"))
    assert (sent["nodes"], sent["gpus-per-node"]) == ("2", "4")


@pytest.mark.parametrize(
    ("flags", "dependency", "warns"),
    [
        ("", None, False),
        ("-r 3", "singleton", False),
        ("--set seed=[1,2]", "singleton", False),
        ("-r 3 --set exclusive=true", None, False),
        ("-r 3 --set exclusive=false", None, False),
        ("-r 3 --slurm-arg oversubscribe", None, False),
        ("-r 3 --slurm-arg exclusive=user", "singleton", False),
        ("-r 3 --slurm-arg dependency=singleton", "singleton", False),
        ("-r 3 --slurm-arg dependency=afterok:5", "afterok:5,singleton", False),
        ("-r 3 --slurm-arg dependency=afterok:5?afterok:6", '"afterok:5?afterok:6"', True),
    ],
)
def test_repeats_share_no_node_unless_asked_to(install, flags, dependency, warns):
    site = install(gpu_type="h100", slurm=SLURM)
    shown = site.call(f"submit --show-script {PART_OF_A_NODE} {flags}")
    assert set(re.findall(r"#SBATCH --dependency=(.*)", shown.out)) == {dependency} - {None}
    assert ("may share a node" in shown.err) == warns


def test_repeats_that_take_all_of_a_nodes_gpus_cannot_share_it(install):
    site = install(gpu_type="h100", slurm=SLURM | {"omit": ["exclusive"]})
    assert "share" not in site.call(f"submit --dry-run {LLAMA} --scale 8 -r 2").err


def test_pyxis_gets_a_writable_root_and_an_image_by_its_full_path(install):
    container = {"image": "images/a.sqsh"}
    site = install(gpu_type="h100", slurm=SLURM, container=container)
    text = script(site, PART_OF_A_NODE)
    assert "--container-writable" in text and f"--container-image={site.dir}/images/a.sqsh" in text
    omit = {"omit": ["container-writable"]}
    site = install(gpu_type="h100", slurm=SLURM | omit, container=container)
    assert "--container-writable" not in script(site, PART_OF_A_NODE)
