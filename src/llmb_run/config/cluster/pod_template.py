"""Reading `kubeflow.pod_template`, a Kubernetes PodTemplateSpec that is added to every pod.

Our YAML reader leaves every value as text, and Kubernetes takes no text for a number or a switch,
so each field gets its type here. The fields that sites commonly set are also checked: Trainer
accepts most wrong values, and then never creates a pod.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from llmb_run.contract.errors import suggest
from llmb_run.contract.files import Json
from llmb_run.contract.secrets.forms import without_secret_forms
from llmb_run.contract.secrets.masking import holds_secret

CONTAINER = "node"
# The volumes that a pod may have already, and where they are mounted.
OWN_MOUNTS = {
    "files": "/llmb",
    "shared-memory": "/dev/shm",
    "work": "/llmb-volume",
    "ssh-key": "/llmb-ssh",
}

# Each of these names has one type wherever it occurs in a pod.
_INTEGERS = {
    *("containerPort", "defaultMode", "expirationSeconds", "failureThreshold", "fsGroup"),
    *("hostPort", "initialDelaySeconds", "lun", "maxExpirationSeconds", "maxSkew", "minDomains"),
    *("mode", "partition", "periodSeconds", "priority", "runAsGroup", "runAsUser", "seconds"),
    *("successThreshold", "supplementalGroups", "terminationGracePeriodSeconds"),
    *("timeoutSeconds", "tolerationSeconds", "weight", "exitCodes"),
}
_SWITCHES = {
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
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_LABEL_TEXT = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_QUALIFIED_NAME = re.compile(rf"([a-z0-9]([a-z0-9.-]*[a-z0-9])?/)?{_LABEL_TEXT}", re.ASCII)
_QUANTITY = re.compile(r"\d+(\.\d+)?([KMGTPE]i|[mkMGTPE])?")
_OWN_LABELS = re.compile(r"app\.kubernetes\.io/managed-by|jobset\.sigs\.k8s\.io/.*")

Place = tuple[str | int, ...]
# Takes a value and its place, and returns the value with its types.
Reader = Callable[[Any, Place], Any]


def read_pod_template(value: Any) -> Json:
    """Return the template with Kubernetes' types. pydantic adds the line to a ValidationError."""
    template: Json = _TEMPLATE(value, ())
    spec = template.get("spec", {})
    if len(spec.get("containers", ())) > 1:
        raise _error(("spec", "containers", 1), f"may only have one entry, for `{CONTAINER}`")
    volumes = {volume["name"] for volume in spec.get("volumes", ())} | OWN_MOUNTS.keys()
    for group in ("containers", "initContainers"):
        for number, container in enumerate(spec.get(group, ())):
            for index, mount in enumerate(container.get("volumeMounts", ())):
                place = ("spec", group, number, "volumeMounts", index)
                if mount["name"] not in volumes:
                    raise _error((*place, "name"), "names no volume. Add it under spec.volumes")
                if group == "containers" and mount["mountPath"].rstrip("/") in OWN_MOUNTS.values():
                    raise _error((*place, "mountPath"), "is taken by llmb-run. Choose another")
    return template


def read_labels(value: Any, place: Place = ()) -> dict[str, str]:
    """Return labels for our objects, which must leave those by which we find them."""
    labels = _selector(value, place)
    for name in filter(_OWN_LABELS.fullmatch, labels):
        raise _error((*place, name), "is how llmb-run finds its pods. Remove it")
    return labels


def read_annotations(value: Any, place: Place = ()) -> dict[str, str]:
    """Return a mapping from Kubernetes' qualified names to any text."""
    entries = _text_map(value, place)
    for name in entries:
        if not _QUALIFIED_NAME.fullmatch(name):
            raise _error((*place, name), "is not a name such as `example.org/name`. Correct it")
        if without_secret_forms(entries[name]) != entries[name]:
            raise _error((*place, name), "holds a secret, which would be stored. Remove it")
    return entries


def _error(place: Place, reason: str) -> ValidationError:
    kind = PydanticCustomError("pod_template", "{reason}", {"reason": reason})
    details = InitErrorDetails(type=kind, loc=place, input=None)
    return ValidationError.from_exception_data("pod_template", [details])


def _mapping(value: Any, place: Place) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        raise _error(place, "must hold indented `name: value` lines")
    return value


def _text(value: Any, place: Place) -> str:
    if not isinstance(value, str):
        raise _error(place, "must be one value. Put quotes around text with brackets or braces")
    return value


def _text_map(value: Any, place: Place) -> dict[str, str]:
    return {
        name: "" if item is None else _text(item, (*place, name))
        for name, item in _mapping(value, place).items()
    }


