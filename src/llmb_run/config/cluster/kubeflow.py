"""The config's `kubeflow` section."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from llmb_run.config.cluster.pod_template import read_annotations, read_labels, read_pod_template
from llmb_run.config.models import Location, Model
from llmb_run.config.resources import seconds


def _cores(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+|m)?", text):
        raise ValueError("must be a number of cores, such as 8 or 500m")
    return text


def _quantity(text: str) -> str:
    if not re.fullmatch(r"\d+(\.\d+)?[MGT]i?", text):
        raise ValueError("must be a size as Kubernetes writes it, such as 40Gi")
    return text


def _duration(text: str) -> str:
    if seconds(text) == 0:
        raise ValueError("must be longer than zero")
    return text


class KubeflowSettings(Model):
    """The `kubeflow` section: the server, the image and the pods."""

    image: str | None = None
    namespace: str | None = None
    client: str | None = None
    kubeconfig: Location | None = None
    context: str | None = None
    cpu: Annotated[str, AfterValidator(_cores)] = "8"
    memory: Annotated[str, AfterValidator(_quantity)] = "40Gi"
    shared_memory: Annotated[str, AfterValidator(_quantity)] = "16Gi"
    gpu_resource: str | None = None
    secret: str | None = None
    volume_claim: str | None = None
    python: str = "python3"
    start_timeout: Annotated[str, AfterValidator(_duration)] = "24h"
    labels: Annotated[dict[str, str], BeforeValidator(read_labels)] = {}
    annotations: Annotated[dict[str, str], BeforeValidator(read_annotations)] = {}
    pod_template: Annotated[dict[str, Any], BeforeValidator(read_pod_template)] = {}
