"""Rendering the bash script of a native job."""

import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from llmb_run import __version__
from llmb_run.config.cluster.hub import hf_home
from llmb_run.config.cluster.layers import IMAGE_VARIABLE
from llmb_run.config.cluster.model import Cluster
from llmb_run.config.cluster.slurm import flags
from llmb_run.config.placement import Options
from llmb_run.contract.records.launches import LAUNCHED_AT
from llmb_run.contract.records.spec import SPEC_FILE
from llmb_run.contract.serving_tools import AIPERF_HOME
from llmb_run.planning.job import NativeJob
from llmb_run.runs.secrets.run_secrets import UNMASKED_FILE
from llmb_run.schedulers.scripts import runtime
from llmb_run.schedulers.scripts.quoting import quote
from llmb_run.schedulers.serving import aiperf_home

if TYPE_CHECKING:
    import jinja2

# Sampling the CPU and tracing the OS would slow every node, not only those that capture.
_NSYS_OPTIONS = "-t cuda,nvtx -s none --capture-range=cudaProfilerApi --capture-range-end=stop"
_REQUIRE_NSYS = (
    'hash nsys || { echo "ERROR: $HOSTNAME has no nsys. Install it, or set profiler to torch."; '
    "exit 1; }"
)


def render_script(
    template: str,
    cluster: Cluster,
    job: NativeJob,
    run_dir: Path,
    code_dir: Path,
    scheduler_variables: Sequence[str] = (),
    step: str = "",
    **values: object,
) -> str:
    """Render a template that extends base.sh.j2, for nodes that see the run directory.

    `scheduler_variables` names the variables that the template exports for the ranks. If the job
    has several nodes, `step` is the prefix, such as `srun`, that runs a command on each of them.
    """
    spec = job.spec
    defaults = runtime.default_variables(job)
    if job.is_serving:
        defaults[AIPERF_HOME] = str(aiperf_home(cluster))
    # Containers and mpirun pass a variable on only if they are given its name.
    passed = [*scheduler_variables, *runtime.NODE_VARIABLES, *defaults, *spec.environment]
    passed.append(LAUNCHED_AT)
    container = job.container
    image = None
    if container:
        image = f'"${IMAGE_VARIABLE}"' if IMAGE_VARIABLE in spec.secrets else quote(container.image)
    pyxis_options: Options = {
        "container-workdir": str((container and container.workdir) or run_dir),
        "no-container-mount-home": None,
        # Libraries write under $HOME, and enroot's root is read-only by default.
        "container-writable": None,
    }
    return render_template(
        template,
        version=__version__,
        config=cluster.config,
        job=job,
        spec=spec,
        allocation=job.allocation,
        default_variables=defaults,
        environment={
            name: value for name, value in job.environment.items() if name not in spec.secrets
        },
        passed_variables=list(dict.fromkeys(passed)),
        run_dir=run_dir,
        code_dir=code_dir,
        hf_home=hf_home(cluster),
        python=container.python if container else runtime.job_python(cluster, job.recipe.key),
        # The script itself runs outside any container, where a node may not see our Python.
        filter_pythons=[sys.executable, "python3"],
        secret_names=job.secret_names,
        unmasked_file=UNMASKED_FILE,
        trainer=code_dir / "workload" / job.recipe.script,
        spec_file=run_dir / SPEC_FILE,
        container=container,
        quoted_image=image,
        mounts=runtime.mounts(cluster, job, run_dir, code_dir),
        pyxis_flags=flags(cluster.slurm.without_omitted(pyxis_options)),
        host_variables=runtime.HOST_VARIABLES,
        configured_caches=runtime.configured_caches(cluster, job),
        inherited_caches=runtime.inherited_caches(job),
        step=step,
        **values,
    )


def render_template(template: str, **values: object) -> str:
    """Render a template, given by its path in this package. The filter `q` quotes for bash."""
    return _templates().get_template(template).render(values)


@cache
def _templates() -> "jinja2.Environment":
    import jinja2  # slow to import, and `jobs` loads the schedulers without rendering

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parents[1]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.globals |= {"nsys_options": _NSYS_OPTIONS, "require_nsys": _REQUIRE_NSYS}
    environment.filters["q"] = quote
    return environment
