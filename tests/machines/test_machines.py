"""`accept` on the simulated machines, and on variants of them, with and without faults."""

import copy
import json
import re
import subprocess

import pytest
import yaml

from llmb_run.accept.stages.levels import LEVELS
from machines.campaign import faults_of, try_fault
from machines.machine import NAMES, Machine
from machines.machine_site import MachineSite
from support import ROOT
from support.docs import blocks

pytestmark = pytest.mark.train
GOVERNOR = "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor"


@pytest.fixture
def site(tmp_path):
    def make(name, *faults, nodes=4, change=None, **settings):
        machine = Machine(name, nodes, faults)
        for kind in machine.profile["kinds"] if change else ():
            change(kind)
        return MachineSite(tmp_path / str(len(list(tmp_path.iterdir()))), machine, **settings)

    return make


def nodes_with(verdict, given):
    return [node for node, own in verdict["nodes"].items() if own == given]


def faults_in(verdict):
    return [item for item in verdict["findings"] if item["severity"] == "fail"]


def assert_clean_pass(verdict):
    assert (verdict["verdict"], verdict["findings"], verdict["narrowed"]) == ("pass", [], {})


def repair(site):
    for node in site.machine.nodes.values():
        for faults in (
            node.ports_down,
            node.ports_dead,
            node.ports_flapping,
            node.states,
            node.slow,
        ):
            faults.clear()


def assert_passes_once_repaired(site):
    assert site.accept("--retest")["verdict"] != "pass"
    repair(site)
    assert site.accept("--retest")["verdict"] == "pass"


def change_bridges(site, name, text):
    with site.slurm.cluster.on(site.machine.nodes["n1"]) as root:
        devices = {path.resolve() for path in root.glob("sys/bus/pci/devices/*")}
        for path in list(root.glob("sys/devices/**/max_link_speed")):
            if path.parent not in devices:
                path.with_name(name).write_text(text)


def set_speeds(kind, **speeds):
    kind["speeds"] |= {check: [value, "assumed"] for check, value in speeds.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_healthy_machine_passes_with_default_settings(site, name):
    nodes = {"gb200-nvl72": 20, "mixed-pcie": 8, "one-box": 1}.get(name, 4)
    verdict = site(name, nodes=nodes).accept("")
    assert (verdict["verdict"], verdict["level"], verdict["narrowed"]) == ("pass", "standard", {})
    # NVLS is off on that one.
    assert [item["check"] for item in verdict["findings"]] == ["host_setting"] * (name == "one-box")
    rails = {"aws-p5": "8 rail(s) of 400", "gh200-slingshot": "4 rail(s) of 200"}
    assert rails.get(name, "") in " ".join(verdict["rails"])


def test_the_command_passes_on_the_verdict_and_the_exit_code():
    command = [ROOT / "tests/machines/run", "dgx-h100", "--nodes", "4", "--fault"]
    done = subprocess.run(
        [*command, "n3/rail3:pair_bandwidth=0.7", "--", "--level", "quick"],
        capture_output=True,
        text=True,
    )
    [fault] = faults_in(json.loads(done.stdout))
    assert (done.returncode, fault["nodes"], fault["part"]) == (3, ["n3"], "link")
    assert fault["hardware"]["n3 rail 3 port"] == "mlx5_5" and "mlx5_5" in fault["confirm"]
    done = subprocess.run([*command, "n3/rail9:down"], capture_output=True, text=True)
    assert done.returncode == 2 and "n3 has no rail9" in done.stderr


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("dgx-h100", "port down"),
        ("dgx-h100", "leaf's ports slow"),
        ("gh200-slingshot", "port slow"),
        ("mixed-pcie", "GPU's matmul"),
        ("mi300x", "node without GPUDirect"),
        ("aws-p5", "node on sockets"),
        ("aws-p5", "rail down"),
        ("mixed-pcie", "rail down"),
        ("gh200-slingshot", "all nodes' NVLink"),
        ("gh200-slingshot", "all ports slow"),
        ("one-box", "Xid"),
    ],
)
def test_a_planted_fault_is_named_and_no_healthy_part_is(name, kind):
    [planted] = [item for item in faults_of(name, 0) if item.kind == kind]
    outcome = try_fault(name, planted, 0)
    assert (outcome.has_passed, outcome.is_named, outcome.blamed) == (False, True, [])


