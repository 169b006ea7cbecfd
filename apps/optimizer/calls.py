"""One request to an LLM, within the budget of the team that pays for it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from decimal import Decimal

from apps.accounts.models import Team
from apps.optimizer import llm
from apps.optimizer.models import Charge, LanguageModel
from apps.optimizer.models.charges import OverBudget

WAIT_SECONDS = 2.0


@dataclass
class Call:
    prompt: str
    completion: llm.Completion = field(default_factory=lambda: llm.Completion(""))
    error: llm.ProviderError | None = None
    charge: Charge | None = None

    def settle(self) -> None:
        """Belongs in the transaction that stores the reply."""
        if self.charge:
            self.charge.settle(self.completion.cost)


def make(
    model: str,
    prompt: str,
    *,
    payer: Team | None,
    holder: object,
    budgeted: bool = False,
    shorter: Callable[[], str] | None = None,
) -> Call | None:
    """None, after a pause, if the team's other requests have to end first. `budgeted` is for a budget of its own."""
    call, has_budget = Call(prompt), bool(payer and payer.monthly_budget is not None)
    highest = Decimal(0)
    try:
        provider = LanguageModel.objects.provider(model)
        if (budgeted or has_budget) and not provider.price:
            raise llm.Refused("A budget in dollars applies, but the model's worker has no KERNELHUB_LLM_PRICE.")
        if has_budget and any(provider.price or ()):
            provider = provider.limited()
        if budgeted or has_budget:
            highest = provider.highest_cost(prompt)
        if payer:
            life = timedelta(seconds=2 * (llm.RETRIES + 1) * provider.timeout)
            call.charge = Charge.objects.reserve(payer, str(holder), highest, life)
            if not call.charge:
                time.sleep(WAIT_SECONDS)
                return None
        _send(call, provider, shorter)
    except OverBudget as error:
        call.error = llm.Refused(str(error))
    except llm.TimedOut as error:
        call.error, call.completion = error, llm.Completion("", cost=highest)
    except llm.ProviderError as error:
        call.error = error
    return call


def _send(call: Call, provider: llm.Provider, shorter: Callable[[], str] | None) -> None:
    """Some servers cut a long prompt without a word, so a context that is known is not put to the test."""
    if not shorter or provider.has_room_for(call.prompt):
        try:
            call.completion = llm.complete(provider, call.prompt)
            return
        except llm.ContextFull:
            if not shorter:
                raise
    call.prompt = shorter()
    call.completion = llm.complete(provider, call.prompt)
