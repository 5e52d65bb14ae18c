"""How fast an exported classifier answers, beside Sentence Transformers with a linear head.

Run ``python -m benchmarks.serving test.csv RUN ...``, after ``pip install sentence-transformers``
if a run has an encoder. Times include tokenizing. For batches, both sort the texts by length.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.racing import report
from benchmarks.racing.harness import Work, race
from benchmarks.racing.suites import Race

TEXTS = {1: 200, 32: 1000}  # for each size of batch


def exported(folder: Path, texts: list[str], size: int) -> Work:
    import onnxruntime
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def run() -> None:
        ordered = sorted(texts, key=len)
        for start in range(0, len(texts), size):
            rows = tokenizer.encode_batch(ordered[start : start + size])
            ids = np.array([row.ids for row in rows], np.int64)
            mask = np.array([row.attention_mask for row in rows], np.int64)
            session.run(None, {"input_ids": ids, "attention_mask": mask})

    return Work(run)


def with_linear_head(name: str, labels: int, texts: list[str], size: int) -> Work:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device="cpu")
    head = np.ones((model.encode([""]).shape[1], labels), np.float32)
    calls = [texts] if size > 1 else [[text] for text in texts]
    return Work(lambda: [model.encode(own, batch_size=size) @ head for own in calls])


def main(test: str, *runs: str) -> None:
    from optim_jax.data.reading import read_examples
    from optim_jax.data.splits import read_split
    from optim_jax.data.tables import FileOptions, Labelling
    from optim_jax.text import Classifier
    from optim_jax.text.export.folder import export

    texts = [row.text for row in read_examples(Path(test), FileOptions())]
    texts = np.random.default_rng(0).permutation(texts).tolist()
    print(*report.HEADER, sep="\n")
    for run in runs:
        classifier = Classifier.load(run)
        rows = read_split(Path(test), FileOptions(), classifier.labels, Labelling(), None)
        with tempfile.TemporaryDirectory() as place:
            folders = {form: Path(place, form) for form in ("float32", "int8")}
            for form, folder in folders.items():
                print(run, form, export(classifier, folder, form == "int8", rows), file=sys.stderr)
            for size, count in TEXTS.items():
                work = texts[:count], size
                contenders = {form: partial(exported, x, *work) for form, x in folders.items()}
                if name := classifier.model.encoder:
                    peer = partial(with_linear_head, name, len(classifier.labels), *work)
                    contenders["Sentence Transformers"] = peer
                timed = Race(f"{run}, batch {size}", race(contenders, 5), len(work[0]), "text")
                print(*report.rows(timed), sep="\n", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
