"""Adding the site's `kubeflow.pod_template` to the pods that we render, and checking the result."""

from typing import Any

from llmb_run.config.cluster.model import Cluster
from llmb_run.contract.errors import ProblemWithFix
from llmb_run.contract.files import Json, to_json
from llmb_run.schedulers.kubeflow.client import Kubectl, KubectlFailure, classify
from llmb_run.schedulers.kubeflow.settings import KubeflowSettings
from llmb_run.yamlfile import read_yaml


def with_site_template(
    settings: KubeflowSettings, metadata: Json, spec: Json, container: Json
) -> Json:
    """Return the pod template. `container` must already have the site's variables and resources."""
    template = settings.pod_template
    added = settings.site_container
    for in_train_job in ("env", "resources"):
        added.pop(in_train_job, None)
    site_spec = template.get("spec", {}) | {"containers": [_merged(container, added)]}
    if site_spec.get("hostNetwork"):
        # Otherwise such pods use the node's resolver, which does not know their peers' names.
        site_spec.setdefault("dnsPolicy", "ClusterFirstWithHostNet")
    return {
        "metadata": _merged(metadata, template.get("metadata", {})),
        "spec": _merged(spec, site_spec),
    }


def template_problem(cluster: Cluster, detail: str, fix: str) -> ProblemWithFix:
    """Return a problem that names the template's place in the config."""
    line = read_yaml(cluster.path)["kubeflow"].lines["pod_template"]
    return ProblemWithFix(f"{cluster.path}:{line}: kubeflow.pod_template {detail}", fix)


def server_problem(cluster: Cluster, client: Kubectl, template: Json) -> ProblemWithFix | None:
    """Ask the server whether it would accept this pod. Trainer would find out only much later.

    Returns None if it would, or if the user may not create pods and so cannot ask.
    """
    metadata = template["metadata"] | {"generateName": "llmb-"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}
    result = client.run("create", "--dry-run=server", "--filename=-", stdin=to_json(pod))
    if result.ok or classify(result) is not KubectlFailure.BAD_POD:
        return None
    detail = f"produces a pod that Kubernetes rejects: {' '.join(result.error.split())}"
    return template_problem(cluster, detail, "Correct that field.")


def _merged(ours: Any, added: Any) -> Any:
    """Merge mappings by key and concatenate lists. For a single value, the site's wins."""
    if isinstance(ours, dict):
        return ours | {name: _merged(ours.get(name), value) for name, value in added.items()}
    if isinstance(ours, list):
        return [*ours, *added]
    return added