def _selector(value: Any, place: Place) -> dict[str, str]:
    labels = read_annotations(value, place)
    for name, text in labels.items():
        if text and not re.fullmatch(_LABEL_TEXT, text, re.ASCII):
            raise _error((*place, name), "must be up to 63 letters, digits, `-`, `_` and `.`")
    return labels


def _typed(value: Any, place: Place) -> Any:
    """Read any part of a pod, by the names of its fields."""
    names = [part for part in place if isinstance(part, str)]
    if isinstance(value, list):
        return [_typed(item, (*place, index)) for index, item in enumerate(value)]
    if isinstance(value, dict):
        if names[-1] in _TEXT_MAPS:
            return _text_map(value, place)
        return {
            name: _typed(item, (*place, name)) for name, item in value.items() if item is not None
        }
    return _scalar(_text(value, place), names, place)


def _scalar(text: str, names: list[str], place: Place) -> str | int | bool:
    name = names[-2] if names[-1] == "values" else names[-1]
    if name in _SWITCHES:
        if text.lower() not in _TRUTH:
            raise _error(place, "must be true or false")
        return _TRUTH[text.lower()]
    if name in ("mode", "defaultMode") and re.fullmatch(r"0o?[0-7]+", text):
        return int(text, 8)
    # A port may also be given by its name.
    if name in (*_INTEGERS, "port") and re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    if name in _INTEGERS:
        raise _error(place, "must be a whole number")
    return text


def _single(value: Any, place: Place) -> Any:
    return _typed(_text(value, place), place)


def _section(value: Any, place: Place) -> Any:
    return _typed(_mapping(value, place), place)


def _list_of(read_item: Reader) -> Reader:
    def read(value: Any, place: Place) -> list[Any]:
        if not isinstance(value, list):
            raise _error(place, "must be a list. Start each entry with `- `")
        return [read_item(item, (*place, index)) for index, item in enumerate(value)]

    return read


def _one_of(*choices: str) -> Reader:
    def read(value: Any, place: Place) -> Any:
        if value not in choices:
            raise _error(place, f"must be {' or '.join(filter(None, choices))}")
        return value

    return read


def _refused(reason: str) -> Reader:
    def read(value: Any, place: Place) -> Any:
        raise _error(place, reason)

    return read


def _fields(known: Mapping[str, Reader], required: tuple[str, ...] = ()) -> Reader:
    def read(value: Any, place: Place) -> Json:
        given = {name: item for name, item in _mapping(value, place).items() if item is not None}
        for name in value:
            if name not in known:
                hint = suggest(name, known) or f" Known here: {', '.join(known)}."
                raise _error((*place, name), f"is unknown.{hint}")
        for name in required:
            if name not in given:
                raise _error((*place, name), "is missing. Add it")
        return {name: known[name](item, (*place, name)) for name, item in given.items()}

    return read


def _all(reader: Reader, names: str) -> dict[str, Reader]:
    return dict.fromkeys(names.split(), reader)


def _toleration(value: Any, place: Place) -> Json:
    toleration: Json = _TOLERATION(value, place)
    takes_any = toleration.get("operator") == "Exists"
    if takes_any and toleration.get("value"):
        raise _error((*place, "value"), "does not go with `operator: Exists`. Remove one")
    if not takes_any and not toleration.get("key"):
        raise _error(place, "needs a `key`, or `operator: Exists` for every taint")
    return toleration


def _amounts(value: Any, place: Place) -> dict[str, str]:
    amounts = read_annotations(value, place)
    for name, amount in amounts.items():
        if name in ("cpu", "memory"):
            raise _error((*place, name), f"is set by llmb-run. Use kubeflow.{name}")
        if not _QUANTITY.fullmatch(amount):
            raise _error((*place, name), "must be an amount such as 1 or 512Mi")
    return amounts


def _variable(value: Any, place: Place) -> Json:
    variable: Json = _VARIABLE(value, place)
    if not re.fullmatch(r"[A-Za-z_]\w*", variable["name"], re.ASCII):
        raise _error((*place, "name"), "must be letters, digits and underscores")
    if "value" in variable and holds_secret(variable["name"], variable["value"]):
        reason = "is a secret, which would be stored. Use valueFrom, or set it under `environment`"
        raise _error((*place, "value"), reason)
    return variable


def _volume(value: Any, place: Place) -> Json:
    volume: Json = _section(value, place)
    if not isinstance(volume.get("name"), str) or len(volume) != 2:
        raise _error(place, "needs a `name` and one source, such as `emptyDir: {}`")
    if volume["name"] in OWN_MOUNTS:
        raise _error((*place, "name"), "is taken by llmb-run. Choose another")
    return volume


