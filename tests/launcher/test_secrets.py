"""Secrets reach the job and no file or output, and masking alters nothing else."""

import base64
import json
import re
import shlex
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import yaml

from llmb_run import api
from llmb_run.contract.secrets.masking import (
    holds_secret,
    is_secret,
    masked_value,
    scrubbed,
    secret_values,
)
from llmb_run.runs.secrets.scrubbing import Scrubber
from support.recipes import complete_runs, own_workload, recipe, recorded_run
from support.secrets import AWKWARD, SLURM, archived, leaks, stand_in_slurm

LLAMA = "-w pretrain_llama3.1_tiny -d fp32 --scale 1"
PROXY = "http://alice:MadeUp1@proxy.invalid:3128"

# It stores what it got outside the install, then prints it and fails with it.
TALKER = """
import json, os, pathlib
from llmb_run.checks import Check, main

class Talker(Check):
    def run(self):
        got = {**os.environ, **self.spec.params}
        pathlib.Path(os.environ["SEEN"]).write_text(json.dumps(got))
        secrets = [value for value in got.values() if "madeup" in str(value).lower()]
        print(secrets)
        raise OSError(secrets)

main(Talker)
"""


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """A stand-in for Slurm's clients. Gives a function that reads the last job's variables."""
    folder = tmp_path / "bin"
    monkeypatch.setenv("PATH", stand_in_slurm(folder, f"env -0 >{folder}/env; echo $$")["PATH"])
    return lambda: dict(
        item.split("=", 1) for item in (folder / "env").read_text().split("\0") if item
    )


def test_names_in_their_usual_spellings():
    secret = """HF_TOKEN hf_token hfToken HF_TOKEN_2 HF_TOKEN_READ DB_PASSWD DB_PASS DBPASS SSHPASS
        MYSQL_PWD REDIS_PW PGPASSWORD GITHUB_PAT MINIO_SECRETKEY MINIO_ACCESSKEY OPENAI_APIKEY
        AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY SECRET_KEY_BASE GPG_PASSPHRASE SSH_PRIVATEKEY
        AZURE_CREDENTIAL REGISTRY_CREDS NPM_AUTH SLURM_JWT SLACK_WEBHOOK_URL API_KEYS C_KEY"""
    harmless = """MAX_TOKEN_LEN MAX_TOKENS MAX_TOKEN TOKENIZERS_PARALLELISM HF_TOKEN_PATH PATH PWD
        OLDPWD PYTHONPATH SSH_KEY_FILE SSH_AUTH_SOCK PGPASSFILE MONKEY NCCL_IB_PKEY PAD_TOKEN
        EOS_TOKEN_ID NUM_KEY_VALUE_HEADS MOE_TOKEN_DISPATCHER_TYPE SORT_KEY BYPASS GIT_AUTHOR
        HF_HUB_DISABLE_IMPLICIT_TOKEN PATTERN SECRETS_DIR"""
    assert [name for name in secret.split() if not is_secret(name)] == []
    assert [name for name in harmless.split() if is_secret(name)] == []
    assert not holds_secret("TOKEN_WINDOW", "4096")
    assert holds_secret("MY_TOKEN", "4096") and holds_secret("DB_PASSWORD_OLD", "4096")


@pytest.mark.parametrize(
    "template",
    [
        "http://alice:{}@proxy:3128",
        "redis://:{}@cache/0",
        "https://alice@corp.invalid:{}@index.invalid/simple",
        "https://plain.invalid:8443/a,https://bob:{}@two.invalid/b@main",
        "https://store.invalid/data?se=2030&sig={}",
        "--lr 3 --hf-token {} --fast",
        "Server=db;Password={};Port=1",
        "-E HF_TOKEN={} -E A=1",
    ],
)
def test_only_the_secret_inside_a_value_is_masked(template):
    for password in ("MadeUp1", "pw", "Made@Up", "Made/Up+1=", "Made%40Up:1"):
        assert masked_value("ANY", template.format(password)) == template.format("***")


