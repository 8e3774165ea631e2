"""A pod's first process: it waits for the job's other pods, and then runs and times the ranks.

Kubernetes cannot do this itself. Its deadlines include the queue or the image pull, and it stops
the peers of a failed pod only by deleting them, with their logs.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path

from llmb_run.contract.records.events import ECHO_PREFIX
from llmb_run.contract.records.host import node_name
from llmb_run.contract.records.spec import STOP_FILE
from llmb_run.contract.secrets.log_filter import LogFilter
from llmb_run.contract.text import as_list
from llmb_run.schedulers.kubeflow.pod import exit_codes
from llmb_run.schedulers.kubeflow.pod.peers import FirstPod, OtherPod, Peers

_TICK_S = 0.2
_KILL_AFTER_S = 5
# Enough for Kubernetes to see that MPI's workers have finished.
_HANDOVER_S = 10


class Child:
    """The supervised command. Its output, masked, goes to the pod's log and to `new_output`."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._filter = LogFilter(os.environ, as_list(options.secrets))
        self._process = subprocess.Popen(
            options.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self._lines: deque[str] = deque()
        self._copier = threading.Thread(target=self._copy_output, daemon=True)
        self._copier.start()

    def status(self) -> int | None:
        """Return the exit status as a shell reports it, or None if it is still running."""
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def new_output(self) -> list[str]:
        return [self._lines.popleft() for _ in range(len(self._lines))]

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def end(self) -> None:
        """Stop it if it still runs. Whatever survives this ends with the container."""
        self.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_KILL_AFTER_S)
        self._signal(signal.SIGKILL)
        self._copier.join(1)  # a rank that is left over would keep the pipe open

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _copy_output(self) -> None:
        for line in self._process.stdout or ():
            text = self._masked(line.decode(errors="replace"))
            _log(text)
            self._lines.append(text)

    def _masked(self, line: str) -> str:
        # An echoed event is a record, whose numbers must stay. Its text is masked already.
        plain, prefix, rest = line.removesuffix("\n").partition(ECHO_PREFIX)
        try:
            end = json.JSONDecoder().raw_decode(rest)[1]
        except (ValueError, RecursionError):
            return self._filter.line(plain + prefix + rest)
        return self._filter.line(plain) + prefix + rest[:end] + self._filter.line(rest[end:])


