"""One call to an OpenAI-compatible server. The key is read here, and removed from all that comes back."""

import hashlib
import json
import os
import re
from contextlib import suppress
from decimal import ROUND_UP, Decimal
from functools import cache
from typing import TYPE_CHECKING, Any, Self

import msgspec
from django.conf import settings
from msgspec import Struct

from apps.memory.content import storable

if TYPE_CHECKING:
    import openai

OWN_KEY = "OPENAI_API_KEY"
RETRIES = 3
MAX_ERROR_CHARACTERS = 2000
CHARACTERS_PER_TOKEN = 4
SHORTEST_SECRET = 8  # Local servers are given stand-ins such as "x", which are ordinary text as well.
CONTEXT_WORDS = ("context length", "context_length", "context size", "context window", "too long")
REPLY_LIMITS = ("max_completion_tokens", "max_tokens")
USUAL_REPLY_TOKENS, FEWEST_REPLY_TOKENS = 32_768, 1024
FRAMING_TOKENS = 256  # What a chat template adds to a prompt.


class ProviderError(RuntimeError):
    """The server gave no reply. The message is safe to show."""


class Refused(ProviderError):
    """Asking again cannot help: the key, the model or the account is at fault."""


class TimedOut(ProviderError):
    """The server has the request, and may well finish it and bill for it."""


class ContextFull(ProviderError):
    pass


