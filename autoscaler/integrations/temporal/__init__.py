"""Scales a pool of Temporal workers.

By a task queue's backlog: `report_backlog` outside the pool, and `run_worker` inside it.
From a workflow: register `scaling_activities` on a worker, and call `WorkflowPool`.
"""

try:
    import temporalio  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "temporalio":
        raise
    raise ModuleNotFoundError(
        "the Temporal integration needs the temporalio package: pip install 'workforce-autoscaler[temporal]'",
        name=error.name,
    ) from None

from autoscaler.integrations.temporal.activities import scaling_activities
from autoscaler.integrations.temporal.backlog import report_backlog
from autoscaler.integrations.temporal.messages import ScaleResult
from autoscaler.integrations.temporal.worker import run_worker
from autoscaler.integrations.temporal.workflow_pool import WorkflowPool

__all__ = ["ScaleResult", "WorkflowPool", "report_backlog", "run_worker", "scaling_activities"]
