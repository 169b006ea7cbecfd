"""The LLMs that admins add. A row names the variable that holds a key, so no key is ever in the database."""

import math
import os
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator, RegexValidator
from django.db import models

from apps.memory.content import storable
from apps.optimizer import llm
from apps.optimizer.models.queue import Worker

RESERVED_OPTIONS = ("model", "messages", "stream", "n")
MAX_NESTING = 32


def _check_address(address: str) -> None:
    try:
        parts = urlsplit(address)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not address.isprintable() or " " in address:
        raise ValidationError("Give an address such as https://api.openai.com/v1.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise ValidationError("An address is stored and shown, so it may hold no password and no query.")


def _check_options(options: object) -> None:
    if not isinstance(options, dict):
        raise ValidationError('Give a JSON object, such as {"reasoning_effort": "high"}.')
    if reserved := [name for name in options if name in RESERVED_OPTIONS]:
        raise ValidationError(f"The hub sets `{reserved[0]}` itself.")
    if not _is_storable(options):
        faults = f"a NUL, half of a surrogate pair, a number that is not finite, or over {MAX_NESTING} levels"
        raise ValidationError(f"The options hold {faults}.")


def _is_storable(value: Any, depth: int = 0) -> bool:
    match value:
        case dict():
            return _is_storable([*value, *value.values()], depth)
        case list():
            return depth < MAX_NESTING and all(_is_storable(item, depth + 1) for item in value)
        case str():
            return storable(value) == value
    return not isinstance(value, float) or math.isfinite(value)


def _check_name(name: str) -> None:
    if name == settings.LLM_MODEL or name in Worker.objects.online().shared().exclude(endpoint="").model_names():
        raise ValidationError("A worker's environment already offers a model of this name.")


def _price(of: str) -> models.DecimalField:
    limits = [MinValueValidator(0), MaxValueValidator(10_000)]
    text = f"Dollars for a million tokens {of}."
    return models.DecimalField(max_digits=11, decimal_places=6, validators=limits, help_text=text)


class LanguageModelQuerySet(models.QuerySet["LanguageModel"]):
    def served_here(self) -> list[str]:
        """The names of those whose key this host has, or that need none."""
        return [model.name for model in self.exclude(name=settings.LLM_MODEL) if model.has_key_here]

    def provider(self, name: str) -> llm.Provider:
        """This host's own model comes first, so that no row can send a command's task elsewhere. Raises Refused."""
        if name == settings.LLM_MODEL:
            return llm.from_environment()
        if not (model := self.filter(name=name).first()):
            raise llm.Refused(f"The model {name} is no longer configured.")
        if not model.has_key_here:
            needs = f"{model.key_variable}, with the model's address in {model.address_variable}"
            raise llm.Refused(f"This worker has no key for {name}. It needs {needs}.")
        price = model.input_price, model.output_price
        details = model.base_url, model.key_variable, model.options or {}, price, model.timeout, model.context
        return llm.Provider(model.model or model.name, *details)


class LanguageModel(models.Model):
    name = models.CharField(
        max_length=200, unique=True, validators=[_check_name], help_text="What people choose for a run."
    )
    model = models.CharField(max_length=200, blank=True, help_text="What the server calls it, if that differs.")
    base_url = models.CharField(
        "address", max_length=500, validators=[_check_address], help_text="Such as https://api.openai.com/v1."
    )
    # The prefix keeps an admin from having any other secret of a worker's sent to an address.
    key_variable = models.CharField(
        max_length=80,
        blank=True,
        validators=[RegexValidator(r"\AKERNELHUB_KEY_[A-Z0-9_]+\Z", "Give a name such as KERNELHUB_KEY_OPENAI.")],
        help_text="The name of the workers' environment variable that holds the key, such as KERNELHUB_KEY_OPENAI. "
        "Not the key itself. Empty if the server needs none.",
    )
    input_price = _price("read")
    output_price = _price("written")
    options = models.JSONField(
        null=True, blank=True, validators=[_check_options], help_text="A JSON object that is added to each request."
    )
    context = models.PositiveIntegerField(
        null=True, blank=True, validators=[MinValueValidator(1024)], help_text="In tokens. Prompts are cut to fit."
    )
    timeout = models.PositiveSmallIntegerField(
        default=900, validators=[MinValueValidator(1), MaxValueValidator(2400)], help_text="Seconds for a reply."
    )

    objects = LanguageModelQuerySet.as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    @property
    def address_variable(self) -> str:
        return f"{self.key_variable}_URL"

    @property
    def has_key_here(self) -> bool:
        """Whoever gives a host a key says where it may be sent. A row cannot send it anywhere else."""
        key, address = (os.environ.get(name, "").strip() for name in (self.key_variable, self.address_variable))
        return not self.key_variable or bool(key and address.rstrip("/") == self.base_url.rstrip("/"))


def offered_models() -> list[str]:
    """This host's LLM, and then those that a worker offers."""
    names = [settings.LLM_MODEL, *Worker.objects.online().shared().model_names()]
    return list(dict.fromkeys(filter(None, names)))


def default_model() -> str:
    """Empty where there is none."""
    return settings.LLM_MODEL or next(iter(offered_models()), "")
