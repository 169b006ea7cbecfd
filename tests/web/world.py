"""A task with everything that can hang from it, for tests of pages. Every free text in it holds markup."""

import itertools
from types import SimpleNamespace

import pytest
from django.core.cache import cache
from django.utils import timezone
from msgspec.structs import replace

from apps.accounts.models import Invitation, Role, Scope, Token, User
from apps.benchmarks.judge.verdict import KernelTime, ProbeResult
from apps.benchmarks.models import Device, Evaluation, Task
from apps.memory.content import Content
from apps.memory.models import Annotation, Direction, Evidence, Strategy, Transition
from apps.optimizer.models import Draft, LanguageModel, Run, Ticket, Worker
from tests.memory.verdicts import GPU, TASK, failed, passed

MARKUP = "<img src=x onerror=alert(1)>"
SECRET = "Quokka"
numbers = itertools.count()


def kernel_of(revision, author=None, parent=None):
    source = f"class ModelNew:  # {MARKUP} {SECRET}\n    attempt = {next(numbers)}\n"
    return revision.add_kernel(source, author=author, parent=parent)


def measure(kernel, speedup, *, device=GPU, confirmed=True, disturbed=False):
    verdict = passed(speedup, device=device, kernels=[KernelTime(MARKUP, 0.2, 1, True)])
    verdict = replace(verdict, probes=[ProbeResult("normal", 1e-7, 1e-7, 1e-4)])
    verdict = replace(verdict, timing=replace(verdict.timing, disturbed=disturbed))
    known = Device.objects.register(device)
    return Evaluation.objects.record(kernel.revision, kernel, known, verdict, confirmed=confirmed)


def finished_run(revision, author, direction=None):
    device, now = Device.objects.register(GPU), timezone.now()
    run = Run.objects.start(revision, device, author=author, model=MARKUP, hint=MARKUP, notes=[MARKUP])
    run.baseline = Evaluation.objects.record(revision, None, device, passed(1.0))
    broken, fast = kernel_of(revision), kernel_of(revision)
    said = {"writer": "llm", "status": "judged", "prompt": MARKUP, "reply": MARKUP, "direction": direction}
    rejection = Evaluation.objects.record(revision, broken, device, failed(MARKUP))
    run.steps.create(number=1, kernel=broken, evaluation=rejection, finished_at=now, **said)
    win = measure(fast, 2.1, confirmed=False)
    run.steps.create(number=2, kernel=fast, evaluation=win, gain=0.7, finished_at=now, **said)
    run.steps.first().plans.create(text=MARKUP, faults=[MARKUP])
    run.steps.update(idea=MARKUP)
    run.result, run.status, run.phase, run.started_at, run.finished_at = measure(fast, 2), "finished", "done", now, now
    run.save()
    Ticket.objects.filter(run=run).delete()
    return run


def curated(run, author, reviewer):
    """A promoted strategy with an outcome, an edit of it that awaits review, and annotations on all that takes them."""
    direction, transition = Direction.objects.first(), Transition.objects.first()
    content = Content(MARKUP, MARKUP, [MARKUP], [MARKUP], MARKUP, example=f"# {MARKUP}", recipe=f"# {MARKUP}")
    promoted = Strategy.objects.propose(direction, content, author=author)
    promoted.promote(reviewer, MARKUP)
    for step in run.steps.all():
        Evidence.objects.record(parent=run.baseline, child=step.evaluation, direction=direction, revision=promoted)
    proposal = promoted.edit(author, replace(content, when=f"{MARKUP} again"))
    Annotation.objects.write(transition, author, MARKUP)
    Annotation.objects.write(promoted, author, MARKUP, guidance=True)
    annotation = Annotation.objects.write(run.result.kernel, author, f"{MARKUP} {SECRET}", line=1, guidance=True)
    places = {"direction": direction, "transition": transition, "strategy": promoted.strategy}
    return places | {"proposal": proposal, "annotation": annotation}


def bearer(user, scope=Scope.REVIEW, **options):
    secret = Token.objects.create(user, name=MARKUP, scope=scope, **options)[1]
    return {"Authorization": f"Bearer {secret}"}


@pytest.fixture(autouse=True)
def forget_failed_sign_ins():
    cache.clear()


@pytest.fixture
def admin(db):
    return User.objects.create_user("admin", password="password", role=Role.ADMIN)


@pytest.fixture
def device(db):
    return Device.objects.register(GPU)


@pytest.fixture
def revision(owner):
    return Task.objects.create(name="Norm", author=owner).revise(TASK)


@pytest.fixture
def world(owner, team, admin, device, library):
    task = Task.objects.create(name=f"{SECRET} {MARKUP}", suite=f"{SECRET} {MARKUP}", team=team, author=owner)
    revision = task.revise(f"# {MARKUP} {SECRET}\n{TASK}", author=owner)
    run = finished_run(revision, owner, Direction.objects.first())
    invitation = Invitation(invitee=MARKUP, sender=admin)
    link = invitation.issue()
    bearer(owner)
    return SimpleNamespace(
        task=task,
        revision=revision,
        run=run,
        kernel=run.result.kernel,
        evaluation=run.result,
        board=revision.boards.get(),
        device=device,
        worker=Worker.objects.create(host=MARKUP, device=device, local_id="cuda:0"),
        model=LanguageModel.objects.create(name=MARKUP, base_url="http://127.0.0.1:1", input_price=1, output_price=2),
        draft=Draft.objects.create(author=owner, description=MARKUP, source=f"# {MARKUP}", error=MARKUP, device=device),
        benched=Run.objects.create(revision=revision, device=device, idempotency_key="bench-1", status="cancelled"),
        team=team,
        owner=owner,
        invitation=invitation,
        link=link,
        token=Token.objects.get(),
        **curated(run, owner, admin),
    )
