"""Strategies by what their words mean. Only pages use this: a run never loads the model."""

import logging
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from django.contrib.postgres.search import SearchQuery, SearchRank, SearchVector
from django.db.models import F, Q, QuerySet
from pgvector.django import CosineDistance

from apps.accounts.models import User
from apps.memory import retrieval
from apps.memory.models import Revision
from apps.memory.models.review import OPEN

MODEL = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
WAIT_SECONDS = 3
RETRY_SECONDS = 1800
EMBEDDED_AT_ONCE = 200
RELATED = 0.2  # Cosine similarities.
DUPLICATE = 0.7

logger = logging.getLogger(__name__)


class Unavailable(RuntimeError):
    pass


class Match(NamedTuple):
    revision: Revision
    similarity: float

    @property
    def is_duplicate(self) -> bool:
        return self.similarity >= DUPLICATE


class Encoder:
    """Loads the model on first use. After a failure it refuses at once for a while, so that pages stay quick."""

    def __init__(self, name: str) -> None:
        self.name, self._lock, self._retry_at = name, threading.Lock(), 0.0
        self._parts: tuple[Any, Any] | None = None

    def __call__(self, text: str) -> list[float]:
        tokenizer, session = self._loaded()
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, feed)[0][0].mean(axis=0)
        return list((mean / np.linalg.norm(mean)).tolist())

    def _loaded(self) -> tuple[Any, Any]:
        from huggingface_hub.errors import HTTPError  # A proxy's refusal is no OSError.

        # A download may hang for minutes, and must not hold more than one of the web server's threads.
        if not self._lock.acquire(timeout=WAIT_SECONDS):
            raise Unavailable(f"The hub is still loading {self.name}, which compares strategies by meaning.")
        try:
            if not self._parts and time.monotonic() >= self._retry_at:
                self._parts = self._load()
        except (OSError, HTTPError) as error:
            logger.warning("Cannot load %s: %s", self.name, error)
            self._retry_at = time.monotonic() + RETRY_SECONDS
        finally:
            self._lock.release()
        if not self._parts:
            raise Unavailable(f"The hub could not download {self.name}, which compares strategies by meaning.")
        return self._parts

    def _load(self) -> tuple[Any, Any]:
        import onnxruntime
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(hf_hub_download(self.name, "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # The host may be timing CPU kernels.
        return tokenizer, onnxruntime.InferenceSession(hf_hub_download(self.name, "onnx/model.onnx"), options)


encode = Encoder(MODEL)


def in_use() -> Q:
    return Q(strategy__current=F("pk"))


def searchable(user: User) -> QuerySet[Revision]:
    return Revision.objects.visible_to(user).filter(in_use() | Q(state__in=OPEN)).select_related("strategy__direction")


def naming(revisions: QuerySet[Revision], text: str, limit: int = 10) -> list[Revision]:
    """Those that hold all of these very words. The model has never seen names such as wgmma."""
    title = SearchVector("title", weight="A", config="english")
    revisions.filter(words=None).update(words=title + SearchVector("when", "steps", "metric", config="english"))
    query = SearchQuery(text, config="english")
    found = revisions.filter(Q(words=query) | Q(strategy__slug=text))
    return list(found.order_by(SearchRank(F("words"), query).desc(), "pk")[:limit])


def search(revisions: QuerySet[Revision], text: str, limit: int = 10) -> list[Match]:
    return _nearest(revisions, encode(text), limit)


def similar(revision: Revision, user: User, limit: int = 5) -> list[Match]:
    others = searchable(user).filter(in_use()).exclude(strategy=revision.strategy_id)
    return _nearest(others, _meaning(revision), limit)


def _nearest(revisions: QuerySet[Revision], vector: Sequence[float], limit: int) -> list[Match]:
    for revision in revisions.filter(meaning=None).order_by("-id")[:EMBEDDED_AT_ONCE]:
        _meaning(revision)
    near = revisions.exclude(meaning=None).annotate(distance=CosineDistance("meaning", vector)).order_by("distance")
    with retrieval.searching():
        return [Match(item, 1 - item.distance) for item in near[:limit] if 1 - item.distance >= RELATED]


def _meaning(revision: Revision) -> list[float]:
    if revision.meaning is None:
        # Part by part, because long steps would otherwise drown the title.
        parts = [revision.title, revision.when, " ".join(revision.steps)]
        revision.meaning = np.mean([encode(part) for part in parts], axis=0).tolist()
        revision.save(update_fields=["meaning"])
    return list(revision.meaning)
