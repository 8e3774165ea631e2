"""Kubeflow's pod template and default images, as far as they need no server."""

import json
import sys

import pytest
import yaml

from llmb_run.schedulers.kubeflow.images import NVIDIA_PYTORCH, OPEN_DATA_HUB
from llmb_run.schedulers.kubeflow.pod_template import read_pod_template
from support.kubernetes import SITE_SETTINGS, with_settings

QWEN = "-w finetune_qwen_1.5b -d fp32"
GRANITE = "-w finetune_granite_2b --scale 8"
LLAMA = "-w pretrain_llama3.1_8b --scale 16"


def test_the_template_reaches_every_pod_and_keeps_what_we_set(install):
    site = with_settings(install(gpu_type="h100", scheduler="kubeflow"), SITE_SETTINGS)
    out = site.call(f"submit --show-script {QWEN} --scale 16").out
    _, runtime, train_job = yaml.safe_load_all(out)
    assert train_job["metadata"]["labels"] == {
        "app.kubernetes.io/managed-by": "llmb-run",
        "kueue.x-k8s.io/queue-name": "gpus",
        "kueue.x-k8s.io/priority-class": "low",
    }
    assert train_job["metadata"]["annotations"] == {"example.org/ticket": "0123"}
    amounts = {"cpu": "8", "memory": "40Gi", "nvidia.com/gpu": "8", "rdma/ib": "1"}
    resources = {"requests": amounts, "limits": amounts}
    assert train_job["spec"]["trainer"]["resourcesPerNode"] == resources
    workers, launcher = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    for job in (workers, launcher):
        pod = job["template"]["spec"]["template"]
        spec = pod["spec"]
        [container] = spec["containers"]
        assert pod["metadata"]["labels"]["app.kubernetes.io/managed-by"] == "llmb-run"
        assert pod["metadata"]["annotations"] == {"k8s.v1.cni.cncf.io/networks": "ib0,ib1"}
        assert spec["nodeSelector"] == {"nvidia.com/gpu.present": "true", "rack": "010"}
        assert spec["tolerations"][1] == {
            "key": "spot",
            "value": "true",
            "effect": "NoExecute",
            "tolerationSeconds": 60,
        }
        assert spec["securityContext"] == {"fsGroup": 1000, "supplementalGroups": [44]}
        assert (spec["hostNetwork"], spec["dnsPolicy"]) == (True, "ClusterFirstWithHostNet")
        assert spec["restartPolicy"] == "Never" and container["resources"] == resources
        assert container["securityContext"]["privileged"] is False
        volumes = {volume.pop("name"): volume for volume in spec["volumes"]}
        assert list(volumes) == [mount["name"] for mount in container["volumeMounts"]]
        assert list(volumes) == ["files", "shared-memory", "work", "ssh-key", "topology"]
        assert volumes["topology"]["configMap"]["defaultMode"] == 0o644
        # Whoever the container's user is, it can read the key.
        assert volumes["ssh-key"]["secret"]["defaultMode"] & 0o004
    assert "NCCL_TOPO_FILE" in out.partition("for name in PATH")[2].partition("\n")[0]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("toleration: []", "Did you mean 'tolerations'?"),
        ("tolerations: {key: a}", "must be a list"),
        ("tolerations: [{key: a, operator: exists}]", "must be 'Equal', 'Exists'"),
        ("tolerations: [{key: a, operator: Exists, value: b}]", "Remove one"),
        ("nodeSelector: {a: b c}", "up to 63 letters"),
        ("imagePullSecrets: [mine]", "`name: value` lines"),
        ("securityContext: {runAsUser: root}", "must be a whole number"),
        ("hostNetwork: 1", "must be true or false"),
        ("activeDeadlineSeconds: 5", "Use resources.time_limit"),
        ("containers: [{name: sidecar}]", "under initContainers"),
        ("containers: [{image: mine}]", "Use kubeflow.image"),
        ("containers: [{resources: {limits: {cpu: 4}}}]", "Use kubeflow.cpu"),
        ("containers: [{resources: {limits: {rdma/ib: all}}}]", "must be an amount"),
        ("containers: [{volumeMounts: [{name: a, mountPath: /a}]}]", "is not a known volume"),
        ("containers: [{env: [{name: HF_TOKEN, value: MadeUp1}]}]", "is a secret"),
        ("volumes: [{name: work, emptyDir: {}}]", "is taken by llmb-run"),
        ("volumes: [{name: a}]", "needs a `name` and one source"),
        ("containers: [{}, {}]", "may only have one entry"),
        ("initContainers: [{name: a}]", "image is missing"),
        ("hostNetwrk:", "Did you mean 'hostNetwork'?"),
    ],
)
def test_a_bad_template_is_refused_with_its_line(install, spec, message):
    site = install(gpu_type="h100", scheduler="kubeflow")
    with_settings(site, f"pod_template:\n  spec:\n    schedulerName: mine\n    {spec}\n")
    err = site.call("list", code=1).err
    last_line = site.config.read_text().count("\n")
    assert f"{site.config}:{last_line}: kubeflow.pod_template.spec." in err
    assert message in " ".join(err.split()) and "MadeUp" not in err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("labels: {app.kubernetes.io/managed-by: helm}", "how llmb-run finds its pods"),
        ("start_timeout: soon", "kubeflow.start_timeout"),
        ("pod_template: {spec: {containers: [{env: [{name: HF_HOME}]}]}}", "sets HF_HOME"),
        (
            "pod_template: {spec: {containers: [{resources: {limits: {nvidia.com/gpu: 1}}}]}}",
            "asks for nvidia.com/gpu",
        ),
    ],
)
def test_settings_cannot_replace_ours(install, settings, message):
    site = with_settings(install(gpu_type="h100", scheduler="kubeflow"), settings)
    err = site.call(f"submit --show-script {LLAMA} -d bf16", code=1).err
    last_line = site.config.read_text().count("\n")
    assert f"{site.config}:{last_line}: " in err and message in " ".join(err.split())


