"""Stored runs of outside recipes, without a job to make them."""

from llmb_run.jobs.tracking import finalise
from llmb_run.runs.run import Status
from support.recipes import new_run

NCCL = {"workload": "microbenchmark_nccl", "framework": "megatron_bridge"}


def ended(site, log="", files=None, scale=4, **record):
    """The run of a job that wrote these, and completed. `files` are relative to its directory."""
    record = {"launcher_type": "configured_sbatch", "framework": "megatron_lm", **record}
    run = new_run(site, scale, params={}, **record)
    run.log.write_text(log)
    for name, text in (files or {}).items():
        path = run.dir / name.replace("JOB", run.record.job_id)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    run.status = Status("COMPLETED", run.record.job_id, 60)
    run.remember_status()
    finalise(run, False, print)
    run.forget_result()  # so that it is read as it was stored
    return run