def test_one_p5_is_held_to_its_own_pcie_path(site):
    assert_clean_pass(site("aws-p5", nodes=1).accept())
    verdict = site("aws-p5", "all:host_to_device=0.6", nodes=1).accept()
    assert "15.8 GB/s" in next(
        item["reference"]["method"]
        for item in verdict["checks"]
        if item["check"] == "host_to_device"
    )
    assert [item["check"] for item in faults_in(verdict)] == ["host_to_device"]


@pytest.mark.parametrize(("name", "text"), [("max_link_speed", "Unknown"), ("vendor", "0x1b36")])
def test_a_vm_that_hides_the_path_to_the_cpu_only_gets_a_warning(site, name, text):
    hidden = site("aws-p5", nodes=1)
    change_bridges(hidden, name, text)
    verdict = hidden.accept()
    assert verdict["verdict"] == "pass"
    assert [(item["severity"], item["check"]) for item in verdict["findings"]] == [
        ("warn", "host_to_device")
    ]


def test_a_vm_without_its_topology_file_is_held_to_the_ports_full_rate(site):
    def change(kind):
        devices = [(bus["numa"], item) for bus in kind["buses"] for item in bus["devices"].items()]
        kind["buses"] = [{"numa": numa, "devices": dict([item])} for numa, item in devices]

    virtual = site("gcp-a4", "all:no-gdr", change=change)
    change_bridges(virtual, "vendor", "0x1b36")
    found = [(item["severity"], item["check"]) for item in virtual.accept()["findings"]]
    assert found == [("fail", "pair_bandwidth"), ("warn", "gpudirect")]


def test_nodes_that_all_miss_a_reference_go_on_and_are_not_drained(site):
    verdict = site("dgx-h100", "all:host_to_device=0.3", "n2/gpu1:matmul=0.7").accept()
    assert nodes_with(verdict, "fail") == ["n1", "n2", "n3", "n4"]
    assert verdict["exclude"] == "--exclude n2" and len(verdict["drain"]) == 1
    assert {item["stage"]: item["nodes"] for item in verdict["coverage"]}["collectives"] == 3


def test_a_rail_that_is_down_everywhere_is_one_fault_and_no_nodes(site):
    down = site("gcp-a4", "all/rail3:down")
    verdict = down.accept()
    [fault] = faults_in(verdict)
    assert (fault["check"], fault["nodes"], verdict["drain"]) == ("rail_down", [], [])
    assert "mlx5_3 (rail 3)" in fault["message"] and "7 rail(s)" in verdict["rails"][0]
    assert_passes_once_repaired(down)


@pytest.mark.parametrize(
    "settings",
    [{"environment": {"NCCL_IB_HCA": "^mlx5_3"}}, {"acceptance": {"contract": {"ports": 7}}}],
)
def test_the_config_can_say_that_a_port_is_unused(site, settings):
    assert site("gcp-a4", "all/rail3:down", **settings).accept()["verdict"] == "pass"
    verdict = site("gcp-a4", "all/rail3:down", "n2/rail5:down", **settings).accept()
    assert nodes_with(verdict, "fail") == ["n2"]


def test_a_storage_port_does_not_make_up_for_a_rail_in_the_contract(site):
    verdict = site("dgx-h100", "all/rail3:down", acceptance={"contract": {"ports": 8}}).accept()
    assert [item["check"] for item in faults_in(verdict)] == ["rail_down"]


@pytest.mark.parametrize("what", ["down", "dead"])
def test_a_leaf_that_is_off_or_drops_everything_fails_none_of_its_nodes(site, what):
    broken = site("gcp-a4", f"s2:{what}", nodes=8)
    verdict = broken.accept()
    assert [item["switch"] for item in faults_in(verdict)] == ["s2"]
    assert nodes_with(verdict, "fail") == []
    repair(broken)
    assert broken.accept("--retest")["verdict"] == "pass"


@pytest.mark.parametrize(("what", "kind"), [("dead", "unreachable"), ("flap", "unsteady")])
def test_a_port_that_ends_every_job_is_named(site, what, kind):
    broken = site("dgx-h100", f"n3/rail3:{what}")
    verdict = broken.accept()
    [fault] = faults_in(verdict)
    assert (fault["nodes"], fault["kind"]) == (["n3"], kind) and "mlx5_5" in fault["message"]
    assert_passes_once_repaired(broken)