@pytest.mark.slow
def test_every_field_gets_the_type_that_kubernetes_declares(test_data):
    path = "data/kubeflow-trainer-crds/v2.3.0/trainer.kubeflow.org_trainingruntimes.yaml"
    definition = yaml.load((test_data / path).read_text(), yaml.CSafeLoader)
    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for name in ("spec", "template", "spec", "replicatedJobs", *["template", "spec"] * 2):
        schema = schema["properties"][name]
        schema = schema.get("items", schema)

    def sample(schema, as_text):
        if "properties" in schema:
            return {name: sample(part, as_text) for name, part in schema["properties"].items()}
        if "items" in schema:
            return [sample(schema["items"], as_text)]
        if schema.get("type") == "object":
            return {"port": "7"}
        value = {"integer": 7, "boolean": True}.get(schema.get("type"), "true")
        return str(value) if as_text else value

    def pod(as_text):
        whole = sample(schema, as_text)
        names = ("affinity", "securityContext", "topologySpreadConstraints", "dnsConfig")
        spec = {name: whole[name] for name in names}
        spec |= {name: value for name, value in whole.items() if value in (True, "True")}
        sources = whole["volumes"][0]
        spec["volumes"] = [{"name": "true", key: sources[key]} for key in sources if key != "name"]
        [container] = whole["initContainers"]
        del container["env"], container["imagePullPolicy"]
        return {"spec": spec | {"initContainers": [container]}}

    assert json.dumps(read_pod_template(pod(as_text=True))) == json.dumps(pod(as_text=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu_type", "line", "expected"),
    [
        ("h100", f"{LLAMA} -d fp8", NVIDIA_PYTORCH),
        ("gb200", f"{LLAMA} -d bf16", NVIDIA_PYTORCH),
        ("h100", f"{QWEN} --scale 16", OPEN_DATA_HUB),
        ("h100", f"{GRANITE} -d fp8 --set fp8_library=torchao", OPEN_DATA_HUB),
        ("h100", f"{GRANITE} -d fp8", "or --set fp8_library=torchao."),
        ("h100", f"{GRANITE} -d bf16 --set compile=true", "or --set compile=false."),
        ("h100", "-w finetune_chess --scale 8", "finetune_chess needs chess"),
        ("gb200", f"{GRANITE} -d bf16", "needs a build for Arm"),
    ],
)
def test_a_job_gets_an_image_with_its_libraries_or_is_refused(install, gpu_type, line, expected):
    # A client that knows a context, and keeps what it is asked to create.
    def site_with(**kubeflow):
        kubeflow["client"] = "./client"
        site = install(gpu_type=gpu_type, scheduler="kubeflow", kubeflow=kubeflow)
        context = json.dumps({"contexts": [{"name": "a", "context": {}}]})
        site.write("client", f"#!/bin/sh\ncat >>created\necho '{context}'\n").chmod(0o755)
        return site

    site = site_with()
    if isinstance(expected, str):
        err = " ".join(site.call(f"submit {line}", code=1).err.split())
        assert expected in err and "Set kubeflow.image" in err
        assert not (site.dir / "created").exists()
        site_with(image="registry.invalid/mine", python=sys.executable).call(f"submit {line}")
    else:
        err = site.call(f"submit {line}").err
        assert expected.name in (site.dir / "created").read_text()
        assert ("moves with each build" in " ".join(err.split())) == (expected is OPEN_DATA_HUB)


def test_what_would_be_lost_with_the_pods_is_refused_or_not_written(install):
    site = install(gpu_type="h100", scheduler="kubeflow")
    line = f"{QWEN} --scale 8"
    assert not site.plan(line)[0]["params"]["save_model"]
    for flags in (
        "--set save_model=true",
        "--set dataset=someone/chats",
        "--force --set save_model=1",
    ):
        assert "lost with the pods" in site.call(f"submit --dry-run {line} {flags}", code=1).err
    for flags in ("-p", "--set tensorboard=true"):
        assert "lost with the pods" in site.call(f"submit --dry-run {line} {flags}", code=1).err
    with_claim = install(
        "other", gpu_type="h100", scheduler="kubeflow", kubeflow={"volume_claim": "a"}
    )
    assert with_claim.plan(line)[0]["params"]["save_model"]


@pytest.mark.parametrize(("flags", "is_apart"), [("", True), ("--set exclusive=false", False)])
def test_pods_share_no_node_unless_asked_to(install, flags, is_apart):
    site = install(gpu_type="h100", scheduler="kubeflow")
    _, runtime, _ = yaml.safe_load_all(
        site.call(f"submit --show-script {QWEN} --scale 1 {flags}").out
    )
    [job] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    pod = job["template"]["spec"]["template"]
    rules = pod["spec"].get("affinity", {}).get("podAntiAffinity", {})
    avoided = rules.get("requiredDuringSchedulingIgnoredDuringExecution", [])
    labels = pod["metadata"]["labels"].items()
    assert (
        any(rule["labelSelector"]["matchLabels"].items() <= labels for rule in avoided) == is_apart
    )