@pytest.mark.parametrize(
    ("name", "template", "scheme"),
    [
        ("ANY", "Authorization={},team=a", "Bearer "),
        ("ANY", "authorization={}", "Bearer%20"),
        ("ANY", "-H 'Authorization: {}' -v", "Basic "),
        ("ANY", '{{"Authorization":"{}"}}', "token "),
        ("ANY", "X-Api-Key: {}", ""),
        ("ANY", "Cookie: {}", "session="),
        ("ANY", "Bearer {}", ""),
        ("ANY", '{{"password":"{}"}}', ""),
        ("ANY", "-u alice:{} -v", ""),
        ("ANY", "curl -su alice:{} a.invalid", ""),
        ("ANY", "--user='alice:{}'", ""),
        ("ANY", "alice:{}", ""),
        ("ANY", "alice:{}@db:5432", ""),
        ("ANY", "docker login -u bob -p {} registry.invalid", ""),
        ("ANY", "https://hooks.slack.invalid/services/{}", "T000/B000/"),
        ("ANY", "https://chat.invalid/api/webhooks/{}", "123/"),
        ("SLACK_URL", "https://chat.invalid/{}", "in/"),
        ("OTLP_HEADERS", "x-team={}", ""),
    ],
)
def test_a_secret_is_known_by_its_form(name, template, scheme):
    value = template.format(f"{scheme}MadeUpTokenA123")
    assert masked_value(name, value) == masked_value(name, template.format("***"))
    assert masked_value(name, value) == template.format("***")
    assert scrubbed("got MadeUpTokenA123.", secret_values({name: value})) == "got ***."


def test_well_known_tokens_are_secret_under_any_name():
    prefixes = "hf_ ghp_ github_pat_11A_ glpat- nvapi- sk-proj- xoxb-12-34- eyJhbGciOiJ.eyJzdWIi."
    tokens = [f"{prefix}MadeUpTokenA123" for prefix in prefixes.split()]
    for token in (*tokens, "AKIAMADEUP0123456789", "hf_" + "x" * 34):
        assert masked_value("ANY", f"--x {token} -v") == "--x *** -v"


def test_ordinary_settings_and_output_stay():
    lines = """python -u train.py|docker run -u bob:bench x|-u 1000:1000|--user $(id -u):$(id -g)
        |rsync -u host:/a b|date -u +%H:%M|max_tokens=128|TOKENIZERS_PARALLELISM=false|mlx5_0:1
        |backend:cudaMallocAsync|/ckpt/hf_Llama31Instruct8B/x|hf_tokenizer_config|sk-learn-1-4-cpu
        |https://docs.invalid/hooks/index.html|PASS: all_reduce 412 GB/s|PASS=8 FAIL=0
        |Authorization: required|Bearer token is missing|time to first token: 12ms|node01:29500
        |git@git.invalid:a/b.git|user:alice@corp.invalid|llama3:8B-Instruct|ssh login01 -p 2222
        |Authorization=*** --fast|tokenizer:Llama3Tokenizer|pad_token = tokenizer.eos_token"""
    texts = [text.strip() for text in lines.split("|")]
    assert [masked_value("ANY", text) for text in texts] == texts


