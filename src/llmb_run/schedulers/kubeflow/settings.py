"""The config's `kubeflow` section."""

from typing import Annotated, Any, cast

from pydantic import AfterValidator, BeforeValidator, Field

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

    image: str | None = Field(
        default=None, description="The image of every workload that names none."
    )
    namespace: str | None = Field(default=None, description="Default: the current namespace.")
    client: str | None = Field(
        default=None, description="Default: `kubectl`, or `oc` if only that is installed."
    )
    kubeconfig: Location | None = Field(default=None, description="Default: the client's own.")
    context: str | None = Field(default=None, description="Default: the current context.")
    cpu: _Cores = Field(default="8", description="Cores per pod.")
    memory: _Size = Field(default="40Gi", description="Memory per pod.")
    shared_memory: _Size = Field(default="16Gi", description="Shared memory per pod.")
    gpu_resource: str | None = Field(
        default=None, description="Default: `nvidia.com/gpu` or `amd.com/gpu`."
    )
    secret: str | None = Field(
        default=None,
        description="Your own Secret, with `HF_TOKEN` and all that `secrets` lists. Default: a "
        "new one for each job.",
    )
    volume_claim: str | None = Field(
        default=None,
        description="A ReadWriteMany claim, mounted at `/llmb-volume`. Checkpoints, saved models "
        "and traces need it.",
    )
    python: str = Field(default="python3", description="The image's Python.")
    start_timeout: Annotated[str, AfterValidator(positive_duration)] = Field(
        default="24h", description="How long a pod waits for the job's other pods."
    )
    labels: Labels = Field(
        default={}, description="The TrainJob's labels, such as Kueue's queue name."
    )
    annotations: Annotations = Field(default={}, description="The TrainJob's annotations.")
    pod_template: Annotated[dict[str, Any], BeforeValidator(_pod_template)] = Field(
        default={},
        description="A pod template that is merged into every pod, whose container is named "
        "`node`.",
    )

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
