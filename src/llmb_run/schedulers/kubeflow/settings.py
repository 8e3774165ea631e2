"""The config's `kubeflow` section."""

from typing import Annotated, Any, cast

from pydantic import AfterValidator, BeforeValidator

from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.schedulers import SchedulerSettings
from llmb_run.config.models import Location, matching
from llmb_run.config.resources import positive_duration
from llmb_run.contract.files import Json
from llmb_run.schedulers.kubeflow.names import Annotations, Labels

_Cores = Annotated[str, matching(r"\d+(\.\d+|m)?", "must be a number of cores, such as 8 or 500m")]
_Size = Annotated[
    str, matching(r"\d+(\.\d+)?[MGT]i?", "must be a size as Kubernetes writes it, such as 40Gi")
]


def _pod_template(value: Any) -> Any:
    # Imported here, since its models are slow to define and most configs have no template.
    from llmb_run.schedulers.kubeflow.pod_template import read_pod_template

    return read_pod_template(value)


class KubeflowSettings(SchedulerSettings):
    """The `kubeflow` section: the server, the image and the pods."""

    free_form_keys = ("secret", "labels", "annotations", "pod_template")

    image: str | None = None
    namespace: str | None = None
    client: str | None = None
    kubeconfig: Location | None = None
    context: str | None = None
    cpu: _Cores = "8"
    memory: _Size = "40Gi"
    shared_memory: _Size = "16Gi"
    gpu_resource: str | None = None
    secret: str | None = None
    volume_claim: str | None = None
    python: str = "python3"
    start_timeout: Annotated[str, AfterValidator(positive_duration)] = "24h"
    labels: Labels = {}
    annotations: Annotations = {}
    pod_template: Annotated[dict[str, Any], BeforeValidator(_pod_template)] = {}

    @property
    def site_container(self) -> Json:
        """What the pod template adds to the ranks' container."""
        [container] = self.pod_template.get("spec", {}).get("containers") or [{}]
        return dict(container)

    def job_image(self) -> str | None:
        return self.image

    def has_volume(self) -> bool:
        return bool(self.volume_claim)


def settings_of(cluster: Cluster) -> KubeflowSettings:
    """Return the config's `kubeflow` section, or the defaults if it has none."""
    return cast(KubeflowSettings, cluster.config.section("kubeflow"))
