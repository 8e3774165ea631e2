"""Reading a pod's status."""

from datetime import datetime

from llmb_run.contract.files import Json
from llmb_run.schedulers.kubeflow.names import CONTAINER
from llmb_run.schedulers.kubeflow.pod import exit_codes

# Termination reasons that mean the container never ran, or the kubelet lost it and its log.
_WITHOUT_LOG = ("StartError", "ContainerCannotRun", "ContainerStatusUnknown")


class Pod:
    """A pod, as the API server lists it."""

    def __init__(self, item: Json) -> None:
        self._status: Json = item.get("status", {})
        statuses = self._status.get("containerStatuses", ())
        self._container: Json = next((each for each in statuses if each["name"] == CONTAINER), {})
        self._ending: Json = self._container.get("state", {}).get("terminated", {})
        self.name: str = item["metadata"]["name"]
        self.node: str = item["spec"].get("nodeName", "no node")
        self.created_at = epoch(item["metadata"]["creationTimestamp"])
        self.grace_s = int(item["spec"].get("terminationGracePeriodSeconds", 0))
        self.is_pending: bool = self._status.get("phase", "Pending") == "Pending"
        self.is_being_deleted = "deletionTimestamp" in item["metadata"]
        self.exit_code: int | None = self._ending.get("exitCode")
        # The image with its digest, once it has been pulled.
        self.image_id: str | None = self._container.get("imageID") or None

    @property
    def is_replaced(self) -> bool:
        """Whether it ended before the job began, in a way that makes Kubernetes replace it."""
        was_rejected = (
            self._status.get("phase") == "Failed"
            and self._status.get("reason") not in (None, "DeadlineExceeded")
            and not self._container
        )
        return was_rejected or self.exit_code == exit_codes.REPLACEABLE

    @property
    def has_failed(self) -> bool:
        """Whether it has failed permanently. Pods deleted by suspending a job have not failed."""
        failed = self._status.get("phase") == "Failed"
        return failed and not self.is_replaced and not self.is_being_deleted

    @property
    def has_log(self) -> bool:
        """Whether its container has run, and the kubelet should have what it printed."""
        if self._ending:
            return self._ending.get("reason") not in _WITHOUT_LOG
        return self._status.get("phase") in ("Running", "Succeeded")

    @property
    def started_at(self) -> float | None:
        """When its container started, which is after the image was pulled."""
        state = self._ending or self._container.get("state", {}).get("running", {})
        timestamp = state.get("startedAt") or self._status.get("startTime")
        return epoch(timestamp) if timestamp and self.has_log else None

    @property
    def ended_at(self) -> float:
        """When its container ended. If that is unknown, the start or creation time."""
        timestamp = self._ending.get("finishedAt")
        return epoch(timestamp) if timestamp else self.started_at or self.created_at

    @property
    def reasons(self) -> list[str]:
        """Why the pod or its containers are waiting or have ended, then why it is unscheduled."""
        return [item["reason"] for item in self._explanations()]

    @property
    def problem(self) -> str:
        """What Kubernetes reports about the pod besides an exit code, on one line."""
        plain = ("Completed", "Error", "ContainerCreating", "PodInitializing")
        texts = [
            f"{item['reason']}: {item['message']}" if item.get("message") else item["reason"]
            for item in self._explanations()
            if item["reason"] not in plain
        ]
        texts += [
            f"its init container {container['name']} ended with exit status {code}"
            for container in self._status.get("initContainerStatuses", ())
            if (code := container["state"].get("terminated", {}).get("exitCode"))
            and not self.has_log
        ]
        return " ".join("; ".join(texts).split())

    def _explanations(self) -> list[Json]:
        status = self._status
        init_containers = () if self.has_log else status.get("initContainerStatuses", ())
        items = [
            status,
            *(
                state
                for container in [*init_containers, self._container]
                for state in container.get("state", {}).values()
            ),
            *(
                condition
                for condition in status.get("conditions", ())
                if condition["type"] in ("PodScheduled", "DisruptionTarget")
            ),
        ]
        return [item for item in items if item.get("reason")]


def epoch(timestamp: str) -> float:
    """Convert a Kubernetes timestamp to seconds since the epoch."""
    return datetime.fromisoformat(timestamp.replace("Z", "+00:00")).timestamp()
