"""What a workload's metadata.yaml means, to the launcher and to a train.py started by hand."""

import pytest

from llmb_run.config.workload.recipe import Recipe

METADATA = """\
general: {workload: typed, workload_type: finetune}
run:
  gpu_configs:
    CPU:
      model_configs:
        - {model_size: 1.10B, dtypes: "FP32, bf16", scales: 1}
extra_params:
  release: {type: str, default: "1.10", help: 1.50}
  revision: {type: str, default: 007, choices: [007, 1.10, on, Main], help: true}
  depth: {type: int, default: 010, minimum: 09, choices: [10, 020], changes_work: no, help: x}
  label: {type: str, default: a, help: x}
params: {max_steps: 030, label: 1:30:00, dataset_config: 1.10, tensorboard: off}
sizes:
  1.10B:
    architecture:
      <<: {transformers_version: "4.10"}
      model_type: llama
      num_hidden_layers: 010
      hidden_size: "64"
      num_attention_heads: 4
      intermediate_size: 1_024
      vocab_size: 272
      tie_word_embeddings: False
      rms_norm_eps: 1e-5
      attention_dropout: .5
      mlp_bias: no
      rope_scaling: null
      labels: ["1", 2]
"""
PARAMS = {
    "release": "1.10",
    "revision": "007",
    "depth": 10,
    "label": "1:30:00",
    "max_steps": 30,
    "dataset_config": "1.10",
    "tensorboard": False,
}
ARCHITECTURE = {
    "transformers_version": "4.10",
    "model_type": "llama",
    "num_hidden_layers": 10,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 1024,
    "vocab_size": 272,
    "tie_word_embeddings": False,
    "rms_norm_eps": 0.00001,
    "attention_dropout": 0.5,
    "mlp_bias": False,
    "rope_scaling": None,
    "labels": ["1", 2],
}
SUBMIT = "-w finetune_typed -s 1.10b -d fp32 --scale 1"


@pytest.fixture
def site_with(install, tmp_path):
    """Gives a function that makes an install whose only workload has this metadata."""

    def make(metadata, **settings):
        repo = tmp_path / "repo"
        site = install(llmb_repo=str(repo), workloads={"installed": "finetune_typed"}, **settings)
        site.write(repo / "metadata.yaml", metadata)
        return site

    return make


def test_values_are_read_as_they_were_typed(site_with, tmp_path):
    site = site_with(METADATA)
    [job] = site.plan(SUBMIT)
    assert {name: job["params"][name] for name in PARAMS} == PARAMS
    schema = Recipe.read(tmp_path / "repo/metadata.yaml").schema
    assert schema.spec("1.10B", "fp32", 1, "cpu", {}).architecture == ARCHITECTURE
    assert schema.params["depth"].changes_work is False
    listing = site.call("list -w finetune_typed").out
    assert " 1.50\n" in listing
    assert " true (007, 1.10, on, Main)\n" in listing
    assert " x (10, 20)\n" in listing


@pytest.mark.train
@pytest.mark.parametrize("words", [[], ["--model_size", "1.10b"]])
def test_a_train_py_started_by_hand_reads_the_same(tmp_path, words):
    from llmb_run.train.arguments import parse_arguments

    (tmp_path / "metadata.yaml").write_text(METADATA, encoding="utf-16")
    spec = parse_arguments(tmp_path, {}, ["--gpu_type", "cpu", *words]).spec
    assert (spec.model_size, spec.dtype) == ("1.10B", "fp32")
    assert {name: spec.params[name] for name in PARAMS} == PARAMS
    assert spec.architecture == ARCHITECTURE


def test_choices_keep_their_spelling_and_bind_numbers_too(site_with):
    site = site_with(METADATA)
    jobs = site.plan(f"{SUBMIT} --set revision=[1.10,ON,main] --set depth=20")
    assert [job["params"]["revision"] for job in jobs] == ["1.10", "on", "Main"]
    refusal = site.call(f"submit --dry-run {SUBMIT} --set revision=1.1 --set depth=11", code=1).err
    assert "'revision' must be one of 007, 1.10, on, Main, not '1.1'" in refusal
    assert "'depth' must be one of 10, 20, not '11'" in refusal


