"""The names that llmb-run uses in a pod, and Kubernetes' rules for labels and annotations."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from llmb_run.config.cluster.schedulers import POD_VOLUME
from llmb_run.config.models import matching
from llmb_run.contract.secrets.forms import without_secret_forms

CONTAINER = "node"
# The volumes that llmb-run may add to a pod, and where they are mounted.
OWN_MOUNTS = {
    "files": "/llmb",
    "shared-memory": "/dev/shm",
    "work": POD_VOLUME,
    "ssh-key": "/llmb-ssh",
}

_LABEL_TEXT = r"[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?"
_OWN_LABELS = re.compile(r"app\.kubernetes\.io/managed-by|jobset\.sigs\.k8s\.io/.*")


def _empty_if_null(value: Any) -> Any:
    return "" if value is None else value


def _no_secret(text: str) -> str:
    if without_secret_forms(text) != text:
        raise ValueError("contains a secret, which would be stored. Remove it")
    return text


def _not_our_label(name: str) -> str:
    if _OWN_LABELS.fullmatch(name):
        raise ValueError("is how llmb-run finds its pods. Remove it")
    return name


QualifiedName = Annotated[
    str,
    matching(
        rf"([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?{_LABEL_TEXT}",
        "is not a valid name. Write one such as `example.org/name`",
    ),
]
_Text = Annotated[str, BeforeValidator(_empty_if_null), AfterValidator(_no_secret)]
LabelValue = Annotated[
    _Text, matching(f"({_LABEL_TEXT})?", "must be up to 63 letters, digits, `-`, `_` and `.`")
]
Labels = dict[Annotated[QualifiedName, AfterValidator(_not_our_label)], LabelValue]
Annotations = dict[QualifiedName, _Text]