def _container_name(value: Any, place: Place) -> str:
    if value != CONTAINER:
        reason = (
            f"must be `{CONTAINER}`. Another container would keep the pod from ending: put it "
            "under initContainers, with `restartPolicy: Always`"
        )
        raise _error(place, reason)
    return CONTAINER


_OURS = _refused("is set by llmb-run. Remove it")
_VARIABLE = _fields({"name": _text, "value": _text, "valueFrom": _section}, ("name",))
_TOLERATION = _fields(
    {
        **_all(_single, "key value tolerationSeconds"),
        "operator": _one_of("Equal", "Exists", "Lt", "Gt", ""),
        "effect": _one_of("NoSchedule", "PreferNoSchedule", "NoExecute", ""),
    }
)
_SECURITY = {
    **_all(_single, "runAsUser runAsGroup runAsNonRoot"),
    **_all(_section, "appArmorProfile seLinuxOptions seccompProfile windowsOptions"),
}
_POD_SECURITY = {
    **_SECURITY,
    **_all(_single, "fsGroup fsGroupChangePolicy seLinuxChangePolicy supplementalGroupsPolicy"),
    "supplementalGroups": _list_of(_single),
    "sysctls": _list_of(_section),
}
_CONTAINER_SECURITY = {
    **_SECURITY,
    **_all(_single, "allowPrivilegeEscalation privileged procMount readOnlyRootFilesystem"),
    "capabilities": _fields(_all(_list_of(_text), "add drop")),
}
_MOUNT = _all(
    _single, "name mountPath readOnly subPath subPathExpr mountPropagation recursiveReadOnly"
)
_MOUNTS = _list_of(_fields(_MOUNT, ("name", "mountPath")))
_CONTAINER = {
    "name": _container_name,
    "image": _refused("is set by llmb-run. Use kubeflow.image"),
    **_all(_OURS, "command args readinessProbe restartPolicy"),
    "imagePullPolicy": _one_of("Always", "IfNotPresent", "Never"),
    "resources": _fields({**_all(_amounts, "limits requests"), "claims": _list_of(_section)}),
    "securityContext": _fields(_CONTAINER_SECURITY),
    "volumeMounts": _MOUNTS,
    "env": _list_of(_variable),
    **_all(_list_of(_section), "envFrom ports volumeDevices"),
    **_all(_single, "workingDir terminationMessagePath terminationMessagePolicy"),
    "lifecycle": _section,
}
_INIT_CONTAINER = {
    **_CONTAINER,
    **_all(_single, "name image restartPolicy stdin stdinOnce tty"),
    **_all(_list_of(_text), "command args"),
    **_all(_section, "resources livenessProbe readinessProbe startupProbe"),
    **_all(_list_of(_section), "resizePolicy restartPolicyRules"),
}
_SPEC = {
    "tolerations": _list_of(_toleration),
    "nodeSelector": _selector,
    "affinity": _fields(_all(_section, "nodeAffinity podAffinity podAntiAffinity")),
    "imagePullSecrets": _list_of(_fields({"name": _text}, ("name",))),
    "securityContext": _fields(_POD_SECURITY),
    "containers": _list_of(_fields(_CONTAINER)),
    "initContainers": _list_of(_fields(_INIT_CONTAINER, ("name", "image"))),
    "volumes": _list_of(_volume),
    "dnsPolicy": _one_of("ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"),
    **_all(_single, "hostIPC hostNetwork hostPID hostUsers shareProcessNamespace nodeName"),
    **_all(_single, "schedulerName runtimeClassName priority priorityClassName preemptionPolicy"),
    **_all(_single, "serviceAccountName automountServiceAccountToken enableServiceLinks"),
    **_all(_single, "serviceAccount setHostnameAsFQDN"),
    **_all(_section, "dnsConfig os overhead schedulingGroup"),
    **_all(_list_of(_section), "hostAliases resourceClaims topologySpreadConstraints"),
    **_all(_list_of(_section), "readinessGates schedulingGates"),
    **_all(_OURS, "restartPolicy hostname subdomain"),
    "activeDeadlineSeconds": _refused("is set by llmb-run. Use resources.time_limit"),
    "terminationGracePeriodSeconds": _refused("is set by llmb-run. Use resources.stop_grace_s"),
    "resources": _refused("belongs to the container. Move it under `containers:`"),
}
_METADATA = {"labels": read_labels, "annotations": read_annotations}
_TEMPLATE = _fields({"metadata": _fields(_METADATA), "spec": _fields(_SPEC)})
