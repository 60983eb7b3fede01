"""Scales a pool from Temporal workflows: register `scaling_activities` on a worker, and call `WorkflowPool`."""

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
from autoscaler.integrations.temporal.messages import ScaleResult
from autoscaler.integrations.temporal.workflow_pool import WorkflowPool

__all__ = ["ScaleResult", "WorkflowPool", "scaling_activities"]
