"""Installing the profiling tools that a recipe pins, from NVIDIA's download sites."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from llmb_run.contract.errors import UserError
from llmb_run.contract.files import aside_name
from llmb_run.recipes.declarations import fingerprint, tool_folder
from llmb_run.recipes.setup.journal import draft
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep

MIRROR_VARIABLE = "LLMB_TOOLS_MIRROR"
_NSYS_SITE = "https://developer.nvidia.com/downloads/assets/tools/secure/nsight-systems"
_CUPTI_SITE = "https://developer.download.nvidia.com/compute/cuda/redist/cuda_cupti"
_MAIN_FILE = {"nsys": "bin/nsys", "cuda_cupti_lib": "lib/libcupti.so"}


def tool_steps(context: RecipeContext) -> Iterator[SetupStep]:
    for tool, version in context.declared.tools.versions.items():
        url = download_url(tool, version, context.node_architecture)
        folder = tool_folder(context.install, tool, version)
        yield SetupStep(
            name=f"tool {tool} {version}",
            kind=Kind.TOOL,
            fingerprint=fingerprint(url),
            work=partial(_install, context, tool, url, folder),
            is_present=(folder / _MAIN_FILE[tool]).exists,
            advice=(
                f"Put {url} in a folder and set {MIRROR_VARIABLE} to that folder's URL. Or give "
                "--skip-tools, since only `submit -p` needs this tool."
            ),
        )


def download_url(tool: str, version: str, architecture: str) -> str:
    """Return where NVIDIA publishes a tool. NVIDIA calls Arm servers sbsa."""
    is_arm = architecture == "aarch64"
    if tool == "nsys":
        release = "_".join(version.split(".")[:2])
        system = "linux-sbsa" if is_arm else "linux"
        return f"{_NSYS_SITE}/{release}/NsightSystems-{system}-public-{version}.run"
    system = "linux-sbsa" if is_arm else f"linux-{architecture}"
    return f"{_CUPTI_SITE}/{system}/cuda_cupti-{system}-{version}-archive.tar.xz"


def _install(context: RecipeContext, tool: str, url: str, folder: Path) -> None:
    name = url.rpartition("/")[2]
    if mirror := context.env.get(MIRROR_VARIABLE):
        url = f"{mirror.rstrip('/')}/{name}"
    with draft(folder) as drafts:
        archive = drafts / name
        installed = drafts / "installed"
        installed.mkdir()
        options = ("--fail", "--location", "--retry", "3", "--progress-bar")
        context.run("curl", *options, "--output", archive, "--url", url)
        if tool == "nsys":
            unpacked = drafts / "unpacked"
            context.run("sh", archive, "--accept", "--noexec", "--target", unpacked)
            context.run(
                "perl", "install-linux.pl", f"-targetpath={installed}", "-noprompt", cwd=unpacked
            )
        else:
            context.run("tar", "-xf", archive, "--strip-components=1", "-C", installed)
        if not (installed / _MAIN_FILE[tool]).exists():
            raise UserError(f"{name} has no {_MAIN_FILE[tool]}.")
        if kept := context.put(installed, folder, aside_name(folder)):
            context.warn(f"Replaced {folder}. The old one is {kept}.")
