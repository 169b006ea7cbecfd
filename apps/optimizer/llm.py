"""One call to an OpenAI-compatible server. The key is read here, and removed from all that comes back."""

import hashlib
import json
import os
from decimal import Decimal
from functools import cache
from typing import TYPE_CHECKING

import msgspec
from django.conf import settings
from msgspec import Struct

from apps.memory.content import storable

if TYPE_CHECKING:
    import openai

RETRIES = 3
MAX_ERROR_CHARACTERS = 2000
CHARACTERS_PER_TOKEN = 4
SHORTEST_SECRET = 8  # Local servers are given stand-ins such as "x", which are ordinary text as well.
CONTEXT_WORDS = ("context length", "context_length", "context size", "context window", "too long")


class ProviderError(RuntimeError):
    """The server gave no reply. The message is safe to show."""


class Refused(ProviderError):
    """Asking again cannot help: the key, the model or the account is at fault."""


class ContextFull(ProviderError):
    pass


class Completion(Struct, frozen=True):
    text: str
    reasoning: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    truncated: bool = False

    @property
    def cost(self) -> Decimal:
        """In dollars, at this host's prices. Discounts for cached input are not counted."""
        reading, writing = settings.LLM_PRICE or (0, 0)
        return Decimal(f"{(self.prompt_tokens * reading + self.completion_tokens * writing) / 1e6:.6f}")


class _Message(Struct):
    content: str | None = None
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


def endpoint() -> str:
    """Tells two servers apart without showing an address, which may hold a password."""
    return hashlib.sha256(os.fsencode(_base_url())).hexdigest()


def complete(model: str, prompt: str) -> Completion:
    """Sends one user message and no sampling parameters, which is what every server and model accepts."""
    body = _post(model, prompt)
    try:
        response = msgspec.convert(json.loads(body), _Response)
        choice = response.choices[0]
    except (ValueError, IndexError) as error:
        raise ProviderError(_shown(f"The model's server answered with something other than a reply: {body}")) from error
    message, usage = choice.message, response.usage or _Usage()
    text, reasoning = message.content or message.refusal or "", message.reasoning_content or message.reasoning or ""
    return Completion(
        _clean(text),
        _clean(reasoning),
        _count(usage.prompt_tokens, prompt),
        _count(usage.completion_tokens, reasoning + text),
        choice.finish_reason == "length",
    )


def _post(model: str, prompt: str) -> str:
    import httpx2
    import openai

    if not (_key().isascii() and _key().isprintable()):
        raise Refused("OPENAI_API_KEY holds a character that no key has.")
    try:
        completions = _client(_base_url(), _key(), settings.LLM_TIMEOUT).chat.completions
        return completions.with_raw_response.create(
            model=model, messages=[{"role": "user", "content": prompt}], extra_body=settings.LLM_OPTIONS
        ).text
    except openai.APIStatusError as error:
        kind = ProviderError
        if error.status_code in (401, 402, 403, 404) or error.code == "insufficient_quota":
            kind = Refused
        elif error.status_code in (400, 413) and any(words in error.response.text for words in CONTEXT_WORDS):
            kind = ContextFull
        raise kind(_shown(f"The model's server answered {error.status_code}: {error.response.text}")) from None
    except openai.APIError as error:
        raise ProviderError(_shown(f"The model's server gave no answer: {error} {error.__cause__ or ''}")) from None
    except (UnicodeError, httpx2.InvalidURL):
        raise Refused("OPENAI_BASE_URL is not a valid address.") from None


@cache
def _client(base_url: str, key: str, timeout: float) -> "openai.OpenAI":
    import openai

    return openai.OpenAI(base_url=base_url, api_key=key or "none", timeout=timeout, max_retries=RETRIES)


def _base_url() -> str:
    return os.environ.get("OPENAI_BASE_URL", "").strip() or "https://api.openai.com/v1"


def _key() -> str:
    return os.environ.get("OPENAI_API_KEY", "").strip()


def _count(reported: int | None, text: str) -> int:
    """Budgets must hold on a server that reports no usage."""
    return reported if reported and 0 < reported < 2**31 else len(text) // CHARACTERS_PER_TOKEN


def _clean(text: str) -> str:
    key = _key()
    return storable(text.replace(key, "[key]") if len(key) >= SHORTEST_SECRET else text)


def _shown(message: str) -> str:
    return _clean(message)[:MAX_ERROR_CHARACTERS].strip()
