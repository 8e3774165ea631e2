"""Reading `kubeflow.pod_template`, a Kubernetes PodTemplateSpec that is added to every pod.

The models check the fields that sites commonly set, because Trainer accepts most wrong values and
then never creates a pod. Each value is then converted to its Kubernetes type: our YAML reader
returns only text, and Kubernetes rejects text where it expects a number or a boolean.
"""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, ValidationError, model_validator
from pydantic_core import InitErrorDetails, PydanticCustomError

from llmb_run.config.models import Model, matching, variable_name
from llmb_run.contract.errors import suggest
from llmb_run.contract.files import Json
from llmb_run.contract.secrets.masking import holds_secret
from llmb_run.contract.text import parse_boolean
from llmb_run.schedulers.kubeflow import names

# Each of these names has the same type wherever it occurs in a pod.
_INTEGERS = {
    *("containerPort", "defaultMode", "expirationSeconds", "failureThreshold", "fsGroup"),
    *("hostPort", "initialDelaySeconds", "lun", "maxExpirationSeconds", "maxSkew", "minDomains"),
    *("mode", "partition", "periodSeconds", "priority", "runAsGroup", "runAsUser", "seconds"),
    *("successThreshold", "supplementalGroups", "terminationGracePeriodSeconds"),
    *("timeoutSeconds", "tolerationSeconds", "weight", "exitCodes"),
}
_BOOLEANS = {
    *("allowPrivilegeEscalation", "automountServiceAccountToken", "chapAuthDiscovery"),
    *("chapAuthSession", "enableServiceLinks", "hostIPC", "hostNetwork", "hostPID", "hostProcess"),
    *("hostUsers", "optional", "privileged", "readOnly", "readOnlyRootFilesystem", "runAsNonRoot"),
    *("setHostnameAsFQDN", "shareProcessNamespace", "sslEnabled", "stdin", "stdinOnce", "tty"),
}
# The keys of these mappings are the user's, and their values are text.
_TEXT_MAPS = {
    *("annotations", "labels", "limits", "matchLabels", "nodeSelector", "options", "overhead"),
    *("requests", "userAnnotations", "volumeAttributes"),
}
_SET_BY_US = "is set by llmb-run. Remove it"
_TAKEN = "is taken by llmb-run. Choose another"

_Place = tuple[str | int, ...]
# Mappings whose content is left for the server to check.
_Block = dict[str, Any] | None
_Blocks = list[dict[str, Any]]


def read_pod_template(value: Any) -> Json:
    """Check the template, and return it with Kubernetes' types. Raises ValidationError."""
    _PodTemplate.model_validate(value)
    template: Json = _typed(value, ())
    return template


def _error(place: _Place, reason: str) -> ValidationError:
    """Return an error for a field below the current one, so that the message names its line."""
    kind = PydanticCustomError("pod_template", "{reason}", {"reason": reason})
    details = InitErrorDetails(type=kind, loc=place, input=None)
    return ValidationError.from_exception_data("pod_template", [details])


