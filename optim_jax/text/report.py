"""An evaluation as one HTML page that needs no network. All that users wrote is escaped."""

import base64
import html
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optim_jax._files import replacing, require_writable
from optim_jax.data.splits import Split
from optim_jax.errors import OptionError
from optim_jax.text.classifier import Classifier
from optim_jax.text.mislabelled import mislabelled
from optim_jax.text.scoring import Judged, coverage, judge, summarized

TITLES = {"accuracy": "Accuracy", "micro_f1": "Micro F1", "macro_f1": "Macro F1"}
_PAIRS = 50
_TEXTS = 20  # for each pair
_CHARACTERS = 1000
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="optim-jax">
"""
_STYLE = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>Evaluation</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse; margin: 0.5em 0 1em }
th, td { padding: 0.2em 0.7em; border-bottom: 1px solid #ddd; text-align: left }
td { vertical-align: top; white-space: pre-wrap; overflow-wrap: break-word; max-width: 36em }
td, bdi { unicode-bidi: plaintext }
summary { cursor: pointer; padding: 0.15em 0 }
img { max-width: 100% }
</style>
"""


def require_report(path: Path) -> None:
    """Refuse to replace anything but an earlier report."""
    if path.exists() and not (path.is_file() and _HEAD.encode().startswith(_beginning(path))):
        raise OptionError(f"{path} is something other than an earlier report: give another name")
    require_writable(path.parent)


def evaluated(
    classifier: Classifier, test: Split, train: Split | None, report: Path | None
) -> dict[str, Any]:
    """Score ``test``, look for mislabelled rows in ``train``, and write the ``report``."""
    if report is not None:
        require_report(report)
    judged = judge(classifier, test.examples, test.ids)
    scores = summarized(classifier, test.examples, test.ids, judged)
    if train is not None:
        scores["mislabelled"] = mislabelled(classifier, train)
    if report is not None:
        sections = [
            _overview(test, scores),
            _curves(judged, scores),
            _confusions(classifier, test, judged),
            _mislabelled(train, scores),
            _labels(scores),
        ]
        report.parent.mkdir(parents=True, exist_ok=True)
        with replacing(report) as file:
            file.write((_HEAD + _STYLE + "\n".join(sections)).encode(errors="replace"))
    return scores


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def _beginning(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(len(_HEAD))


def _text(value: object) -> str:
    text = str(value)
    return html.escape(text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "…")


def _table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = ["".join(f"<th>{_text(name)}</th>" for name in header)]
    lines += ["".join(f"<td>{_text(cell)}</td>" for cell in row) for row in rows]
    return "<table>\n" + "".join(f"<tr>{line}</tr>\n" for line in lines) + "</table>"


def _overview(test: Split, scores: dict[str, Any]) -> str:
    figures = {title: f"{scores[name]:.2%}" for name, title in TITLES.items() if name in scores}
    figures["Expected calibration error"] = f"{scores['calibration_error']:.3f}"
    figures["Rows"] = f"{scores['examples']:,}"
    table = _table(list(figures), [figures.values()])
    return f"<h1>Evaluation on <bdi>{_text(test.source)}</bdi></h1>\n{table}"


def _curves(judged: Judged, scores: dict[str, Any]) -> str:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(9.5, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    claimed, true, counts = np.array([list(x.values()) for x in scores["calibration"]]).T
    left.plot([0, 1], [0, 1], "--", color="grey")
    left.plot(claimed, true)
    left.scatter(claimed, true, 8 + 200 * counts / counts.max())
    left.set(title="Calibration", xlabel="probability", ylabel="share that is right")
    points = [x for x in coverage(judged, np.arange(0, 0.9, 0.005)) if x["coverage"]]
    right.plot([x["coverage"] for x in points], [x["accuracy"] for x in points])
    right.set(title="Coverage", xlabel="share that is answered", ylabel="accuracy")
    for axes in (left, right):
        axes.grid(alpha=0.3)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.savefig(picture := io.BytesIO(), format="png", dpi=150)
    data = base64.b64encode(picture.getvalue()).decode()
    rows = (map(percent, point.values()) for point in scores["coverage"])
    return (
        "<h2>Calibration and coverage</h2>\n"
        "<p>Honest probabilities lie on the diagonal, and a larger dot stands for more of them. "
        "Declining the least sure texts raises the accuracy on the rest.</p>\n"
        f'<img alt="Calibration and coverage curves" src="data:image/png;base64,{data}">\n'
        + _table(["Share to decline", "Answered", "Accuracy"], rows)
    )


def _confusions(classifier: Classifier, test: Split, judged: Judged) -> str:
    """Of any number of labels, a pair is those that were missed and those wrongly given."""
    pairs = defaultdict(list)
    for i in sorted(np.flatnonzero(~judged.right), key=lambda i: -judged.chances[i]):
        true = [classifier.labels[x] for x in test.ids[i] if x >= 0] or test.examples[i].labels
        said = judged.guesses[i]
        missed = ", ".join(label for label in true if label not in said)
        wrong = ", ".join(label for label in said if label not in true)
        pairs[missed or "(no label)", wrong or "(no label)"].append(i)
    parts = [
        "<h2>Confused pairs</h2>",
        f"<p>{(~judged.right).sum():,} rows are wrong. Each pair is the file's label and then the "
        "model's, with the surest mistakes first.</p>",
    ]
    commonest = sorted(pairs.items(), key=lambda pair: -len(pair[1]))[:_PAIRS]
    for rank, ((missed, wrong), rows) in enumerate(commonest):
        shown = ((test.examples[i], judged.chances[i]) for i in rows[:_TEXTS])
        cells = ((row.line, row.text, percent(chance)) for row, chance in shown)
        parts += [
            f"<details{' open' * (rank < 5)}><summary><bdi>{_text(missed)}</bdi> → "
            f"<bdi>{_text(wrong)}</bdi>: {len(rows):,}</summary>",
            _table(["Line", "Text", "Top probability"], cells) + "</details>",
        ]
    return "\n".join(parts)


def _mislabelled(train: Split | None, scores: dict[str, Any]) -> str:
    title = "<h2>Training rows that may be mislabelled</h2>\n"
    if train is None:
        return title + "<p>The training rows were not at hand. Give them with --train.</p>"
    rows = (
        (x["line"], x["text"], ", ".join(x["labels"]), ", ".join(x["suggested"]))
        for x in scores["mislabelled"]
    )
    return (
        f"{title}<p>{len(scores['mislabelled']):,} rows of <bdi>{_text(train.source)}</bdi> are "
        "listed, the most doubtful first.</p>\n"
        + _table(["Line", "Text", "Label", "Suggested"], rows)
    )


def _labels(scores: dict[str, Any]) -> str:
    rows = (
        (label, percent(x["precision"]), percent(x["recall"]), x["support"])
        for label, x in scores["labels"].items()
    )
    return "<h2>Labels</h2>\n" + _table(["Label", "Precision", "Recall", "Rows"], rows)
