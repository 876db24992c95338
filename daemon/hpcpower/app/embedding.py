"""Sentence embeddings for the sb+* models."""

import sys
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from hpcpower.domain.errors import InputError
from hpcpower.learning.forest import Array
from hpcpower.predict.published import Embedder
from hpcpower.predict.settings import ModelSettings

MAX_CACHED_TEXTS = 100_000  # 150 MB


class SentenceEmbedder:
    def __init__(self, source: str) -> None:
        try:
            from sentence_transformers import SentenceTransformer
            from transformers.utils.logging import disable_progress_bar
        except ImportError as error:
            raise InputError("The sb+* models need sentence-transformers: pip install 'hpcpower[sbert]'") from error
        if not sys.stderr.isatty():  # it would land among the daemon's log lines
            disable_progress_bar()  # type: ignore[no-untyped-call]
        try:
            self._model = SentenceTransformer(source, device="cpu", model_kwargs={"use_safetensors": True})
        except (OSError, ValueError) as error:
            raise InputError(
                f"Cannot load the embedding model {source}: {error}. Without a network, copy the model's folder here "
                "and give its path as embedding_model."
            ) from error
        self._cache: OrderedDict[str, Array] = OrderedDict()

    def __call__(self, texts: Sequence[str]) -> Array:
        if new := [text for text in dict.fromkeys(texts) if text not in self._cache]:
            self._cache.update(zip(new, self._model.encode(new, show_progress_bar=False), strict=True))
        vectors = np.stack([self._cache[text] for text in texts])
        while len(self._cache) > MAX_CACHED_TEXTS:
            self._cache.popitem(last=False)
        return vectors


def embedder_for(settings: ModelSettings) -> Embedder | None:
    """Takes seconds for an sb+* model, and nothing for the others."""
    return SentenceEmbedder(settings.embedding_model) if settings.needs_embedder else None
