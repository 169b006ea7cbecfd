import hashlib
import secrets
from datetime import datetime, timedelta
from typing import Self

from django.contrib.auth.models import AbstractUser
from django.contrib.auth.tokens import default_token_generator
from django.core.validators import MinValueValidator
from django.db import models, transaction
from django.urls import reverse
from django.utils import timezone
from django.utils.http import urlsafe_base64_encode
from knox.models import AbstractAuthToken

INVITATION_LIFE = timedelta(days=7)
TOKEN_DAYS, MAX_TOKEN_DAYS = 90, 365


class Role(models.IntegerChoices):
    """Each role may do all that the ones before it may."""

    VIEWER = 1
    ENGINEER = 2
    REVIEWER = 3
    ADMIN = 4


class Team(models.Model):
    name = models.CharField(max_length=80, unique=True)
    monthly_budget = models.DecimalField(
        max_digits=12,
        decimal_places=2,
        null=True,
        blank=True,
        validators=[MinValueValidator(0)],
        help_text="Dollars that it may spend on LLMs in a calendar month. Empty for no limit.",
    )
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name


class User(AbstractUser):  # type: ignore[django-manager-missing]  # knox has no types.
    role = models.PositiveSmallIntegerField(choices=Role, default=Role.VIEWER)
    teams = models.ManyToManyField(Team, related_name="members", blank=True)

    def has_role(self, role: Role) -> bool:
        return self.is_active and self.role >= role

    def password_link(self) -> str:
        """The path at which this person sets a new password, once."""
        secret = default_token_generator.make_token(self)
        return reverse("set_password", args=[urlsafe_base64_encode(b"%d" % self.pk), secret])


class InvitationSpent(Exception):
    pass


def _invitation_expiry() -> datetime:
    return timezone.now() + INVITATION_LIFE


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class InvitationQuerySet(models.QuerySet["Invitation"]):
    def open(self) -> Self:
        """An invitation is only as good as its sender: one by the hub itself lapses once there is an admin."""
        admins = User.objects.filter(role=Role.ADMIN, is_active=True)
        backed = models.Q(sender__in=admins) | models.Q(~models.Exists(admins), sender=None)
        return self.filter(backed, expires_at__gt=timezone.now())

    def with_secret(self, secret: str) -> Self:
        return self.open().filter(digest=_digest(secret))

    def first_admin_link(self) -> str | None:
        """The path at which the first admin is created, or None once there is one. Earlier links stop working."""
        self.filter(sender=None).delete()
        if User.objects.filter(role=Role.ADMIN, is_active=True).exists():
            return None
        return Invitation(role=Role.ADMIN).issue()


class Invitation(models.Model):
    """A link that creates one account. Only a digest of its secret is stored."""

    digest = models.CharField(max_length=64, unique=True)
    invitee = models.CharField(max_length=150)
    role = models.PositiveSmallIntegerField(choices=Role, default=Role.ENGINEER)
    teams = models.ManyToManyField(Team, related_name="+", blank=True)
    sender = models.ForeignKey(User, models.CASCADE, null=True, blank=True, related_name="+")
    expires_at = models.DateTimeField(default=_invitation_expiry)

    objects = InvitationQuerySet.as_manager()

    class Meta:
        ordering = ["-id"]

    def __str__(self) -> str:
        return self.invitee

    def issue(self) -> str:
        """Save under a new secret, and return the path that holds it."""
        secret = secrets.token_urlsafe(32)
        self.digest = _digest(secret)
        self.save()
        return reverse("join", args=[secret])

    @transaction.atomic
    def admit(self, user: User) -> None:
        teams = list(self.teams.all())
        if not Invitation.objects.open().filter(pk=self.pk).delete()[1].get(self._meta.label):
            raise InvitationSpent
        user.role = self.role
        user.save()
        user.teams.set(teams)


class Scope(models.IntegerChoices):
    """The highest role in which a token acts."""

    READ = Role.VIEWER.value
    SUBMIT = Role.ENGINEER.value
    REVIEW = Role.REVIEWER.value
    ADMIN = Role.ADMIN.value


class Token(AbstractAuthToken):
    name: "models.CharField[str, str]" = models.CharField(max_length=80)
    scope: "models.IntegerField[int, int]" = models.PositiveSmallIntegerField(choices=Scope, default=Scope.READ)
    last_used_at: "models.DateTimeField[datetime | None, datetime | None]" = models.DateTimeField(null=True, blank=True)
    # A leaked token must not live on in the tokens that it made.
    maker: "models.ForeignKey[Token | None, Token | None]" = models.ForeignKey(
        "self", models.CASCADE, null=True, blank=True, related_name="+"
    )

    class Meta:
        ordering = ["-created"]

    def __str__(self) -> str:
        return self.name

    def note_use(self) -> None:
        now = timezone.now()
        if not self.last_used_at or now - self.last_used_at > timedelta(minutes=1):
            Token.objects.filter(pk=self.pk).update(last_used_at=now)
