"""What a new run starts from: its classifier, and the first weights."""

import dataclasses
import statistics
from collections.abc import Collection, Sequence

import numpy as np

from optim_jax._trees import PyTree
from optim_jax.data.splits import Splits
from optim_jax.data.vectors import read_vectors
from optim_jax.errors import InputError, OptionError, log
from optim_jax.runs.settings import Data, Training
from optim_jax.text import weights
from optim_jax.text.architecture import SIZES, Model
from optim_jax.text.classifier import Classifier
from optim_jax.text.pretrained import load_encoder
from optim_jax.text.spelling import shared_pieces
from optim_jax.text.vocabulary import Tokenized, Vocabulary, frequent_words, normalize, tokenized


class Start:
    """A classifier without weights, and what goes into them: word vectors or an earlier model.

    Those overrule some of the sizes in ``model``, and ``given`` names the settings that the user
    chose. A resumed run needs neither: it passes ``stored``, the classifier of its checkpoint.
    ``encoding`` is that of the word vectors, and ``earlier`` is the model of ``--init-from``.
    """

    def __init__(
        self,
        splits: Splits,
        data: Data,
        encoding: str,
        model: Model,
        training: Training,
        given: Collection[str],
        stored: Classifier | None,
        earlier: Classifier | None,
    ) -> None:
        self._train, self._vectors = splits.train, dict[int, np.ndarray]()
        self._earlier = earlier
        self.texts: Tokenized | None = None  # the training texts, if they had to be tokenized
        if stored is not None:
            self.classifier = stored
            return
        if earlier is not None:
            if data.vectors:
                raise InputError("--vectors and --init-from both set the word vectors")
            model = _with_sizes_of(earlier.model, model, given, training.init_from)
        _check_encoder_options(data, model, training)
        labels = splits.labels
        if model.encoder is None:
            new = self._with_words(labels, data, encoding, model, given)
        else:
            encoder = weights.encoder_of(earlier) if earlier else load_encoder(model.encoder)
            new = Classifier(labels, Vocabulary([]), model, data.max_tokens, encoder=encoder)
        thresholds = _first_thresholds(labels, earlier) if model.multi_label else []
        self.classifier = dataclasses.replace(new, thresholds=thresholds)

    def params(self, seed: int) -> PyTree:
        """Draw random weights, and copy what is known already in."""
        params = weights.random_weights(self.classifier, seed)
        if self.classifier.model.multi_label:
            weights.set_base_rates(params, self._train.ids)
        if self.classifier.encoder is not None:
            weights.add_encoder(params, self.classifier, [x.text for x in self._train.examples])
        if self._earlier is not None:
            weights.copy_weights(params, self.classifier, self._earlier)
        weights.copy_vectors(params, self._vectors)
        return params

    def _with_words(
        self, labels: list[str], data: Data, encoding: str, model: Model, given: Collection[str]
    ) -> Classifier:
        self.texts = tokenized((example.text for example in self._train.examples), data.max_tokens)
        words = frequent_words(self.texts, data.max_tokens)
        if len(words) > data.max_vocabulary:
            log.warning("kept the %d commonest of %d words", data.max_vocabulary, len(words))
            words = words[: data.max_vocabulary]
        pieces: Sequence[str] = ()
        if (earlier := self._earlier) is not None:
            words, pieces = list(dict.fromkeys(earlier.vocabulary.words + words)), earlier.pieces
        if not words:
            raise InputError(f"{self._train.source}: every text is empty")
        pieces = list(dict.fromkeys([*pieces, *shared_pieces(words, model.subwords)]))
        vocabulary = Vocabulary(words)
        if data.vectors:
            self._vectors = read_vectors(data.vectors, vocabulary.ids, normalize, encoding)
            size = len(next(iter(self._vectors.values())))
            if "embedding" in given and size != model.embedding:
                log.warning("--embedding is %d, as the word vectors set it", size)
            model = dataclasses.replace(model, embedding=size)
        return Classifier(labels, vocabulary, model, data.max_tokens, pieces=pieces)


def _first_thresholds(labels: list[str], earlier: Classifier | None) -> list[float]:
    """The thresholds that hold until validation rows have chosen others."""
    known = dict(zip(earlier.labels, earlier.thresholds, strict=False)) if earlier else {}
    usual = statistics.median(known.values() or [0.5])
    return [known.get(label, usual) for label in labels]


def _with_sizes_of(earlier: Model, model: Model, given: Collection[str], run: object) -> Model:
    sizes = {name: getattr(earlier, name) for name in (*SIZES, "encoder")}
    for name, size in sizes.items():
        if name in given and size != getattr(model, name):
            raise InputError(
                f"--{name} is {getattr(model, name)}, but the model in {run} has {size}, and "
                f"--init-from takes its sizes: leave out --{name}"
            )
    return dataclasses.replace(model, **sizes)


def _check_encoder_options(data: Data, model: Model, training: Training) -> None:
    if model.encoder_rate != Model().encoder_rate and not model.fine_tune:
        raise OptionError("--encoder-rate needs --fine-tune")
    if model.encoder is None:
        if model.fine_tune:
            raise OptionError("--fine-tune needs --encoder")
        return
    for_words = {
        "--vectors": data.vectors,
        "--subwords": model.subwords,
        "--lazy-embeddings": training.lazy_embeddings,
        "--freeze embed": "embed" in training.freeze,
    }
    if found := [option for option, is_on in for_words.items() if is_on]:
        raise OptionError(f"{found[0]} is for the model's own word vectors, and --encoder has none")