@pytest.mark.parametrize(
    ("written", "mistake", "message"),
    [
        ("minimum: 09", "minimun: 09", "unknown key 'minimun'. Did you mean 'minimum'?"),
        ("minimum: 09", "minimum: few", "'extra_params.depth.minimum' must be a number, not 'few'"),
        ("type: int", "type: integer", "extra_params.depth needs a type (int, float, bool, str)"),
        ("[10, 020]", "[10, null]", "'extra_params.depth.choices' needs one value"),
        ("272", "32k", "architecture.vocab_size must be a number, not '32k'"),
    ],
)
def test_a_mistake_names_its_file_and_key(site_with, written, mistake, message):
    refusal = site_with(METADATA.replace(written, mistake)).call(f"submit {SUBMIT}", code=1).err
    assert "repo/metadata.yaml: " in refusal
    assert message in refusal


MAPPED = """\
general: {workload: typed, workload_type: finetune}
run:
  launcher_type: %s
  gpu_configs:
    a100: &shared
      model_configs:
        - model_size: 1b
          dtypes:
            bf16: [1]
            fp16: [2]
            FP32: {scales: [4]}
    h100: *shared
sizes:
  1b:
    params: {model: some/model}
"""
H100 = {"gpu_type": "h100", "slurm": {"gpu_partition": "gpu"}}


def test_a_native_workload_keeps_every_dtype_of_a_mapping(site_with):
    jobs = site_with(MAPPED % "torchrun", **H100).plan("--max-scale 4 --exact-scales")
    assert {job["dtype"]: job["scale"] for job in jobs} == {"bf16": 1, "fp16": 2, "fp32": 4}


def test_an_outside_recipe_is_told_which_dtypes_are_ignored(site_with):
    answer = site_with(MAPPED % "sbatch", **H100).call(
        "submit --max-scale 4 --exact-scales --dry-run"
    )
    assert answer.out.count("dtype=") == answer.out.count("dtype=bf16") == 1
    assert answer.err.count("metadata.yaml:10: 'fp16' is ignored") == 1
    assert answer.err.count("metadata.yaml:11: 'FP32' is ignored") == 1


ON_THE_VOLUME = "/llmb-volume/nope"
KUBEFLOW = {"gpu_type": "h100", "scheduler": "kubeflow"}


@pytest.mark.parametrize("settings", [H100, {"gpu_type": "h100"}], ids=["slurm", "local"])
def test_a_path_on_the_pods_volume_must_exist_where_there_are_no_pods(install, settings):
    line = f"submit -w pretrain_gpt3_5b --scale 8 --set dataset={ON_THE_VOLUME} --dry-run"
    assert f"{ON_THE_VOLUME} does not exist" in install(**settings).call(line, code=1).err


def test_on_kubeflow_only_paths_on_the_volume_go_unchecked(install):
    site = install(**KUBEFLOW)
    [job] = site.plan(f"-w pretrain_gpt3_5b --scale 8 --set dataset={ON_THE_VOLUME}")
    assert job["params"]["dataset"] == ON_THE_VOLUME
    line = "submit -w pretrain_gpt3_5b --scale 8 --set dataset=/llmb-volume2/nope --dry-run"
    assert "does not exist" in site.call(line, code=1).err


def test_on_kubeflow_defaults_and_variables_may_name_the_volume_too(site_with):
    metadata = MAPPED % "torchrun" + (
        "params: {dataset: /llmb-volume/rows}\n"
        "environment_params: {MODEL: model}\n"
        "extra_params: {notes: {type: str, default: /llmb-volume/notes, path: true, help: x}}\n"
    )
    site = site_with(metadata, **KUBEFLOW)
    [job] = site.plan("-w finetune_typed_1b -d bf16 --scale 1 --env MODEL=/llmb-volume/model")
    paths = [job["params"][name] for name in ("dataset", "model", "notes")]
    assert paths == ["/llmb-volume/rows", "/llmb-volume/model", "/llmb-volume/notes"]