def _typed(value: Any, place: _Place) -> Any:
    """Convert any part of a pod to Kubernetes' types, which follow from its fields' names."""
    fields = [part for part in place if isinstance(part, str)]
    if isinstance(value, list):
        return [_typed(item, (*place, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        name = fields[-2] if fields[-1] == "values" else fields[-1]
        return _scalar(_text(value, place), name, place)
    if fields and fields[-1] in _TEXT_MAPS:
        return {
            key: "" if item is None else _text(item, (*place, key)) for key, item in value.items()
        }
    return {key: _typed(item, (*place, key)) for key, item in value.items() if item is not None}


def _text(value: Any, place: _Place) -> str:
    if not isinstance(value, str):
        raise _error(place, "must be one value. Put quotes around text with brackets or braces")
    return value


def _scalar(text: str, name: str, place: _Place) -> str | int | bool:
    if name in _BOOLEANS:
        if (boolean := parse_boolean(text)) is None:
            raise _error(place, "must be true or false")
        return boolean
    if name in ("mode", "defaultMode") and re.fullmatch(r"0o?[0-7]+", text):
        return int(text, 8)
    # A port may also be given by its name.
    if name in (*_INTEGERS, "port") and re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if name in _INTEGERS:
        raise _error(place, "must be a whole number")
    return text


def _resource_name(name: str) -> str:
    if name in ("cpu", "memory"):
        raise ValueError(f"is set by llmb-run. Use kubeflow.{name}")
    return name


def _volume(volume: Json) -> Json:
    given = [key for key, value in volume.items() if value is not None]
    if not isinstance(volume.get("name"), str) or len(given) != 2:
        raise ValueError("needs a `name` and one source, such as `emptyDir: {}`")
    if volume["name"] in names.OWN_MOUNTS:
        raise _error(("name",), _TAKEN)
    return volume


_Amounts = dict[
    Annotated[names.QualifiedName, AfterValidator(_resource_name)],
    Annotated[
        str,
        matching(r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE])?", "must be an amount such as 1 or 512Mi"),
    ],
]
_ONLY_OUR_CONTAINER = matching(
    names.CONTAINER,
    f"must be `{names.CONTAINER}`. Another container would keep the pod from ending: put it under "
    "initContainers, with `restartPolicy: Always`",
)


class _PodPart(Model):
    """A part of the template. An unknown key is an error, and the message gives its full path."""

    # The fields that a site may not set here, each with the reason.
    refused: ClassVar[dict[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_keys_only(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known = cls.model_fields
        for key, value in data.items():
            if key not in known and key not in cls.refused:
                hint = suggest(key, [*known, *cls.refused]) or f" Known here: {', '.join(known)}."
                raise _error((key,), f"is unknown.{hint}")
            if key in cls.refused and value is not None:
                raise _error((key,), cls.refused[key])
        return {key: value for key, value in data.items() if value is not None}


class _Toleration(_PodPart):
    key: str = ""
    value: str = ""
    operator: Literal["Equal", "Exists", "Lt", "Gt", ""] = ""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute", ""] = ""
    tolerationSeconds: str = ""

    @model_validator(mode="after")
    def _fits_its_operator(self) -> "_Toleration":
        if self.operator == "Exists" and self.value:
            raise _error(("value",), "cannot be combined with `operator: Exists`. Remove one")
        if self.operator != "Exists" and not self.key:
            raise ValueError("needs a `key`, or `operator: Exists` for every taint")
        return self


class _EnvVar(_PodPart):
    name: Annotated[str, AfterValidator(variable_name)]
    value: str | None = None
    valueFrom: _Block = None

    @model_validator(mode="after")
    def _is_not_secret(self) -> "_EnvVar":
        if self.value is not None and holds_secret(self.name, self.value):
            fix = "Use valueFrom, or set it under `environment`"
            raise _error(("value",), f"is a secret, which would be stored. {fix}")
        return self


class _VolumeMount(_PodPart):
    name: str
    mountPath: str
    readOnly: str = ""
    subPath: str = ""
    subPathExpr: str = ""
    mountPropagation: str = ""
    recursiveReadOnly: str = ""


class _SecurityContext(_PodPart):
    runAsUser: str = ""
    runAsGroup: str = ""
    runAsNonRoot: str = ""
    appArmorProfile: _Block = None
    seLinuxOptions: _Block = None
    seccompProfile: _Block = None
    windowsOptions: _Block = None


class _PodSecurity(_SecurityContext):
    fsGroup: str = ""
    fsGroupChangePolicy: str = ""
    seLinuxChangePolicy: str = ""
    supplementalGroupsPolicy: str = ""
    supplementalGroups: list[str] = []
    sysctls: _Blocks = []


class _Capabilities(_PodPart):
    add: list[str] = []
    drop: list[str] = []


class _ContainerSecurity(_SecurityContext):
    allowPrivilegeEscalation: str = ""
    privileged: str = ""
    procMount: str = ""
    readOnlyRootFilesystem: str = ""
    capabilities: _Capabilities | None = None


class _ContainerResources(_PodPart):
    limits: _Amounts = {}
    requests: _Amounts = {}
    claims: _Blocks = []


class _AnyContainer(_PodPart):
    imagePullPolicy: Literal["Always", "IfNotPresent", "Never"] | None = None
    securityContext: _ContainerSecurity | None = None
    volumeMounts: list[_VolumeMount] = []
    env: list[_EnvVar] = []
    envFrom: _Blocks = []
    ports: _Blocks = []
    volumeDevices: _Blocks = []
    workingDir: str = ""
    terminationMessagePath: str = ""
    terminationMessagePolicy: str = ""
    lifecycle: _Block = None


class _MainContainer(_AnyContainer):
    refused = {
        "image": "is set by llmb-run. Use kubeflow.image",
        **dict.fromkeys(("command", "args", "readinessProbe", "restartPolicy"), _SET_BY_US),
    }
    name: Annotated[str, _ONLY_OUR_CONTAINER] = names.CONTAINER
    resources: _ContainerResources | None = None


class _InitContainer(_AnyContainer):
    name: str
    image: str
    restartPolicy: str = ""
    stdin: str = ""
    stdinOnce: str = ""
    tty: str = ""
    command: list[str] = []
    args: list[str] = []
    resources: _Block = None
    livenessProbe: _Block = None
    readinessProbe: _Block = None
    startupProbe: _Block = None
    resizePolicy: _Blocks = []
    restartPolicyRules: _Blocks = []


class _Affinity(_PodPart):
    nodeAffinity: _Block = None
    podAffinity: _Block = None
    podAntiAffinity: _Block = None


class _PullSecret(_PodPart):
    name: str


class _PodSpec(_PodPart):
    refused = {
        **dict.fromkeys(("restartPolicy", "hostname", "subdomain"), _SET_BY_US),
        "activeDeadlineSeconds": "is set by llmb-run. Use resources.time_limit",
        "terminationGracePeriodSeconds": "is set by llmb-run. Use resources.stop_grace_s",
        "resources": "belongs to the container. Move it under `containers:`",
    }
    tolerations: list[_Toleration] = []
    nodeSelector: dict[names.QualifiedName, names.LabelValue] = {}
    affinity: _Affinity | None = None
    imagePullSecrets: list[_PullSecret] = []
    securityContext: _PodSecurity | None = None
    containers: list[_MainContainer] = []
    initContainers: list[_InitContainer] = []
    volumes: list[Annotated[dict[str, Any], AfterValidator(_volume)]] = []
    dnsPolicy: Literal["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"] | None = None
    hostIPC: str = ""
    hostNetwork: str = ""
    hostPID: str = ""
    hostUsers: str = ""
    shareProcessNamespace: str = ""
    nodeName: str = ""
    schedulerName: str = ""
    runtimeClassName: str = ""
    priority: str = ""
    priorityClassName: str = ""
    preemptionPolicy: str = ""
    serviceAccountName: str = ""
    automountServiceAccountToken: str = ""
    enableServiceLinks: str = ""
    serviceAccount: str = ""
    setHostnameAsFQDN: str = ""
    dnsConfig: _Block = None
    os: _Block = None
    overhead: _Block = None
    schedulingGroup: _Block = None
    hostAliases: _Blocks = []
    resourceClaims: _Blocks = []
    topologySpreadConstraints: _Blocks = []
    readinessGates: _Blocks = []
    schedulingGates: _Blocks = []

    @model_validator(mode="after")
    def _fits_our_pod(self) -> "_PodSpec":
        if len(self.containers) > 1:
            raise _error(("containers", 1), f"may only have one entry, for `{names.CONTAINER}`")
        volumes = {volume["name"] for volume in self.volumes} | names.OWN_MOUNTS.keys()
        for group in ("containers", "initContainers"):
            for number, container in enumerate(getattr(self, group)):
                for index, mount in enumerate(container.volumeMounts):
                    place = (group, number, "volumeMounts", index)
                    if mount.name not in volumes:
                        reason = "is not a known volume. Add it under spec.volumes"
                        raise _error((*place, "name"), reason)
                    is_ours = mount.mountPath.rstrip("/") in names.OWN_MOUNTS.values()
                    if is_ours and group == "containers":
                        raise _error((*place, "mountPath"), _TAKEN)
        return self


class _PodMetadata(_PodPart):
    labels: names.Labels = {}
    annotations: names.Annotations = {}


class _PodTemplate(_PodPart):
    metadata: _PodMetadata | None = None
    spec: _PodSpec | None = None