def test_a_dead_port_among_three_nodes_is_named(site):
    verdict = site("dgx-h100", "n2/rail0:dead", nodes=3).accept()
    assert [item["nodes"] for item in faults_in(verdict)] == [["n2"]]


def test_a_rail_that_drops_everything_is_named(site):
    broken = site("gh200-slingshot", "all/rail2:dead")
    [fault] = faults_in(broken.accept())
    assert fault["nodes"] == [] and "cxi2" in fault["message"]
    repair(broken)
    assert broken.accept("--retest")["verdict"] == "pass"


def test_four_ports_for_eight_gpus(site):
    def change(kind):
        for bus in kind["buses"][1:8:2]:
            bus["devices"] = {at: what for at, what in bus["devices"].items() if what == "gpu"}
        kind["carriers"] = [ports for ports in kind["carriers"][::2] for _ in range(2)]
        set_speeds(kind, all_reduce=185, all_to_all=22)

    verdict = site("dgx-h100", change=change).accept()
    assert_clean_pass(verdict)
    assert "4 rail(s) of 400" in verdict["rails"][0]


def test_ports_that_nccl_leaves_idle_prevent_a_pass(site):
    def change(kind):
        kind["carriers"] = [ports for ports in kind["carriers"][::2] for _ in range(2)]

    verdict = site("dgx-h100", change=change).accept()
    assert verdict["verdict"] == "inconclusive"
    assert "NCCL used only 4 of its 8 rails" in verdict["obstacles"][0]


def test_gb200_on_ethernet_leaves_out_the_bluefield_ports(site):
    def change(kind):
        kind["adapters"]["connectx7"]["layer"] = "Ethernet"

    verdict = site("gb200-nvl72", change=change).accept()
    assert_clean_pass(verdict)
    assert "4 rail(s) of 400" in verdict["rails"][0]


@pytest.mark.parametrize(("gbit", "rate"), [(200, 23.5), (400, 25)])
def test_a100s_are_held_to_their_port_or_to_pcie_if_that_is_less(site, gbit, rate):
    def change(kind):
        kind["adapters"]["connectx6"] |= {"gbit": gbit, "link": "5.0 x16"}
        set_speeds(kind, pair_bandwidth=rate)

    assert_clean_pass(site("mixed-pcie", change=change).accept())
    assert (
        site("mixed-pcie", "all:pair_bandwidth=0.75", change=change).accept()["verdict"] == "fail"
    )


def test_a_cards_second_port_may_have_no_cable_if_pcie_could_not_feed_it(site):
    def change(kind):
        kind["adapters"]["spare"] = kind["adapters"]["connectx6"] | {"is_up": False}
        kind["buses"][0]["devices"]["0000:1a:00.1"] = "mlx5_3 spare"

    assert_clean_pass(site("mixed-pcie", change=change).accept())


def test_another_gpu_fails_unless_slurm_or_the_contract_lists_it(site):
    def change(kind):
        kind["gres"] = ""

    untyped = site("mixed-pcie", nodes=8, change=change)
    assert nodes_with(untyped.accept(), "fail") == ["n6", "n7", "n8"]
    listed = {"contract": {"gpu": ["A100", "L40S"]}}
    assert_clean_pass(site("mixed-pcie", nodes=8, change=change, acceptance=listed).accept())


def test_a_figure_for_one_gpu_leaves_the_others_theirs(site):
    own = {"expect": {"matmul on L40S": 120}}
    verdict = site("mixed-pcie", "all:matmul=0.62", nodes=8, acceptance=own).accept()
    assert nodes_with(verdict, "fail") == ["n1", "n2", "n3", "n4", "n5"]
    assert "matmul (120 TFLOPS, not 199)" in verdict["narrowed"]["expect"]


def test_h100s_without_nvls_are_held_to_a_ring(site):
    assert site("one-box", nodes=1).accept()["verdict"] == "pass"
    verdict = site("one-box", "all:node_all_reduce=0.8", nodes=1).accept()
    assert faults_in(verdict)[0]["expected"] == 367.6

    def change(kind):
        set_speeds(kind, node_all_reduce=368)

    assert site("dgx-h100", nodes=1, change=change).accept()["verdict"] == "fail"


