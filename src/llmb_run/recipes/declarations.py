"""What an outside recipe's metadata.yaml says must be installed before it can run."""

import hashlib
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from llmb_run.config.models import Environment, Listed, Lower, Model, Name, matching, validate
from llmb_run.config.workload.recipe import Recipe, for_gpu
from llmb_run.contract.errors import UserError, suggest
from llmb_run.contract.sections import Items, Section

_SECTIONS = ("container", "repositories", "downloads", "tools", "setup")


def _short_for(key: str, kind: type = str) -> BeforeValidator:
    """Accept a bare value of this type as shorthand for the mapping `{key: value}`."""
    return BeforeValidator(lambda value: {key: value} if isinstance(value, kind) else value)


FileName = Annotated[str, matching(r"\w[\w.+-]*", "must be a file name without a folder")]
RepoId = Annotated[str, matching(r"(\w[\w.-]*/)?\w[\w.-]*", "must be a hub id such as OWNER/NAME")]
Texts = Annotated[list[str], Listed]


class RecipeImage(Model):
    """A container image, and the name of its file under `images`."""

    url: Annotated[str, matching(r"\w\S*", "must be an address such as REGISTRY#IMAGE:TAG")]
    name: FileName | None = None

    @property
    def enroot_uri(self) -> str:
        address = self.url.removeprefix("docker://")
        # Before version 4, enroot recognises a registry only by the `#`.
        if "#" not in address and re.match(r"[^/]*[.:][^/]*/", address):
            address = address.replace("/", "#", 1)
        return f"docker://{address}"

    @property
    def file_name(self) -> str:
        """The given `name`, or the one NVIDIA's recipes expect, such as nvidia+nemo+26.06.sqsh."""
        path = self.enroot_uri.removeprefix("docker://").rpartition("#")[2]
        last_two = "+".join(path.split("/")[-2:])
        tagged = last_two if ":" in last_two else f"{last_two}:latest"
        return self.name or f"{re.sub('[:@]', '+', tagged)}.sqsh"


class RecipeImages(Model):
    """The `container` section."""

    images: Annotated[list[Annotated[RecipeImage, _short_for("url")]], Listed] = []


class Repository(Model):
    """A git repository at one commit."""

    url: Annotated[
        str, matching(r"[^-].*[/:]\w[\w.+-]*/?", "must be a URL or a path that ends in a name")
    ]
    commit: Annotated[str, matching(r"\w[\w./+-]*", "must be a commit hash or a tag")]
    submodules: bool = False

    @property
    def folder_name(self) -> str:
        """The name that `git clone` would give it."""
        return re.split("[/:]", self.url.rstrip("/"))[-1].removesuffix(".git")


class CachedAssets(Model):
    """A model's tokenizer or config, which goes into the hub's cache."""

    repo_id: RepoId
    revision: str | None = None
    assets: Annotated[
        list[Annotated[Literal["tokenizer", "config"], Lower]], Listed, Field(min_length=1)
    ] = ["tokenizer", "config"]


class Condition(Model):
    """The GPU types that an entry applies to. An empty list means all."""

    gpu: Annotated[list[Name], Listed] = []


class HubRepo(Model):
    """A model or data set that goes into a folder of its own."""

    repo_id: RepoId
    repo_type: Annotated[Literal["model", "dataset"], Lower]
    revision: str | None = None
    target: Annotated[Literal["workload", "shared"], Lower] = "workload"
    name: FileName | None = None
    include: Texts = []
    exclude: Texts = []
    when: Condition = Field(default_factory=Condition)

    @property
    def folder_name(self) -> str:
        return self.name or self.repo_id.rpartition("/")[2]


class HubDownloads(Model):
    """`downloads.huggingface`."""

    cache: list[CachedAssets] = []
    repos: list[HubRepo] = []


class Downloads(Model):
    """The `downloads` section."""

    huggingface: Annotated[HubDownloads, _short_for("cache", list)] = Field(
        default_factory=HubDownloads
    )
    hf_tokenizers: Annotated[list[RepoId], Listed] = []

    @property
    def cached(self) -> list[CachedAssets]:
        tokenizers = [
            CachedAssets(repo_id=repo_id, assets=["tokenizer"]) for repo_id in self.hf_tokenizers
        ]
        return [*self.huggingface.cache, *tokenizers]


class Tools(Model):
    """The versions of the profiling tools that replace those in the image."""

    nsys: FileName | None = None
    cuda_cupti_lib: FileName | None = None

    @property
    def versions(self) -> dict[str, str]:
        return self.model_dump(exclude_none=True)


class PipDependency(Model):
    """A requirement for the package index or, with `repo_key`, a package in a repository."""

    package: str
    repo_key: str | None = None
    install_target: str = "."
    editable: bool = False


