"""What `submit` and `exemplar` do with their planned jobs: list, show or submit them."""

from collections.abc import Sequence

from llmb_run.cli.options import SubmitMode
from llmb_run.cli.views.plan import show_data_files, show_plan
from llmb_run.config.cluster.model import Cluster
from llmb_run.planning.job import Job
from llmb_run.runs.tags import check_tag


def dispatch(jobs: Sequence[Job], cluster: Cluster, mode: SubmitMode) -> None:
    """Do what the flags ask for. A plain dry run skips the slow import of the schedulers."""
    check_tag(mode.tag)
    show_data_files(jobs)
    if mode.dry_run and not (mode.show_script or mode.resume):
        show_plan(jobs, mode.heading, mode.as_json)
    else:
        from llmb_run.cli.views.submission import send_or_show

        send_or_show(jobs, cluster, mode)
