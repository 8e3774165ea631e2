"""Running a recipe's own set-up commands."""

import platform
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from string import Template

from llmb_run.recipes.declarations import SetupTask, fingerprint
from llmb_run.recipes.setup.step import Kind, RecipeContext, SetupStep, with_path
from llmb_run.recipes.setup.steps.venvs import login_node_env, uv_folder


def task_steps(context: RecipeContext) -> Iterator[SetupStep]:
    """Yield a step for each task. Only `sbatch` tasks are jobs; the others run on this node."""
    folder = context.recipe.folder
    for number, task in enumerate(context.declared.setup.all_tasks, 1):
        scripts = [path.read_bytes() for path in _files_named(task, folder)]
        yield SetupStep(
            name=f"task {number}, {task.name}",
            kind=Kind.TASK,
            fingerprint=fingerprint(
                task.model_dump(), scripts, _environment(context, task)["GPU_TYPE"]
            ),
            work=partial(_run, context, task),
        )


def _run(context: RecipeContext, task: SetupTask) -> None:
    folder = context.recipe.folder
    env = _environment(context, task)
    if task.job_type != "sbatch":
        context.run_to_end("bash", "-c", task.cmd, cwd=folder, env=env, name="The task")
    # sbatch reads a script's #SBATCH lines only if it is given the script itself.
    elif _is_script(task, folder):
        context.run_job(task.cmd, env)
    else:
        context.run_job(f"--wrap={shlex.quote(task.cmd)}", env)


def _environment(context: RecipeContext, task: SetupTask) -> dict[str, str]:
    if task.job_type == "sbatch" and context.node_architecture != platform.machine():
        # The venv's programs would not run on the node.
        env = with_path(context.env, [uv_folder(context, context.node_architecture)])
    else:
        env = login_node_env(context)
    env |= context.slurm_variables(task.requires_gpus)
    return env | {name: Template(value).safe_substitute(env) for name, value in task.env.items()}


def _files_named(task: SetupTask, folder: Path) -> list[Path]:
    """Return the scripts among the command's words. If one is edited, the task runs again."""
    paths = (folder / word for word in task.cmd.split() if word.endswith((".sh", ".py")))
    return [path for path in paths if path.is_file()]


def _is_script(task: SetupTask, folder: Path) -> bool:
    """Whether the command is just one of the recipe's scripts, with its arguments."""
    if set(task.cmd.strip()) & set(";&|<>\n"):
        return False
    path = folder / task.cmd.split()[0]
    return path.is_file() and path.read_bytes().startswith(b"#!")