@pytest.mark.train
def test_runs_that_differ_only_in_a_token_are_one_configuration(install, sbatch):
    site = install(**SLURM)
    for number in "12":
        given = {
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer MadeUpTokenA{number}",
            "EXTRA_HEADER": f"Authorization: Bearer MadeUpTokenB{number}",
            "EXTRA_ARGS": f"--lr 3 login MadeUpTokenC{number}",
        }
        flags = [f"--env={name}={value}" for name, value in given.items()]
        shell = {"WANDB_API_KEY": f"MadeUpTokenC{number}", "LLMB_SKIP_PP": "1"}
        shown = site.call(f"submit {LLAMA}", *flags, env=shell)
        assert sbatch().items() >= given.items() and "MadeUp" not in str(shown)
    complete_runs(site)
    for line in ("report -o m.prom", "report -o r.md", "report -o r.json", "history -o h.csv"):
        site.call(line)
    [configuration] = json.loads((site.dir / "r.json").read_text())["configurations"]
    assert configuration["env"]["EXTRA_ARGS"] == "--lr 3 login ***"
    assert len(configuration["job_ids"]) == 2 and not leaks(site)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("secret: [MINE]", "unknown key 'secret'. Write `secrets:` at the top level."),
        ("Secrets: [MINE]", "Write `secrets:`"),
        ("secerts: [MINE]", "Write `secrets:`"),
        ("secret_names: [MINE]", "Write `secrets:`"),
        ("slurm: {secrets: MINE}", "'slurm.secrets'"),
        ("install: {secrets: [MINE]}", "'install.secrets'"),
        ("environment: {secrets: MINE}", "'environment.secrets'"),
        ("kubeflow: {secrets: ours}", "or `secret:` here"),
        ("workloads: {config: {a: {secrets: [MINE]}}}", "'workloads.config.a.secrets'"),
        ("secrets: MINE OTHER", "must list only names"),
        ("acceptence: {}", "Write `acceptance:`"),
        ("accept: {}", "Write `acceptance:`"),
        ("expect: {storage_write: 20}", "Write `expect:` under `acceptance:`."),
        ("limits: {tolerances: {matmul: 0.1}}", "Write `tolerance:` under"),
        ("acceptance: {expected: {storage_write: 20}}", "Did you mean 'expect'?"),
        ("acceptance: {storage_write: 20}", "Known here: expect"),
        ("acceptance: {expect: {matmul: {value: 1, tolerence: 0}}}", "Did you mean 'tolerance'?"),
    ],
)
def test_a_near_miss_of_a_key_that_protects_or_judges_is_an_error(install, written, message):
    site = install()
    before = site.config.read_text()
    site.config.write_text(f"{before}{written}\n")
    err = site.call("jobs", code=1).err
    assert f"{site.config}:{before.count(chr(10)) + 1}: " in err and message in err


def test_other_unknown_keys_stay_warnings(install):
    site = install(
        colour="blue",
        security="high",
        environment={"SECRET": "1", "EXPECTED": "1"},
        slurm={"gpu_partition": "gpu", "oversubscribe": "yes"},
        kubeflow={"secret": "ours", "tolerations": "none"},
    )
    assert site.call("jobs").err.count("WARNING") == 4


def test_addresses_with_and_without_a_secret():
    assert masked_value("https_proxy", "alice:MadeUp1@proxy:3128") == "alice:***@proxy:3128"
    assert masked_value("REPO", "https://ghp_MadeUp12345@git.invalid") == "https://***@git.invalid"
    for value in (
        "docker://ubuntu:24.04@sha256:abc",
        "ubuntu:24.04@sha256:abc",
        "docker://alice@registry.invalid#team/torch:26.08",
        "git+ssh://git@git.invalid:22/a.git@main",
        "git+https://git.invalid:8443/a.git@main",
        "http://proxy.invalid:3128 alice@corp.invalid",
        "max_split_size_mb:128,key=length",
    ):
        assert masked_value("image", value) == value


@pytest.mark.parametrize(
    "spell",
    [
        str,
        json.dumps,
        lambda text: json.dumps(json.dumps(text, ensure_ascii=False)),
        lambda text: yaml.safe_dump([text]),
        lambda text: yaml.safe_dump([text], default_style="'", allow_unicode=True),
        repr,
        shlex.quote,
        quote,
        quote_plus,
    ],
)
def test_an_escaped_secret_is_found(spell):
    assert re.fullmatch(r"got \W*\*\*\*\W* here", scrubbed(f"got {spell(AWKWARD)} here", [AWKWARD]))