class Provider(Struct, frozen=True):
    """A model on a server. It names its key, and never holds it."""

    model: str
    base_url: str
    key_variable: str
    options: dict[str, Any]
    price: tuple[Decimal, Decimal] | None  # Dollars for a million tokens read and written.
    timeout: float
    context: int | None = None

    @property
    def reply_limit(self) -> int | None:
        limits = (self.options.get(name) for name in REPLY_LIMITS)
        return max((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)

    def limited(self) -> Self:
        """With a limit on the length of a reply, and so on its cost."""
        options = {name: value for name, value in self.options.items() if name not in REPLY_LIMITS}
        limited = msgspec.structs.replace(self, options=options | {"max_tokens": USUAL_REPLY_TOKENS})
        return self if self.reply_limit else limited

    def cost(self, read: int, written: int) -> Decimal:
        """Discounts for cached input are not counted."""
        reading, writing = self.price or (Decimal(0), Decimal(0))
        return ((read * reading + written * writing) / 10**6).quantize(Decimal("1e-6"), ROUND_UP)

    def highest_cost(self, prompt: str) -> Decimal:
        """No token is shorter than a byte."""
        return self.cost(len(prompt.encode()) + FRAMING_TOKENS, self.reply_limit or USUAL_REPLY_TOKENS)

    def has_room_for(self, prompt: str) -> bool:
        """Code takes about three characters a token, and a third of the context is left for the reply."""
        return self.context is None or len(prompt) <= 2 * self.context


class Completion(Struct, frozen=True):
    text: str
    reasoning: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False
    cost: Decimal = Decimal(0)
    dropped: tuple[str, ...] = ()  # The options that the server refused.


class _Part(Struct):
    text: str = ""


class _Message(Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None  # DeepSeek, llama.cpp
    reasoning: str | None = None  # vLLM, Ollama


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Response(Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


def from_environment() -> Provider:
    price = (Decimal(str(settings.LLM_PRICE[0])), Decimal(str(settings.LLM_PRICE[1]))) if settings.LLM_PRICE else None
    base_url = os.environ.get("OPENAI_BASE_URL", "").strip() or "https://api.openai.com/v1"
    return Provider(settings.LLM_MODEL, base_url, OWN_KEY, settings.LLM_OPTIONS, price, settings.LLM_TIMEOUT)


def endpoint() -> str:
    """Tells two servers apart without showing an address, which may hold a password."""
    return hashlib.sha256(os.fsencode(from_environment().base_url)).hexdigest()


def warm_up(provider: Provider) -> None:
    """Make the client, which takes a second and opens no connection. A bad address is left for a call to report."""
    import httpx2

    with suppress(UnicodeError, httpx2.InvalidURL):
        _ = _client_of(provider).chat.completions.with_raw_response


def complete(provider: Provider, prompt: str) -> Completion:
    """Sends one user message and the configured options alone, which is what every server and model accepts."""
    body, options = _post(provider, prompt)
    try:
        response = msgspec.convert(json.loads(body), _Response)
        choice = response.choices[0]
    except (ValueError, IndexError) as error:
        message = f"The model's server answered with something other than a reply: {body}"
        raise ProviderError(_shown(message, provider)) from error
    said, usage = choice.message, response.usage or _Usage()
    content = "".join(part.text for part in said.content) if isinstance(said.content, list) else said.content
    text, reasoning = content or said.refusal or "", said.reasoning_content or said.reasoning or ""
    tokens = _count(usage.prompt_tokens, prompt), _count(usage.completion_tokens, reasoning + text)
    return Completion(
        _clean(text, provider),
        _clean(reasoning, provider),
        *tokens,
        truncated=choice.finish_reason == "length",
        cost=provider.cost(*tokens),
        dropped=tuple(name for name in provider.options if name not in (*options, *REPLY_LIMITS)),
    )


def _post(provider: Provider, prompt: str) -> tuple[str, dict[str, Any]]:
    """The body of the answer, and the options that the server took."""
    import httpx2
    import openai

    key, options = _key(provider), provider.options
    if not (key.isascii() and key.isprintable()):
        raise Refused(f"{provider.key_variable} holds a character that no key has.")
    while True:
        try:
            create = _client_of(provider).chat.completions.with_raw_response.create
            answer = create(model=provider.model, messages=[{"role": "user", "content": prompt}], extra_body=options)
            return answer.text, options
        except openai.APIStatusError as error:
            amended = _amended(options, error.response.text) if error.status_code in (400, 422) else options
            if amended == options:
                message = f"The model's server answered {error.status_code}: {error.response.text}"
                raise _kind(error)(_shown(message, provider)) from None
            options = amended
        except openai.APIError as error:
            message = f"The model's server gave no answer: {error} {error.__cause__ or ''}"
            kind = TimedOut if isinstance(error.__cause__, httpx2.ReadTimeout) else ProviderError
            raise kind(_shown(message, provider)) from None
        except (UnicodeError, httpx2.InvalidURL):
            raise Refused("The model's address (OPENAI_BASE_URL, or on its page) is not valid.") from None


def _amended(options: dict[str, Any], complaint: str) -> dict[str, Any]:
    """Without what a server complains of. A limit on the reply is renamed or lowered, and never dropped."""
    for name, value in options.items():
        others = {key: item for key, item in options.items() if key != name}
        named = re.search(rf"\b{re.escape(name)}\b", complaint)
        if name not in REPLY_LIMITS:
            if named and not any(words in complaint for words in CONTEXT_WORDS):
                return others
        elif name == "max_tokens" and "Use 'max_completion_tokens'" in complaint:
            return others | {"max_completion_tokens": value}
        elif (named or "in the completion" in complaint) and isinstance(value, int) and value > FEWEST_REPLY_TOKENS:
            return others | {name: value // 2}
    return options


def _kind(error: "openai.APIStatusError") -> type[ProviderError]:
    if error.status_code in (401, 402, 403, 404) or error.code == "insufficient_quota":
        return Refused
    if error.status_code in (400, 413) and any(words in error.response.text for words in CONTEXT_WORDS):
        return ContextFull
    return ProviderError


def _client_of(provider: Provider) -> "openai.OpenAI":
    return _client(provider.base_url, _key(provider), provider.timeout, provider.key_variable == OWN_KEY)


@cache
def _client(base_url: str, key: str, timeout: float, is_the_environments: bool) -> "openai.OpenAI":
    """The library makes headers of OPENAI_ variables, secret ones too. Those are for the environment's server alone."""
    import openai

    names = [] if is_the_environments else [name for name in os.environ if name.startswith("OPENAI_")]
    withheld = {name: os.environ.pop(name) for name in names}
    try:
        return openai.OpenAI(base_url=base_url, api_key=key or "none", timeout=timeout, max_retries=RETRIES)
    finally:
        os.environ.update(withheld)


def _key(provider: Provider) -> str:
    return os.environ.get(provider.key_variable, "").strip()


def _count(reported: int | None, text: str) -> int:
    """Budgets must hold on a server that reports no usage."""
    return reported if reported and 0 < reported < 2**31 else len(text) // CHARACTERS_PER_TOKEN


def _clean(text: str, provider: Provider) -> str:
    key = _key(provider)
    return storable(text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text)


def _shown(message: str, provider: Provider) -> str:
    return _clean(message, provider)[:MAX_ERROR_CHARACTERS].strip()
