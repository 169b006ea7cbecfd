from apps.optimizer.models import parts  # noqa: F401 - It connects a signal.
from apps.optimizer.models.charges import Charge
from apps.optimizer.models.drafts import Draft, DraftStatus
from apps.optimizer.models.providers import LanguageModel
from apps.optimizer.models.queue import Ticket, Worker
from apps.optimizer.models.runs import Kind, Phase, Run, RunError, Status
from apps.optimizer.models.steps import Plan, Step, StepStatus, Writer

__all__ = [
    "Charge",
    "Draft",
    "DraftStatus",
    "Kind",
    "LanguageModel",
    "Phase",
    "Plan",
    "Run",
    "RunError",
    "Status",
    "Step",
    "StepStatus",
    "Ticket",
    "Worker",
    "Writer",
]