def test_mi300x_is_held_to_amds_own_limit(site):
    [fault] = faults_in(site("mi300x", "all:node_all_reduce=0.5", nodes=1).accept())
    assert (fault["check"], fault["expected"]) == ("node_all_reduce", 304)


def test_a_rack_without_nvlink_is_named(site):
    rack = site("gb200-nvl72", "rack1:no-nvlink", nodes=6)
    verdict = rack.accept()
    [fault] = faults_in(verdict)
    assert (fault["check"], fault["switch"]) == ("nvlink_all_reduce", "rack1")
    assert fault["measured"] == pytest.approx(197, rel=0.05) and not verdict["drain"]
    assert_passes_once_repaired(rack)


def test_a_rack_is_held_to_the_other_racks(site):
    racks = site("gb200-nvl72", nodes=9)
    for index, node in enumerate(racks.machine.nodes.values()):
        node.group = index // 3 + 1
    racks.slurm.cluster.text = racks.machine.topology()
    racks.machine.plant("all:nvlink_all_reduce=1.1")
    racks.machine.plant("rack2:nvlink_all_reduce=0.92")
    [fault] = faults_in(racks.accept())
    assert (fault["switch"], fault["limit_source"]) == ("rack2", "the other racks")


@pytest.mark.parametrize(("odd", "named"), [(["n3"], "n3"), (["n1", "n2", "n3", "n4"], "rack1")])
def test_trays_outside_their_racks_nvlink_domain_are_named(site, odd, named):
    rack = site("gb200-nvl72")
    usual = rack.slurm.cluster.gpus_of

    def gpus_of(node):
        gpus = copy.deepcopy(usual(node))
        for gpu in gpus if node.name in odd else ():
            gpu["fabric"]["clique_id"] = int(node.name[1:])
        return gpus

    rack.slurm.cluster.gpus_of = gpus_of
    [fault] = faults_in(rack.accept())
    assert (fault["check"], fault["switch"] or fault["nodes"][0]) == ("nvlink_domain", named)
    rack.slurm.cluster.gpus_of = usual
    assert rack.accept("--retest")["verdict"] == "pass"


def test_the_ports_are_tested_although_the_site_turns_on_nvlink_between_nodes(site):
    rack = site("gb200-nvl72", "n3/rail1:pair_bandwidth=0.7")
    assert rack.machine.config["environment"] == {"NCCL_MNNVL_ENABLE": "1"}
    assert nodes_with(rack.accept(), "fail") == ["n3"]


@pytest.mark.parametrize(
    ("what", "check"), [("sockets", "nccl_transport"), ("no-gdr", "gpudirect")]
)
def test_a_poor_transport_on_all_nodes_is_a_setting_and_blames_none(site, what, check):
    poor = site("gh200-slingshot", f"all:{what}")
    verdict = poor.accept()
    [fault] = faults_in(verdict)
    assert (fault["kind"], fault["check"], fault["nodes"]) == ("setting", check, [])
    assert not any("no reference" in line for line in verdict["obstacles"])
    assert fault["measured"] < 0.6 * fault["expected"] and nodes_with(verdict, "fail") == []
    assert_passes_once_repaired(poor)


@pytest.mark.parametrize("fault", ["all:sockets", "all/rail0:down"])
def test_a_fault_of_a_whole_mixed_partition_clears_once_it_is_repaired(site, fault):
    mixed = site("mixed-pcie", fault, nodes=7)
    verdict = mixed.accept()
    assert (verdict["verdict"], nodes_with(verdict, "fail")) == ("fail", [])
    repair(mixed)
    assert mixed.accept("--retest")["verdict"] == mixed.accept()["verdict"] == "pass"


def test_a_site_can_accept_sockets_by_saying_what_is_fast_enough(site):
    agreed = {"expect": {"pair_bandwidth": 2.8}}
    verdict = site("mixed-pcie", "all:sockets", acceptance=agreed).accept()
    assert verdict["verdict"] == "pass" and "expect" in verdict["narrowed"]
    assert [item["check"] for item in verdict["findings"]] == ["nccl_transport"]