def test_documents_keep_their_keys_numbers_and_words():
    scrubber = Scrubber(["MINE"], ["131072", "synthetic", "pretrain_x", "seq_len", AWKWARD])
    kept = {
        "workload": "pretrain_x",
        "params": {"seq_len": 131072, "dataset": "synthetic", "label": "131072", "x_token": 7},
        "stand_ins": ["synthetic data"],
        "secrets": ["HF_TOKEN"],
        "env": {"MAX_TOKEN_LEN": "131072"},
    }
    secret = {
        "MINE": "a",
        "db_passwd": 131072,
        "reason": "refused 131072 after 1310720 s",
        "seen": [AWKWARD, PROXY],
    }
    hidden = {
        "MINE": "***",
        "db_passwd": "***",
        "reason": "refused *** after 1310720 s",
        "seen": ["***", PROXY.replace("MadeUp1", "***")],
    }
    for dump, mask in ((json.dumps, scrubber.json), (yaml.safe_dump, scrubber.yaml)):
        assert mask(dump(kept)) == dump(kept)
        assert yaml.safe_load(mask(dump(kept | secret))) == kept | hidden
    for broken in (json.dumps(secret)[:-3], f"not JSON: {PROXY}", f"a: 1 # {PROXY}"):
        assert "MadeUp" not in scrubber.json(broken) + scrubber.yaml(broken)
    assert "MadeUp" not in scrubber.yaml("env: [{name: DB_PASSWD, value: MadeUp1}]")


def test_secrets_of_every_source_reach_slurm_and_no_file(install, sbatch):
    image = "docker://alice:MadeUp2@registry.invalid/torch:1"
    site = install(
        **SLURM,
        environment={"https_proxy": PROXY},
        secrets=["MINE", "NOBODY_HAS_IT"],
        container={"image": image},
    )
    site.env["MINE"] = "MadeUp3"
    index = "https://bob:MadeUp4@index.invalid"
    line = (
        f"submit {LLAMA} --env INDEX={index} --env GITHUB_PAT=MadeUp5 "
        """--slurm-arg 'export=ALL,DB_PASSWD="MadeUp,6",NCCL_ALGO=Tree'"""
    )
    shown = [site.call(f"{line} {flags}") for flags in ("--dry-run", "--show-script", "--json")]
    assert "MadeUp" not in str(shown) and not leaks(site)
    expected = {
        "https_proxy": PROXY,
        "LLMB_CONTAINER_IMAGE": image,
        "MINE": "MadeUp3",
        "INDEX": index,
        "GITHUB_PAT": "MadeUp5",
        "DB_PASSWD": "MadeUp,6",
    }
    assert sbatch().items() >= expected.items()
    folder = Path(json.loads(shown[-1].out)[0]["run_dir"])
    script = (folder / "job.sbatch").read_text()
    assert "export NCCL_ALGO=Tree\n" in script
    assert '--container-image="$LLMB_CONTAINER_IMAGE"' in script
    assert set(re.search(r"--container-env=(\S+)", script)[1].split(",")) > set(expected)
    record = json.loads((folder / "run.json").read_text())
    assert record["secrets"] == sorted(expected)
    assert record["env"]["INDEX"] == "https://bob:***@index.invalid"


def test_secrets_reach_an_outside_recipe_and_its_container(install, sbatch, tmp_path):
    site = install(**SLURM, **recipe(tmp_path / "repo", "pretrain_out"), secrets=["MINE", "OTHER"])
    site.env["MINE"] = "MadeUp2"
    line = (
        f"submit -w pretrain_out_1b --scale 1 --set store={PROXY} --set other=MadeUp3 "
        "--slurm-arg export=HF_TOKEN=MadeUp4"
    )
    shown = [site.call(f"{line} {flags}") for flags in ("--dry-run", "--show-script", "--json")]
    assert "MadeUp" not in str(shown) and not leaks(site)
    expected = {"STORE": PROXY, "MINE": "MadeUp2", "OTHER": "MadeUp3", "HF_TOKEN": "MadeUp4"}
    assert sbatch().items() >= expected.items()
    assert sbatch()["LLMB_CONTAINER_ENV"] == "HF_TOKEN,MINE"


