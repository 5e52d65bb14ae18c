"""What a comparison found: the ranking and its table."""

import dataclasses
import math
from typing import TYPE_CHECKING

from optim_jax.comparison.trials import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison:
    """The result of :func:`compare`. Print it for the ranked table.

    Attributes:
        metric: What is ranked, as it stood after the last epoch.
        rows: One for each optimizer and rate, the best first and those that diverged last. Each
            has ``optimizer``, ``learning_rate``, the metric's ``mean`` and ``std`` over the seeds
            that did not diverge, a run's ``seconds``, how many ``diverged``, and the ``trials``.
            A trial has its ``seed``, a ``history`` as ``Engine`` keeps one, its ``test`` metrics,
            and in ``diverged`` the reason or None.
    """

    metric: str
    rows: list[Row]

    def plot(self) -> "Figure":
        """Draw the loss and the metric, against steps and against time.

        Returns:
            A Matplotlib figure.
        """
        from optim_jax.comparison.plots import draw

        return draw(self.rows, self.metric)

    def __repr__(self) -> str:
        def shown(value: float, form: str) -> str:
            return "" if math.isnan(value) else format(value, form)

        form = ".2%" if "accuracy" in self.metric else "#.4g"
        table = [["rank", "optimizer", "rate", self.metric, "std", "range", "seconds", ""]]
        for rank, row in enumerate(self.rows, 1):
            scores = [trial.history[-1][self.metric] for trial in row.trials if not trial.diverged]
            spread = f"{min(scores):{form}} to {max(scores):{form}}" if len(scores) > 1 else ""
            reason = next((trial.diverged for trial in row.trials if trial.diverged), None)
            table.append(
                [
                    str(rank) if scores else "-",
                    row.optimizer,
                    f"{row.learning_rate:.4g}",
                    shown(row.mean, form),
                    shown(row.std, form),
                    spread,
                    shown(row.seconds, ".2f" if row.seconds < 10 else ".0f"),
                    f"diverged in {row.diverged} of {len(row.trials)}: {reason}" if reason else "",
                ]
            )
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (zip(line, "><>>>>><", widths, strict=True) for line in table)
        return "\n".join("  ".join(f"{x:{a}{n}}" for x, a, n in line).rstrip() for line in lines)