class InstallMethod(Model):
    """Whether a repository is only cloned, or also has a script that installs it."""

    type: Annotated[Literal["clone", "script"], Lower] = "clone"
    path: str | None = None

    @model_validator(mode="after")
    def _script_has_a_path(self) -> "InstallMethod":
        if self.type == "script" and not self.path:
            raise ValueError("needs the `path` of the script in its repository")
        return self


class GitDependency(Model):
    """A repository that the recipe uses where it is cloned."""

    repo_key: str
    install_method: InstallMethod = Field(default_factory=InstallMethod)


class Dependencies(Model):
    """`setup.dependencies`."""

    git: dict[str, GitDependency] = {}
    pip: list[Annotated[PipDependency, _short_for("package")]] = []


class SetupTask(Model):
    """A command that runs in the recipe's folder after everything else is installed."""

    name: str
    cmd: str
    job_type: Annotated[Literal["local", "srun", "nemo2", "sbatch"], Lower] = "local"
    requires_gpus: bool = False
    env: Environment = {}


class SetupSection(Model):
    """The `setup` section."""

    venv_req: bool = False
    dependencies: Dependencies = Field(default_factory=Dependencies)
    tasks: list[SetupTask] = []
    # NVIDIA's older recipes have this instead of tasks.
    setup_script: FileName | None = None

    @property
    def install_scripts(self) -> list[GitDependency]:
        return [
            git for git in self.dependencies.git.values() if git.install_method.type == "script"
        ]

    @property
    def needs_venv(self) -> bool:
        return self.venv_req or bool(self.dependencies.pip or self.install_scripts)

    @property
    def all_tasks(self) -> list[SetupTask]:
        if not self.setup_script:
            return self.tasks
        return [SetupTask(name=self.setup_script, cmd=f"bash {self.setup_script}"), *self.tasks]


class RecipeSetup(Model):
    """Everything that one recipe needs on one type of GPU."""

    container: RecipeImages = Field(default_factory=RecipeImages)
    repositories: dict[str, Repository] = {}
    downloads: Downloads = Field(default_factory=Downloads)
    tools: Tools = Field(default_factory=Tools)
    setup: SetupSection = Field(default_factory=SetupSection)


def needs_setup(recipe: Recipe) -> bool:
    """Whether it is an outside recipe with any of the sections that `llmb-install` carries out."""
    return not recipe.native and any(name in recipe.data for name in _SECTIONS)


def read_setup(recipe: Recipe, gpu_type: str) -> RecipeSetup:
    """Read the set-up for this GPU. An unknown key is an error, so that no step is skipped."""
    data = _sections(recipe, gpu_type)
    setup = validate(RecipeSetup, data, recipe.path)
    dependencies = setup.setup.dependencies
    entries: list[PipDependency | GitDependency] = [*dependencies.pip, *dependencies.git.values()]
    for key in (entry.repo_key for entry in entries):
        if key and key not in setup.repositories:
            raise UserError(
                f"{recipe.path}:{data['setup'].lines['dependencies']}: repo_key '{key}' is not "
                f"under `repositories` for {gpu_type}.{suggest(key, setup.repositories)} Add it."
            )
    return setup


def setup_fingerprint(recipe: Recipe, gpu_type: str) -> str:
    """Return a hash that changes when the recipe's set-up changes."""
    return fingerprint(gpu_type, _sections(recipe, gpu_type))


def fingerprint(*values: object) -> str:
    """Return a short hash of plain values."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


def image_path(install: Path, image: RecipeImage) -> Path:
    """Return where recipes look for the image."""
    return install / "images" / image.file_name


def tool_folder(install: Path, tool: str, version: str) -> Path:
    """Return where a profiling tool is installed."""
    return install / "tools" / tool / version


def _sections(recipe: Recipe, gpu_type: str) -> Section:
    sections = Section()
    for name in _SECTIONS:
        if name in recipe.data:
            sections.put(name, recipe.data.lines[name], _resolved(recipe.data[name], gpu_type))
    return sections


def _resolved(value: Any, gpu_type: str) -> Any:
    """Return a copy with each `by_gpu` replaced by this GPU's value, keeping line numbers."""
    value = for_gpu(value, gpu_type)
    if isinstance(value, Items):
        items = Items()
        items.extend(_resolved(item, gpu_type) for item in value)
        items.lines = value.lines
        return items
    if isinstance(value, Section):
        section = Section(value.line)
        section.null_spellings = value.null_spellings
        for key, item in value.items():
            section.put(key, value.lines[key], _resolved(item, gpu_type))
        return section
    return value
