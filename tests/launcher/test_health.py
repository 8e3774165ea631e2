"""The health readers, on a real H100 node's sysfs and kernel log, and on a stand-in for NVML."""

import ctypes
import json
import os
import subprocess
import sys
import tarfile
import time
from datetime import datetime

import pytest

from llmb_run.checks.course import Course
from llmb_run.checks.interfaces import read_interfaces
from llmb_run.checks.node import ports, xids
from llmb_run.checks.node.gpu_health import GpuHealth
from llmb_run.checks.node.storage import measure_storage
from llmb_run.checks.node.workers import Workers
from support import ROOT, eventually, is_alive
from support.reporting import Kept


@pytest.fixture
def sysfs(test_data, tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    with tarfile.open(test_data / "data/node-health/h100-sys-class-infiniband.tar.gz") as archive:
        archive.extractall(tmp_path / "class/infiniband", filter="data")
    return tmp_path


def set_port(sysfs, adapter, **files):
    for name, text in files.items():
        (sysfs / f"class/infiniband/{adapter}/ports/1" / name.replace("__", "/")).write_text(text)


def test_a_real_nodes_ports(sysfs):
    found = ports.read_ports(sysfs)
    facts = ports.inventory_of(found)
    # The ninth port, a bond of 200 Gb/s Ethernet, is not a rail.
    assert (facts["ports up"], facts["total port rate (Gb/s)"]) == (8, 3200)
    assert facts["port firmware"] == "28.41.1000"
    session = Kept()
    ports.flag_states(found, session)
    assert session.flagged == [("warn", "port_errors")]
    assert "mlx5_1: link_downed is saturated at 255" in session.findings[0].message


@pytest.mark.parametrize(
    ("choice", "count"),
    [("mlx5", 9), ("=mlx5_0:1,mlx5_1:2", 1), ("^mlx5_bond,mlx5_9", 7), ("=mlx5", 0), ("^=mlx5", 9)],
)
def test_the_ports_are_those_that_nccl_is_given(sysfs, monkeypatch, choice, count):
    monkeypatch.setenv("NCCL_IB_HCA", choice)
    assert len(ports.read_ports(sysfs)) == count


def test_ports_that_are_down_slow_or_flapping(sysfs, monkeypatch):
    before = ports.read_ports(sysfs)
    set_port(sysfs, "mlx5_4", state="1: DOWN\n", phys_state="2: Polling\n")
    set_port(sysfs, "mlx5_5", state="2: INIT\n")
    set_port(sysfs, "mlx5_6", rate="200 Gb/sec (4X HDR)\n", counters__symbol_error="12\n")
    set_port(sysfs, "mlx5_7", counters__link_downed="2\n")
    after = ports.read_ports(sysfs)
    facts = ports.inventory_of(after)
    assert (facts["ports up"], facts["total port rate (Gb/s)"]) == (6, 2200)
    assert "mlx5_4 DOWN, mlx5_5 INIT, mlx5_6 200 Gb/s" in facts["ports"]

    def failed():
        session = Kept()
        ports.flag_states(ports.read_ports(sysfs), session)
        ports.flag_new_errors(ports.new_errors(before, after), session)
        return [item.message.split(":")[0] for item in session.findings if item.severity == "fail"]

    assert ports.new_errors(before, after)["mlx5_6"] == {"symbol_error": 12}
    # A port with no link may have no cable by design, unless the site has named it.
    assert failed() == ["n1 mlx5_5", "n1 mlx5_7"]
    monkeypatch.setenv("NCCL_IB_HCA", "=mlx5_4,mlx5_0")
    assert failed() == ["n1 mlx5_4", "n1 mlx5_7"]


@pytest.mark.parametrize(
    ("adapters", "expected"),
    [(1, {0: 1, 2: 1}), (2, {0: 1, 1: 1, 2: 1, 3: 1}), (4, {0: 2, 1: 2, 2: 2, 3: 2}), (0, {})],
)
def test_each_rail_is_a_gpu_with_its_nearest_ports(tmp_path, monkeypatch, adapters, expected):
    """Two PCIe switches, each with two GPUs and this many adapters."""
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    (tmp_path / "bus/pci/devices").mkdir(parents=True)
    addresses = [f"0000:{gpu}b:00.0" for gpu in range(4)]
    for gpu, address in enumerate(addresses):
        (tmp_path / "bus/pci/devices" / address).symlink_to(
            tmp_path / f"devices/{gpu // 2}/{address}"
        )
    for number in range(2 * adapters):
        adapter = tmp_path / f"class/infiniband/mlx5_{number}"
        (adapter / "ports/1").mkdir(parents=True)
        (adapter / "ports/1/state").write_text("4: ACTIVE\n")
        (adapter / "device").symlink_to(tmp_path / f"devices/{number // adapters}/nic{number}")
    rails = ports.rails_of(addresses, ports.read_ports(tmp_path), tmp_path)
    assert {gpu: len(near) for gpu, near in rails.items()} == expected
    assert all(port.pci_path.parent.name == str(gpu // 2) for gpu in rails for port in rails[gpu])


@pytest.mark.parametrize(("hour", "severity"), [(17, "fail"), (23, "warn")])
def test_a_real_xid(test_data, hour, severity):
    log = (test_data / "data/node-health/dmesg-with-xid-119.log").read_text()
    log += "[Sun Feb 23 16:31:00 2025] NVRM: Xid (PCI:0000:1b:00): 31, pid=1, an application's\n"
    session = Kept()
    xids.flag_xids(log, {"0000:9b:00.0": "cuda:4"}, datetime(2025, 2, 23, hour), session)
    assert session.flagged == [(severity, "xid")]
    assert session.findings[0].message == "n1 cuda:4: Xid 119 at 2025-02-23 16:30:13, 5 in total."


def test_an_xid_early_in_a_long_burn_in_fails():
    session = Kept()
    log = "[Mon Mar  2 11:00:00 2026] NVRM: Xid (PCI:0000:1b:00): 74, pid=1, NVLink: fatal error\n"
    xids.flag_xids(
        log, {"0000:1b:00.0": "cuda:0"}, began=datetime(2026, 3, 2, 10), reporter=session
    )
    assert session.flagged == [("fail", "xid")]


def test_a_transfers_course_shows_a_stall_that_its_mean_hides():
    arrivals = [n / 100 for n in range(1001) if not 400 < n < 500]
    course = Course.of(arrivals, 10**7)
    assert (course.rate, course.best) == pytest.approx((0.901, 1), rel=0.001)
    assert course.worst == pytest.approx(0.01) and len(course.values) == 40
    assert [index for index, rate in enumerate(course.values) if rate < 0.5] == [16, 17, 18, 19]
    assert (
        min(Course.of([*arrivals, *(10 + n / 100 for n in range(1, 60_000))], 10**7).values) < 0.1
    )


@pytest.mark.program("ip")
def test_interfaces_are_read_as_ip_reads_them():
    listed = json.loads(subprocess.check_output(["ip", "-json", "-s", "-s", "link"]))
    by_name = {item["ifname"]: item for item in listed}
    for own in read_interfaces():
        theirs = by_name[own.name]
        assert (own.address, own.mtu) == (theirs["address"], theirs["mtu"])
        assert own.counters["carrier changes"] == theirs["stats64"]["tx"]["carrier_changes"]
    assert "lo" not in {item.name for item in read_interfaces()}


def test_a_kernel_log_that_cannot_be_read_is_listed(tmp_path, monkeypatch):
    refusal = "dmesg: read kernel buffer failed: Operation not permitted"
    (tmp_path / "dmesg").write_text(f"#!/bin/sh\necho '{refusal}' >&2; exit 1\n")
    (tmp_path / "dmesg").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    session = Kept()
    xids.check_kernel_log({}, datetime.now(), session)
    assert session.unread == {"Xids": refusal}


@pytest.fixture(scope="module")
def nvml_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/nvml.c"], check=True
    )
    return ctypes.CDLL(library)


@pytest.fixture
def watch(nvml_library, monkeypatch):
    """Return a function that tests two GPUs, the second with these values idle and under load."""
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlLib", nvml_library)
    monkeypatch.setattr("llmb_run.checks.node.gpu_health._SAMPLE_INTERVAL_S", 0.005)

    def run(before=(), under_load=()):
        session = Kept()
        for name, value in dict(before).items():
            monkeypatch.setenv(f"FAKE_NVML_1_{name}", str(value))
        health = GpuHealth({"cuda:0": "GPU-0", "cuda:1": "GPU-1"}, session)
        with health.watching() as session.conditions:
            for name, value in dict(under_load).items():
                monkeypatch.setenv(f"FAKE_NVML_1_{name}", str(value))
            time.sleep(0.1)
        session.inventory = health.inventory("cuda:1")
        health.report()
        assert all("cuda:1" in finding.message for finding in session.findings)
        return session

    return run


@pytest.mark.program("gcc")
def test_a_healthy_gpu(watch):
    session = watch()
    assert (session.findings, session.unread) == ([], {})
    assert session.conditions["cuda:1"] == {
        "SM clock": "1755 MHz",
        "temperature": "64 °C",
        "power": "690 W",
        "throttled by": "power cap",
        "new errors": "none",
    }
    assert session.inventory == {
        "driver": "580.65.06",
        "VBIOS": "96.00.99.00.01",
        "ECC": "on",
        "power limit (W)": 700,
        "NVLinks up": 18,
        "PCIe generation": 5,
        "PCIe lanes": 16,
    }


@pytest.mark.program("gcc")
@pytest.mark.parametrize(
    ("before", "under_load", "flagged"),
    [
        ({"UNCORRECTED": 1}, {}, ("fail", "ecc")),
        ({}, {"CORRECTED": 17_657}, ("warn", "gpu_errors")),
        ({}, {"REPLAYS": 500}, ("warn", "gpu_errors")),
        ({}, {"LINK_ERRORS": 1}, ("warn", "gpu_errors")),
        ({"REMAP_PENDING": 1}, {}, ("fail", "remapped_rows")),
        ({"REMAP_FAILED": 1}, {}, ("fail", "remapped_rows")),
        ({"ROWS": 11}, {}, ("warn", "remapped_rows")),
        ({"LANES": 8}, {}, ("warn", "pcie")),
        ({}, {"LINKS": 17}, ("fail", "nvlink")),
        ({"REASONS": 0x40}, {}, ("fail", "throttling")),
        ({"REASONS": 0x24}, {}, ("warn", "throttling")),
    ],
)
def test_a_gpus_faults(watch, before, under_load, flagged):
    assert watch(before, under_load).flagged == [flagged]


@pytest.mark.program("gcc")
def test_conditions_are_those_of_the_same_seconds(watch):
    session = watch({"GENERATION": 1}, {"GENERATION": 5, "TEMPERATURE": 91, "CORRECTED": 4})
    assert session.inventory["PCIe generation"] == 5
    assert session.conditions["cuda:1"]["temperature"] == "91 °C"
    assert session.conditions["cuda:1"]["new errors"] == "4 corrected ECC errors"
    assert session.conditions["cuda:0"]["new errors"] == "none"


@pytest.mark.program("gcc")
def test_what_nvml_does_not_give_is_never_taken_for_healthy(watch, monkeypatch):
    assert watch({"UNCORRECTED": -3}).unread == {"uncorrected ECC errors": "NVML: Not Supported"}
    assert ("fail", "gpu_lost") in watch({}, {"ALL": -15}).flagged
    monkeypatch.setenv("FAKE_NVML_NO_DRIVER", "1")
    assert watch().unread == {"GPU health": "NVML: Driver Not Loaded"}
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert "nvidia-ml-py" in watch().unread["GPU health"]


def test_storage_is_measured_and_leaves_nothing(tmp_path):
    session = Kept()
    measure_storage(tmp_path, 8, session)
    assert [item.name for item in session.measurements] == ["storage_write", "storage_read"]
    assert session.findings == [] and list(tmp_path.iterdir()) == []
    measure_storage(tmp_path / "unmounted", 8, session)
    assert session.flagged == [("fail", "storage_errors")]


class Device:
    def __init__(self, fault):
        self.fault = fault

    def pid(self):
        return os.getpid()

    def load(self):
        if self.fault == "hangs":
            time.sleep(60)
        if self.fault == "crashes":
            os._exit(1)
        if self.fault == "raises":
            raise RuntimeError("CUDA error: uncorrectable ECC error\nmore")
        return 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_device_that_hangs_or_crashes_takes_no_other_along():
    faults = ("hangs", "crashes", "raises", "none")
    with Workers({fault: lambda fault=fault: Device(fault) for fault in faults}) as workers:
        pids = workers.run(Device.pid, within_s=60)
        assert workers.run(Device.load, within_s=3) == {"none": 1}
        assert list(workers.run(Device.pid, within_s=60)) == ["none"]
        assert workers.lost == {
            "hangs": "the load timed out after 3 s",
            "crashes": "the load failed: its process died",
            "raises": "the load failed: RuntimeError: CUDA error: uncorrectable ECC error",
        }
    eventually(lambda: not any(map(is_alive, pids.values())), 10)