def test_exported_variables_are_those_of_env(install, monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "2")
    site = install(**SLURM)
    plan = api.open_install(site.dir).plan(
        "pretrain_llama3.1_tiny", dtype="fp32", scale=1, slurm={"export": "A=1,FROM_SHELL"}
    )
    assert plan._jobs[0].env == {"A": "1", "FROM_SHELL": "2"}
    assert "has no effect" in site.call(f"submit {LLAMA} --dry-run --slurm-arg export=NONE").err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--slurm-arg comment={PROXY}", "--slurm-arg comment holds a secret"),
        ("--slurm-arg comment=HF_TOKEN=MadeUp1", "--slurm-arg comment holds a secret"),
        ("--env A_KEY=MadeUp1 --slurm-arg wckey=MadeUp1", "--slurm-arg wckey holds a secret"),
        (f"--env SBATCH_COMMENT={PROXY}", "--comment contains a secret"),
        ("--slurm-arg=--export=MINE=MadeUp1", "takes no dashes"),
        ("--slurm-arg export=A_KEY=Made,MadeUp1", "variable 2 is neither"),
        ("--slurm-arg export=A_KEY=MadeUp1 --env A_KEY=MadeUp2", "both set A_KEY"),
        ("--slurm-arg 'comment=Bearer MadeUp123'", "--slurm-arg comment holds a secret"),
        ("--tag hf_MadeUpTokenA123", "The tag holds a secret"),
        (f"--env {PROXY}?a=b", "is not a variable name"),
        (f"--set dataset={PROXY}", "must be a hub id or a path"),
        (f"--set seq_len={PROXY}", "must be a whole number"),
    ],
)
def test_a_refusal_shows_no_secret(install, flags, message):
    err = install(**SLURM).call(f"submit {LLAMA} --show-script {flags}", code=1).err
    assert message in err and "MadeUp" not in err


@pytest.mark.slow
def test_pods_get_a_login_secret_by_reference(install):
    def references(flags="", **kubeflow):
        site = install(scheduler="kubeflow", secrets=["MINE"], kubeflow=kubeflow)
        out = site.call(f"submit {LLAMA} --show-script {flags}", env={"MINE": "MadeUp2"}).out
        assert "MadeUp" not in out
        env = list(yaml.safe_load_all(out))[-1]["spec"]["trainer"]["env"]
        return {item["name"]: item.get("valueFrom", {}).get("secretKeyRef") for item in env}

    found = references(f"--env https_proxy={PROXY}")
    assert found["MINE"]["key"] == "MINE" and found["https_proxy"]["key"] == "https_proxy"
    assert references(secret="ours")["MINE"] == {"name": "ours", "key": "MINE", "optional": True}
    for kubeflow, message in (
        ({"secret": "ours"}, "https_proxy contains a secret"),
        (
            {"annotations": {"notify": "https://hooks.a.invalid/MadeUp123"}},
            "notify contains a secret",
        ),
        ({"image": "alice:MadeUp1@registry.invalid/torch"}, "not accept a password in an image"),
    ):
        site = install(scheduler="kubeflow", kubeflow=kubeflow, environment={"https_proxy": PROXY})
        assert message in site.call(f"submit {LLAMA} --show-script", code=1).err


@pytest.mark.slow
def test_a_job_gets_secret_parameters_and_cannot_print_them(install, tmp_path):
    settings = own_workload(tmp_path / "repo", "check_talker", TALKER, process_group=False)
    with (tmp_path / "repo/check_talker/metadata.yaml").open("a") as metadata:
        declared = {"type": "str", "default": "unset", "help": "any text"}
        yaml.safe_dump({"extra_params": {"store": declared, "api_key": declared}}, metadata)
    site = install(**settings, secrets=["MINE"])
    site.env |= {"MINE": AWKWARD, "SEEN": str(tmp_path / "seen")}
    line = f"submit -w check_talker_1b --scale 1 --set store={PROXY}"
    done = site.run(f"{line} --set api_key=MadeUp2 --wait", code=2)
    seen = json.loads((tmp_path / "seen").read_text())
    assert seen.items() >= {"store": PROXY, "api_key": "MadeUp2", "MINE": AWKWARD}.items()
    assert "raised OSError" in done.out + done.err
    assert "MadeUp" not in str(done) and not leaks(site)
    assert "cannot tell their runs apart" in site.call(f"{line} --set api_key=[a,b] --dry-run").err


