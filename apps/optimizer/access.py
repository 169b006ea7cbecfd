"""Who may steer a run."""

from django.core.exceptions import PermissionDenied

from apps.accounts.models import Role, User
from apps.optimizer.models import Run


def controls(user: User, run: Run) -> bool:
    """Whether this person may cancel, resume and steer the run."""
    if not user.has_role(Role.ENGINEER):
        return False
    return run.author_id == user.pk or user.has_role(Role.ADMIN) or run.revision.task.managed_by(user)


def require_control(user: User, run: Run) -> Run:
    if not controls(user, run):
        raise PermissionDenied("Only whoever started a run, the task's engineers and admins may steer it.")
    return run
