"""Finds the Xid errors that NVIDIA's driver has written to the kernel log."""

import os
import re
import subprocess
from collections.abc import Mapping
from datetime import datetime, timedelta

from llmb_run.contract.records.measurement import UNREAD, Reporter

# Other Xids are caused by applications, or report something that the GPU has corrected.
_RESET = "Reset the GPU, and replace it if the error happens again."
_ACTIONS = {
    **dict.fromkeys((48, 56, 57, 58, 62, 64, 65, 68, 69, 73, 74, 80, 81), _RESET),
    **dict.fromkeys((95, 109, 110, 119, 120, 140), _RESET),
    79: "The GPU has fallen off the bus. Reboot the node, and reseat the GPU.",
}
_RECENT = timedelta(hours=2)
_LINE = re.compile(r"^\[(\w{3} \w{3} +\d+ [\d:]+ \d{4})\].*NVRM: Xid \(PCI:([\w:]+)\): (\d+)", re.M)


def check_kernel_log(devices: Mapping[str, str], began: datetime, reporter: Reporter) -> None:
    """Report the log's Xids, or that it is unreadable. `devices` maps PCI addresses to names."""
    try:
        log = subprocess.run(
            ["dmesg", "--ctime"],
            env=os.environ | {"LC_ALL": "C"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
            check=True,
        ).stdout
    except subprocess.CalledProcessError as error:
        reporter.note(UNREAD, {"Xids": error.stderr.strip() or "dmesg failed"})
    except (OSError, subprocess.TimeoutExpired) as error:
        reporter.note(UNREAD, {"Xids": error})
    else:
        flag_xids(log, devices, began, reporter)


def flag_xids(log: str, devices: Mapping[str, str], began: datetime, reporter: Reporter) -> None:
    """Fail Xids from the test or just before it. Warn of older ones, which may have been fixed."""
    times: dict[tuple[str, int], list[datetime]] = {}
    for stamp, address, code in _LINE.findall(log):
        if int(code) in _ACTIONS:
            moment = datetime.strptime(stamp, "%a %b %d %H:%M:%S %Y")
            times.setdefault((address, int(code)), []).append(moment)
    for (address, code), moments in times.items():
        # The log omits the PCI function number.
        device = devices.get(f"{address.lower()}.0", f"GPU {address}")
        reporter.flag(
            "xid",
            f"{reporter.node} {device}: Xid {code} at {max(moments)}, {len(moments)} in total.",
            severity="fail" if began - max(moments) < _RECENT else "warn",
            part="device",
            action=_ACTIONS[code],
        )
