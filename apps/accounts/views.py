from django.contrib import messages
from django.contrib.auth import login
from django.contrib.auth.decorators import login_not_required
from django.db.models import Count
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from apps.accounts.access import Request, requires, submitted
from apps.accounts.forms import InvitationForm, JoinForm, PersonForm, TeamForm, TokenForm
from apps.accounts.models import Invitation, InvitationSpent, Role, Team, Token, User
from apps.accounts.paging import page_of


@login_not_required
@never_cache
def join(request: Request, secret: str) -> HttpResponse:
    invitation = Invitation.objects.with_secret(secret).first()
    if invitation is None:
        return render(request, "accounts/spent.html", status=404)
    request.session["invitation"] = invitation.pk  # Single sign-on finds it here.
    form = JoinForm(submitted(request))
    if form.is_valid():
        user = form.save(commit=False)
        try:
            invitation.admit(user)
        except InvitationSpent:
            return render(request, "accounts/spent.html", status=404)
        login(request, user)
        return redirect("home")
    return render(request, "accounts/join.html", {"form": form, "invitation": invitation})


@never_cache
def account(request: Request) -> HttpResponse:
    form, secret = TokenForm(submitted(request), user=request.user), ""
    if form.is_valid():
        form, secret = TokenForm(user=request.user), form.issue()
    context = {"form": form, "secret": secret, "tokens": Token.objects.filter(user=request.user)}
    return render(request, "accounts/account.html", context)


@require_POST
def revoke_token(request: Request, key: str) -> HttpResponse:
    token = get_object_or_404(Token, user=request.user, token_key=key)
    token.delete()
    messages.success(request, f"The token “{token}” no longer works.")
    return redirect("account")


def people(request: Request) -> HttpResponse:
    context = {
        "page": page_of(request, User.objects.order_by("-is_active", "username").prefetch_related("teams"), 50),
        "teams": Team.objects.annotate(size=Count("members")).order_by("name"),
        "invitations": Invitation.objects.open(),
    }
    return render(request, "accounts/people.html", context)


@requires(Role.ADMIN)
@never_cache
def invite(request: Request) -> HttpResponse:
    form, link = InvitationForm(submitted(request), instance=Invitation(sender=request.user)), ""
    if form.is_valid():
        link = request.build_absolute_uri(form.save(commit=False).issue())
        form.save_m2m()
    return render(request, "accounts/invite.html", {"form": form, "link": link})


@requires(Role.ADMIN)
@require_POST
def revoke_invitation(request: Request, pk: int) -> HttpResponse:
    get_object_or_404(Invitation, pk=pk).delete()
    messages.success(request, "The invitation no longer works.")
    return redirect("people")


@requires(Role.ADMIN)
def person(request: Request, pk: int) -> HttpResponse:
    form = PersonForm(submitted(request), instance=get_object_or_404(User, pk=pk), admin=request.user)
    if form.is_valid():
        messages.success(request, f"Saved {form.save()}.")
        return redirect("people")
    return render(request, "accounts/person.html", {"form": form, "person": form.instance})


@requires(Role.ADMIN)
@require_POST
@never_cache
def password_link(request: Request, pk: int) -> HttpResponse:
    user = get_object_or_404(User, pk=pk)
    form = PersonForm(instance=user, admin=request.user)
    context = {"form": form, "person": user, "link": request.build_absolute_uri(user.password_link())}
    return render(request, "accounts/person.html", context)


@requires(Role.ADMIN)
def team(request: Request, pk: int | None = None) -> HttpResponse:
    form = TeamForm(submitted(request), instance=None if pk is None else get_object_or_404(Team, pk=pk))
    if form.is_valid():
        messages.success(request, f"Saved the team {form.save()}.")
        return redirect("people")
    return render(request, "accounts/team.html", {"form": form})
