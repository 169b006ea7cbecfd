from apps.optimizer.models.queue import Ticket, Worker
from apps.optimizer.models.runs import Kind, Phase, Run, RunError, Status
from apps.optimizer.models.steps import Step, StepStatus, Writer

__all__ = ["Kind", "Phase", "Run", "RunError", "Status", "Step", "StepStatus", "Ticket", "Worker", "Writer"]
