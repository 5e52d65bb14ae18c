"""Texts that stand in for a model's training rows, where none of those are left."""

import numpy as np

from optim_jax.data.examples import Example
from optim_jax.text.classifier import Classifier

_MAX_WORDS = 10_000
_MAX_TEXTS = 30_000
_TEXTS_PER_LABEL = 150
_TELLING = 20  # words that speak most for a label
_COMMON = 100  # words that fill the texts


def invented_rows(classifier: Classifier) -> list[Example]:
    """Put each label's most telling words among common ones, and let the model label the texts."""
    encoder = classifier.encoder
    known = encoder.tokenizer.words() if encoder else classifier.vocabulary.words
    words = np.array(known[:_MAX_WORDS], object)
    rng = np.random.default_rng(0)
    count = min(_TEXTS_PER_LABEL, _MAX_TEXTS // len(classifier.labels))
    texts = []
    for chances in classifier.probabilities(words).T:
        telling = words[np.argsort(-chances, kind="stable")[:_TELLING]]
        for _ in range(count):
            own = rng.choice(telling, rng.integers(1, 6))
            others = rng.choice(words[:_COMMON], rng.integers(0, 8))
            texts.append(" ".join(rng.permutation(np.concatenate([own, others]))))
    answers = zip(texts, classifier.top(texts, None), strict=True)
    return [Example(text, tuple(sorted(label for label, _ in own))) for text, own in answers]