def test_a_setting_is_given_as_the_cause_of_the_fault_that_it_explains(site):
    [fault] = faults_in(site("dgx-h100", "all:NCCL_IB_DISABLE=1").accept())
    assert "NCCL_IB_DISABLE=1 keeps NCCL" in fault["message"]
    [fault] = faults_in(site("gb200-nvl72", "all:NCCL_MNNVL_ENABLE=0").accept())
    assert fault["check"] == "nvlink_all_reduce" and "NCCL_MNNVL_ENABLE=0" in fault["message"]


def test_each_harmful_setting_is_one_warning_with_its_figure_and_its_fix(site):
    faults = [
        f"all:{GOVERNOR}=powersave",
        "all:/sys/devices/system/cpu/cpu0/cpuidle/state3/disable=1",
        "all:/proc/sys/kernel/numa_balancing=1",
        "all:/proc/self/status=Cpus_allowed_list: 0-55",
        "all:/proc/self/limits=Max locked memory 8388608 8388608 bytes",
        "all:/proc/driver/nvidia/params=RegistryDwords:",
        "all:/sys/bus/pci/devices/0000:1b:00.0/iommu_group/type=DMA-FQ",
        "all:/dev/infiniband",
        "all:LLMB_HOST_NCCL=NCCL_TOPO_FILE=/opt/topology.xml",
    ]
    verdict = site("dgx-h100", *faults, nodes=2).accept("")
    assert verdict["verdict"] == "pass"
    assert all(item["nodes"] == ["n1", "n2"] and item["action"] for item in verdict["findings"])
    messages = [item["message"] for item in verdict["findings"]]
    for wanted in (
        r"governor is powersave.* training on one node, which is 8\d\d\d tokens",
        "use 3 of 4 idle states",
        "NUMA balancing is on",
        "NUMA node of GPU 4, 5, 6, 7",
        r"only 8 MiB.* link bandwidth, which is 4\d.* GB/s",
        "NVSHMEM",
        "mode DMA-FQ",
        "device files",
        "topology file /opt/topology.xml.* all-gather",
    ):
        assert sum(bool(re.search(wanted, text)) for text in messages) == 1, wanted
    assert len(messages) == 9


def test_the_settings_of_grace(site):
    faults = ["all:/proc/self/smaps=KernelPageSize: 4 kB", "all:/dev/nvidia-caps-imex-channels"]
    verdict = site(
        "gb200-nvl72", *faults, "all:/sys/class/dmi/id/sys_vendor=QEMU", nodes=2
    ).accept()
    text = " ".join(item["message"] for item in verdict["findings"])
    assert all(words in text for words in ("pages of 4 KiB", "no IMEX channel", "SMMU"))


def test_the_docs_list_each_machine():
    page = (ROOT / "docs/machines.md").read_text()
    assert sorted(re.findall(r"^\| `(.*?)`", page, re.M)) == sorted(NAMES)


def test_the_docs_give_each_levels_planned_time(site):
    page = (ROOT / "docs/acceptance.md").read_text()
    shown = dict(re.findall(r"^\| `([\w-]+)` \|.*\| (\d+) \|$", page.partition("## The")[0], re.M))
    machine = site("dgx-h100", nodes=16)
    plans = {level: machine.call(f"--dry-run --json --level {level}").out for level in LEVELS}
    assert shown == {
        level: str(round(json.loads(plan)["expected_s"] / 60)) for level, plan in plans.items()
    }


def test_the_docs_sample_contract_passes_h100s_and_fails_other_gpus(site):
    sample = yaml.safe_load(blocks((ROOT / "docs/limits.md").read_text(), "yaml")[0])
    assert_clean_pass(site("dgx-h100", **sample).accept())
    assert "mismatch" in {item["kind"] for item in faults_in(site("gcp-a4", **sample).accept())}


def test_the_docs_sample_limits_are_applied(site):
    sample = yaml.safe_load(blocks((ROOT / "docs/limits.md").read_text(), "yaml")[1])
    checks = site("dgx-h100", **sample).accept()["checks"]
    limits = {item["check"]: item["reference_limit"] for item in checks}
    assert (limits["matmul"], limits["all_reduce"]) == pytest.approx((0.9 * 650, 0.95 * 350))
