import math
from typing import Any

import msgspec
from django import template

from apps.memory.models import Revision, State, waiting_for
from apps.memory.models.review import Reviewed
from apps.memory.terms import Terms

register = template.Library()

TONES = {State.PROPOSED: "info", State.CHANGES_REQUESTED: "warn", State.PROMOTED: "good", State.REJECTED: "bad"}

register.filter("waiting", waiting_for)


@register.filter
def as_terms(stored: dict[str, Any]) -> Terms:
    return msgspec.convert(stored, Terms)


@register.filter
def ratio(gain: float) -> str:
    """A gain as the speedup that it stands for."""
    return f"{math.exp(gain):.2f}×"


@register.filter
def signed(number: float) -> str:
    return f"{number:+.2f}".replace("-", "−") if round(number, 2) else "0"


@register.filter
def heat(value: float) -> str:
    return "cold" if value < -0.005 else f"heat{min(5, round(max(value, 0) / 0.06))}"


@register.inclusion_tag("memory/parts/state.html")
def state(item: Reviewed) -> dict[str, Any]:
    label, tone = item.get_state_display().lower(), TONES.get(State(item.state), "")
    if isinstance(item, Revision) and item.state == State.PROMOTED and not item.is_current:
        label, tone = "retired" if item.strategy.retired else "replaced", ""
    return {"label": label, "tone": tone, "private": bool(item.team_id)}
