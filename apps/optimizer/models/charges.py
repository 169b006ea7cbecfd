"""What teams spend on LLMs. The most that a request can cost is set aside before it is sent."""

from datetime import timedelta
from decimal import Decimal
from typing import Self

from django.db import models, transaction
from django.db.models.functions import Now, TruncMonth

from apps.accounts.models import Team, User


class OverBudget(Exception):
    """The month's budget has no room for a request. The message is for the person who asked."""


class ChargeQuerySet(models.QuerySet["Charge"]):
    def this_month(self) -> Self:
        return self.filter(created_at__gte=TruncMonth(Now()))

    def total(self) -> Decimal:
        return self.aggregate(total=models.Sum("dollars", default=Decimal(0)))["total"]

    def by_team(self) -> dict[int, Decimal]:
        return dict(self.values_list("team").annotate(models.Sum("dollars")).order_by())

    def reserve(self, team: Team, holder: str, dollars: Decimal, life: timedelta) -> "Charge | None":
        """None while the requests under way leave no room. Raises OverBudget if their ending will not make any."""
        # A holder asks again only if its worker died. That request may have been billed, so it stays charged in full.
        self.filter(team=team, holder=holder, open_until__gt=Now()).update(open_until=None)
        with transaction.atomic():
            budget = Team.objects.select_for_update(no_key=True).get(pk=team.pk).monthly_budget
            month = self.filter(team=team).this_month()
            if budget is None or not dollars or month.total() + dollars <= budget:
                return self.create(team=team, holder=holder, dollars=dollars, open_until=Now() + life)
            left = budget - month.exclude(open_until__gt=Now()).total()
        if dollars > left:
            raise OverBudget(
                f"{team} has ${max(left, 0):,.2f} left of its ${budget:,.2f} for this month, "
                f"and the next request could cost ${dollars:,.2f}."
            )
        return None


class Charge(models.Model):
    team = models.ForeignKey(Team, models.CASCADE, related_name="charges")
    holder = models.CharField(max_length=40, help_text="What asked, such as run 7.")
    dollars = models.DecimalField(max_digits=16, decimal_places=6)
    open_until = models.DateTimeField(null=True, blank=True, help_text="Set while the request is under way.")
    created_at = models.DateTimeField(db_default=Now())

    objects = ChargeQuerySet.as_manager()

    class Meta:
        indexes = [models.Index(name="charge_by_month", fields=["team", "created_at"], include=["dollars"])]

    def __str__(self) -> str:
        return f"${self.dollars} for {self.holder}"

    def settle(self, dollars: Decimal) -> None:
        self.dollars, self.open_until = dollars, None
        self.save(update_fields=["dollars", "open_until"])


def payer(author: User | None, owners: Team | None = None) -> Team | None:
    """The task's team if the author is in it, else the author's first team, else the task's."""
    teams = list(author.teams.order_by("id")) if author else []
    return teams[0] if teams and owners not in teams else owners