class PodSupervisor:
    """Supervises one pod. Each method that can end the pod returns its exit code."""

    def __init__(self, options: argparse.Namespace, peers: Peers) -> None:
        self._options = options
        self._peers = peers
        self._label = f"pod {options.pod} on {node_name()}"
        self._is_being_deleted = False
        # The pods of a check have no leader, and each has its own clock.
        self._leads = options.pod == 0 and options.role != "check"
        # Only rank 0 reads it.
        self._stop_file = options.run_dir / STOP_FILE if self._leads else None
        signal.signal(signal.SIGTERM, self._on_term)

    def run(self) -> int:
        _log(f"llmb-run: {self._label} is up.")
        if self._options.role == "worker":
            return self._serve()
        if self._stop_file:
            self._stop_file.unlink(missing_ok=True)  # left on the volume by an earlier attempt
        code = self._wait_for_peers(None) or self._run_ranks()
        if self._is_being_deleted and self._options.role == "launcher":
            # Once this pod has failed, JobSet deletes the workers' Job if that is still active.
            time.sleep(_HANDOVER_S)
        return code

    def _wait_for_peers(self, server: Child | None) -> int | None:
        """Return None once all pods are up, or an exit code if this pod must give up."""
        deadline = time.monotonic() + self._options.start_timeout
        while not self._peers.all_are_up():
            if self._is_being_deleted:
                return exit_codes.REPLACEABLE
            if server and server.status() is not None:
                server.end()
                _log(f"ERROR: sshd has ended in {self._label}. MPI needs it in the image.")
                return exit_codes.CANNOT_START
            if time.monotonic() > deadline:
                _log(
                    f"ERROR: {self._label} has waited {self._options.start_timeout} s for "
                    f"{self._peers.missing()}. Raise kubeflow.start_timeout, or submit to a Kueue "
                    "queue, which admits a job's pods together."
                )
                return exit_codes.CANNOT_START
            time.sleep(_TICK_S)
        self._peers.poll([])
        return None

    def _serve(self) -> int:
        """Run an MPI worker's sshd until the launcher has ended."""
        sshd = Child(self._options)
        if code := self._wait_for_peers(sshd):
            return code
        failure = None
        while not self._peers.first_pod_has_ended and not failure:
            time.sleep(_TICK_S)
            self._peers.poll([])
            if self._is_being_deleted:
                failure = f"{self._label} was deleted"
            elif sshd.status() is not None:
                failure = f"sshd has ended in {self._label}"
        sshd.end()
        self._peers.leave(failure, self._is_being_deleted)
        # If the workers' Job failed, JobSet would delete the launcher with its log.
        return 0

    def _run_ranks(self) -> int:
        if self._leads:
            # This line separates this attempt's output from that of one that Kueue suspended.
            _log(f"llmb-run: All pods are up at {time.strftime('%Y-%m-%dT%H:%M:%S%z')}.")
        _log("llmb-run: The time limit starts now.")
        child = Child(self._options)
        interruption = self._watch(child)
        status = child.status()
        child.end()
        if status == 0:
            code = 0
        elif interruption:
            _log(f"llmb-run: {self._label} was interrupted: {interruption}")
            code = exit_codes.TIMED_OUT if interruption == "time_limit" else exit_codes.FAILED
        else:
            _log(f"llmb-run: {self._label} has failed with exit status {status}")
            code = exit_codes.FAILED
        self._peers.poll(child.new_output())
        failure = f"{self._label} {'was deleted' if self._is_being_deleted else 'has failed'}"
        self._peers.leave(failure if code else None, self._is_being_deleted)
        return code

    def _watch(self, child: Child) -> str | None:
        """Wait until the child has ended or must be ended. Return what first interrupted it."""
        limit_s = self._options.time_limit
        grace_s = self._options.stop_grace
        end_at = time.monotonic() + limit_s
        # As on Slurm, ask the ranks to stop early enough to save a checkpoint.
        stop_at = end_at - min(grace_s, limit_s // 4)
        interruption = None
        has_forwarded_term = False
        while True:
            self._peers.poll(child.new_output())
            now = time.monotonic()
            if interruption is None:
                if self._is_being_deleted:
                    interruption = "terminated"
                # Pod 0's clock, by which the ranks stop, may be a little ahead of this one.
                elif now >= stop_at - (1 if self._options.pod else 0):
                    interruption = "time_limit"
                    self._ask_ranks_to_stop(interruption)
                elif self._peers.failure:
                    # Give the ranks time to exit by themselves and report which one failed first.
                    interruption = self._peers.failure
                    end_at = min(end_at, now + grace_s)
            if self._is_being_deleted and not has_forwarded_term:
                has_forwarded_term = True
                child.terminate()
            if child.status() is not None or now >= end_at:
                return interruption
            time.sleep(_TICK_S)

    def _ask_ranks_to_stop(self, reason: str) -> None:
        if self._stop_file is None:
            return
        try:
            self._stop_file.parent.mkdir(parents=True, exist_ok=True)
            self._stop_file.write_text(f"{reason}\n")
        except OSError as error:
            _log(f"WARNING: The ranks cannot be asked to stop: {error}")

    def _on_term(self, number: int, frame: object) -> None:
        self._is_being_deleted = True


def _log(line: str) -> None:
    # Use a single write, since two threads print.
    sys.stdout.buffer.write(f"{line}\n".encode())
    sys.stdout.buffer.flush()


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run-dir", type=Path, required=True)
    for name in ("--time-limit", "--stop-grace", "--start-timeout"):
        parser.add_argument(name, type=int, required=True, help="in seconds")
    parser.add_argument("--role", choices=("ranks", "check", "launcher", "worker"), required=True)
    parser.add_argument("--pod", type=int, default=0, help="this pod's number")
    parser.add_argument("--pods", type=int, default=1, help="how many start together")
    parser.add_argument("--first-pod", default="", help="the address of pod 0")
    parser.add_argument("--port", type=int, default=0, help="where pod 0 listens")
    parser.add_argument("--secrets", default="", help="the names of secret variables")
    parser.add_argument("command", nargs="+")
    return parser.parse_args()


def _peers(options: argparse.Namespace) -> Peers:
    job = options.run_dir.name
    if options.pods == 1:
        return Peers()
    if options.pod == 0:
        return FirstPod(job, options.port, options.pods)
    max_wait_s = options.stop_grace + 2 * _KILL_AFTER_S
    return OtherPod(job, (options.first_pod, options.port), options.pod, max_wait_s)


def main() -> int:
    options = _parse_options()
    try:
        peers = _peers(options)
    except OSError as error:
        _log(
            f"ERROR: Pod 0 cannot listen on port {options.port}: {error.strerror}. Set "
            "LLMB_PEER_PORT under `environment` to a free one."
        )
        return exit_codes.CANNOT_START
    return PodSupervisor(options, peers).run()


if __name__ == "__main__":
    code = main()
    sys.stdout.flush()
    os._exit(code)  # a normal exit could wait for the thread that copies the output