def test_a_harmless_variable_tells_jobs_apart(install):
    site = install()
    for length in (1024, 2048):
        out = site.call(f"submit {LLAMA} --dry-run --env MAX_TOKEN_LEN={length}").out
        assert f"'MAX_TOKEN_LEN': '{length}'" in out


def test_an_archive_alters_no_record_that_has_no_secret(install):
    site = install(environment={"DB_PASSWD": "131072", "A_KEY": "COMPLETED", "B_KEY": "pretrain_x"})
    env = {"MAX_TOKEN_LEN": "131072", "https_proxy": "http://proxy.invalid:3128"}
    run = recorded_run(site, 131072, params={"seq_len": 131072}, env=env, secrets=list(env))
    files = archived(site, **env)
    assert files == {path.name: path.read_text() for path in run.dir.iterdir()}


def test_an_archive_masks_what_an_earlier_release_stored_in_clear(install):
    site = install()
    env = {"https_proxy": PROXY, "DB_PASSWD": "MadeUp2"}
    run = recorded_run(site, 1000, env=env, start={"environment": env})
    run.log.write_text("the proxy refused MadeUp1\n")
    site.write(run.dir / "job.sbatch", f"export GITHUB_PAT={shlex.quote(AWKWARD)}\n")
    site.write(run.dir / "llmb-config_1.yaml", yaml.safe_dump({"env_overrides": env}))
    assert "MadeUp" not in str(archived(site))
    assert archived_env(site) == {
        "https_proxy": PROXY.replace("MadeUp1", "***"),
        "DB_PASSWD": "***",
    }


def archived_env(site):
    out = site.call("report ../a.tar.zst --format json").out
    return json.loads(out)["configurations"][0]["env"]


def test_a_diagnosis_shows_no_secret(install):
    site = install(environment={"HF_TOKEN": "MadeUp2"}, secrets=["MINE"])
    run = recorded_run(site, 1000, state="FAILED")
    run.log.write_text(f"OSError: {PROXY} refused MadeUp2 {'x' * 328}MadeUp345\n")
    out = site.call("jobs show 1", env={"MINE": "MadeUp345"}).out
    assert "refused ***" in out and "Made" not in out


def test_no_command_repeats_what_an_earlier_release_stored_in_clear(install):
    site = install()
    env = {"https_proxy": PROXY, "DB_PASSWD": "MadeUp2"}
    stored = {"env": env, "overrides": {"store": PROXY}, "params": {"store": PROXY}}
    recorded_run(site, 1000, start={"environment": env}, **stored)
    report = site.call("report --format json").out
    site.write("base.json", report.replace("alice:***", "alice:MadeUp1"))
    recorded_run(site, 1000, **stored | {"env": {}})
    lines = ("jobs --json", "jobs show 1", "jobs show 1 --json", "compare --baseline base.json")
    shown = report + str([site.call(line) for line in lines])
    assert "alice:***" in shown and "MadeUp" not in shown


def test_a_secret_in_a_workload_s_metadata_stays_out_of_its_snapshot(install, sbatch, tmp_path):
    site = install(**SLURM, **own_workload(tmp_path / "repo", "check_own", "", process_group=False))
    path = tmp_path / "repo/check_own/metadata.yaml"
    metadata = yaml.safe_load(path.read_text())
    metadata["run"]["gpu_configs"]["cpu"]["environment"] = {"DB_PASSWD": "MadeUp1"}
    path.write_text(yaml.safe_dump(metadata))
    site.call("submit -w check_own_1b --scale 1")
    assert sbatch()["DB_PASSWD"] == "MadeUp1" and not leaks(site)


def test_a_mistyped_command_shows_no_secret(install):
    err = install().call(f"submit {LLAMA} HF_TOKEN=MadeUp1", code=1).err
    assert "HF_TOKEN=***" in err and "MadeUp" not in err


def test_a_basic_credential_is_masked_without_its_header():
    encoded = base64.b64encode(b"alice:made-up1").decode()
    assert masked_value("ANY", f"Basic {encoded} next") == "Basic *** next"
    assert masked_value("ANY", "basic configuration") == "basic configuration"
