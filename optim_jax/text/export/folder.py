"""Writing an export, once it has given the model's own answers."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np

from optim_jax._files import replacing, require_writable
from optim_jax.data.splits import Split
from optim_jax.errors import InputError, OptionError
from optim_jax.text.classifier import Classifier
from optim_jax.text.confidence.calibration import probabilities_of
from optim_jax.text.export.graph import libraries
from optim_jax.text.export.network import converted
from optim_jax.text.scoring import is_right, mean_f1
from optim_jax.text.thresholds import flags_of
from optim_jax.text.tokenizer import engine_of

FILES = "labels.json", "model.onnx", "tokenizer.json"
_PRODUCER = "optim-jax"
_TOLERANCE = 1e-4
_DRIFT = 0.02  # by which rounding may move a text's doubt, whose deviation is about 2
_TOKENS_AT_ONCE = 4096
_AWKWARD = [
    "",
    " \t\r\n",
    "Stra\u00dfe \u039f\u0394\u039f\u03a3 \u0130stanbul \ufb01n \uff21\uff22 cafe\u0301 \u00bd",
    "\u201cIt\u2019s\u201d\u00a0a\u200bb\u00adc \u2014 [SEP] [BEGIN] <s> ##s <> \x00\x1f",
    "\u4eca\u65e5 \u0e19\u0e49\u0e33 \u0928\u092e\u0938\u094d\u0924\u0947 \u05e9\u05b8\u05c1",
    "\U0001f468\u200d\U0001f467 \u2764\ufe0f 1\ufe0f\u20e3 \U0001d400 \U0001fbf5 " + "x" * 150,
]


def export(classifier: Classifier, folder: Path, int8: bool, test: Split | None) -> dict[str, Any]:
    """Write ``classifier`` into ``folder``, and return the figures of its check.

    The check is on made-up texts and those of ``test``, which also measures the cost of ``int8``.
    """
    libraries()
    _require_free(folder)
    if int8 and test is None:
        raise OptionError("--int8 needs labelled texts, to measure what it costs: give --test")
    own = [row.text for row in test.examples] if test else []
    texts = [text.encode(errors="replace").decode() for text in (*own, *_probes(classifier))]
    model, specification = converted(classifier, int8=False)
    tokenizer = json.dumps(specification)
    chances, percentiles = _served(model, tokenizer, texts)
    difference = _checked(classifier, texts, chances, percentiles)
    figures: dict[str, Any] = {"texts": len(texts), "difference": difference}
    if test is not None:
        figures["float32"] = _scores(classifier, chances[: len(own)], test.ids)
    if test is not None and int8:
        model = converted(classifier, int8=True)[0]
        chances = _served(model, tokenizer, texts[: len(own)])[0]
        figures["int8"] = _scores(classifier, chances, test.ids)
    about = {
        "producer": _PRODUCER,
        "labels": classifier.labels,
        "thresholds": list(classifier.thresholds) or None,
        "decline": classifier.decline,
    }
    contents = (json.dumps(about, indent=2) + "\n").encode(), model, tokenizer.encode()
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:  # none is replaced until all are written
        for name, data in reversed(list(zip(FILES, contents, strict=True))):
            file = stack.enter_context(replacing(folder / name))
            file.write(data)
            file.flush()
    return figures | {"bytes": len(model)}


def _require_free(folder: Path) -> None:
    """Only an earlier export is replaced."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file, not a folder")
    require_writable(folder)
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
        if json.loads((folder / FILES[0]).read_bytes())["producer"] == _PRODUCER:
            return
    if found := [name for name in FILES if (folder / name).exists()]:
        raise InputError(f"{folder} has a {found[0]} that is no export of ours: choose another")


def _probes(classifier: Classifier) -> list[str]:
    """Awkward texts, and ones of the model's words, some of them misspelt and one of them long."""
    encoder = classifier.encoder
    words = (encoder.tokenizer.words() if encoder else classifier.vocabulary.words)[:5000] or ["a"]
    words += [word + "x" for word in words[::5]]
    rng = np.random.default_rng(0)
    lengths = [*rng.integers(1, 20, 25), min(classifier.max_tokens // 3, 600)]
    return [*_AWKWARD, *(" ".join(words[i] for i in rng.choice(len(words), n)) for n in lengths)]


def _served(model: bytes, tokenizer: str, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The export's probabilities and percentiles, computed as its user would."""
    session = libraries()[1].InferenceSession(model, providers=["CPUExecutionProvider"])
    engine = engine_of(tokenizer)
    order = sorted(range(len(texts)), key=lambda i: -len(texts[i]))
    batches = []
    done = 0
    while done < len(texts):
        size = max(_TOKENS_AT_ONCE // (len(texts[order[done]]) + 16), 1)
        rows = engine.encode_batch([texts[i] for i in order[done : done + size]])
        ids = np.array([row.ids for row in rows], np.int64)
        mask = np.array([row.attention_mask for row in rows], np.int64)
        batches.append(session.run(None, {"input_ids": ids, "attention_mask": mask}))
        done += size
    chances, percentiles = (
        np.concatenate(x)[np.argsort(order)] for x in zip(*batches, strict=True)
    )
    return chances, percentiles


def _checked(
    classifier: Classifier, texts: list[str], chances: np.ndarray, percentiles: np.ndarray
) -> float:
    """The largest difference from the model's probabilities, unless an answer is another."""
    multi_label = classifier.model.multi_label
    ranking = classifier.ranking
    with jax.default_matmul_precision("highest"):
        batches = [
            (
                probabilities_of(classifier.calibrated(x), multi_label),
                classifier.signs(x) if ranking else None,
            )
            for x in classifier.outputs(texts)
        ]
    differences = np.abs(np.concatenate([own for own, _ in batches]) - chances).max(1)
    is_wrong = ~(differences <= _TOLERANCE)
    if ranking is not None:
        doubts = np.concatenate([ranking.doubts_of(signs) for _, signs in batches if signs])
        highest, lowest = (ranking.percentiles(doubts + x) for x in (-_DRIFT, _DRIFT))
        is_wrong |= (percentiles < lowest - 1e-6) | (percentiles > highest + 1e-6)
    if is_wrong.any():
        worst = int(np.where(is_wrong, differences, -1).argmax())
        raise InputError(
            f"nothing was written, as the export differs from the model on {is_wrong.sum()} "
            f"text(s): by {differences[worst]:.1e} in a probability for {texts[worst][:80]!r}"
        )
    return float(differences.max())


def _scores(classifier: Classifier, chances: np.ndarray, ids: np.ndarray) -> dict[str, float]:
    if not classifier.model.multi_label:
        return {"accuracy": float(is_right(classifier, chances, ids).mean())}
    given = classifier.is_given(chances)
    flags = flags_of(ids, len(classifier.labels))
    return mean_f1((given & flags).sum(0), given.sum(0), flags.sum(0))
