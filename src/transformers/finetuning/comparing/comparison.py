"""What `compare` returns, as a table in each format and as a plot. Names stay text in all."""

import csv
import io
import os
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path

import pandas as pd

from ...pretraining.report.markdown import code
from .differences import Note


TABLE_SUFFIXES, PLOT_SUFFIXES = (".md", ".csv", ".tex"), (".png", ".pdf", ".svg")
_LATEX = str.maketrans(
    {each: rf"\{each}" for each in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "-": "-{}", "±": r"$\pm$"}
)
_LEGEND = (
    "Scores are the mean ± standard deviation over seeds. A difference is from the first row with the same {question}, "
    "with its paired 95% interval. Tokens and time are those of pretraining."
)


@dataclass(frozen=True)
class ComparisonRow:
    """
    Attributes:
        group (`int`): Rows with the same number were scored alike. The first of them is the baseline.
        scores (`list[float]`): One for each seed, with their `mean` and, if there are several, their `spread`.
        difference (`float`, *optional*): From the baseline, with its 95% interval from `low` to `high`.
        beyond_noise (`bool`, *optional*): Whether that interval leaves out 0. With one seed there is none.
        tokens, seconds (`float`, *optional*): Of pretraining.
        start (`str`): The weights that the model began with.
    """

    name: str
    group: int
    measure: str
    scores: list[float]
    mean: float
    spread: float | None
    difference: float | None
    low: float | None
    high: float | None
    beyond_noise: bool | None
    weights: int | None
    tokens: float | None
    seconds: float | None
    finetuning_seconds: float | None
    start: str


def _one_line(text: str) -> str:
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _amount(number: float | None) -> str:
    if number is None:
        return "?"
    size, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K")) if number >= pair[0]), (1, ""))
    return f"{float(f'{number / size:.3g}'):g}{unit}"


def _time(seconds: float | None) -> str:
    return "?" if seconds is None else str(timedelta(seconds=round(seconds)))


@dataclass(frozen=True, repr=False)
class Comparison:
    """
    What [`compare`] returns. `print` shows it.

    - `rows`: One for each contender, with its `name`, `scores`, `mean`, `spread`, and its `difference` from the
      baseline, the interval from `low` to `high`, and whether it is `beyond_noise`.
    - `notes`: What differs besides the scores, as pairs of a sentence and the names and flags that it is about.
    """

    rows: list[ComparisonRow]
    notes: list[Note]

    @property
    def _is_of_tasks(self) -> bool:
        return self.rows[0].finetuning_seconds is not None

    @property
    def _legend(self) -> str:
        return _LEGEND.format(question="task" if self._is_of_tasks else "text and noise")

    def _cells(self) -> list[list[str]]:
        """The header first. The first two columns hold the user's text."""
        digits = 1 if self._is_of_tasks and max(abs(row.mean) for row in self.rows) > 1 else 3
        lines = [
            ["Run", "Measure", "Seeds", "Score", "Difference", "Beyond noise", "Weights", "Tokens", "Time", "Start"]
        ]
        lines[0] += ["Fine-tuning time"] if self._is_of_tasks else []
        for row in self.rows:
            score = f"{row.mean:.{digits}f}" + ("" if row.spread is None else f" ± {row.spread:.{digits}f}")
            difference, verdict = (
                ("baseline", "") if row.difference is None else (f"{row.difference:+.{digits}f}", "needs 2 seeds")
            )
            if row.beyond_noise is not None:
                difference += f" ({row.low:+.{digits}f} to {row.high:+.{digits}f})"
                verdict = "yes" if row.beyond_noise else "no"
            cells = [_one_line(row.name), _one_line(row.measure), str(len(row.scores)), score, difference, verdict]
            cells += [_amount(row.weights), _amount(row.tokens), _time(row.seconds), row.start]
            lines.append(cells + ([_time(row.finetuning_seconds)] if self._is_of_tasks else []))
        return lines

    def __repr__(self) -> str:
        header, *lines = self._cells()
        notes = [f"- {words}: {'; '.join(map(_one_line, texts))}" for words, texts in self.notes]
        return "\n".join([pd.DataFrame(lines, columns=header).to_string(index=False), "", self._legend, *notes])

    def to_markdown(self) -> str:
        header, *lines = self._cells()
        lines = [[code(each).replace("|", r"\|") for each in line[:2]] + line[2:] for line in lines]
        table = [f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines)]
        notes = [f"- {words}: {', '.join(code(_one_line(each)) for each in texts)}" for words, texts in self.notes]
        return "\n".join([*table, "", self._legend, "", *notes, ""])

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def to_latex(self) -> str:
        """It needs the package booktabs. The notes are comments."""
        header, *lines = (" & ".join(cell.translate(_LATEX) for cell in line) + r" \\" for line in self._cells())
        columns = "ll" + "r" * (len(self._cells()[0]) - 2)
        table = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *lines, r"\bottomrule"]
        notes = [f"% {words}: {'; '.join(texts)}".replace("^^", "^ ^") for words, texts in self.notes]
        return "\n".join([f"% {self._legend}", *map(_one_line, notes), *table, r"\end{tabular}", ""])

    def to_csv(self) -> str:
        """With unrounded numbers. A text that a spreadsheet would run as a formula gets an apostrophe before it."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(asdict(self.rows[0]))
        for row in self.rows:
            cells = [_one_line(each) if isinstance(each, str) else each for each in asdict(row).values()]
            writer.writerow(
                f"'{each}" if isinstance(each, str) and each.lstrip()[:1] in "=+-@" else each for each in cells
            )
        return text.getvalue()

    def _plot(self, path: Path) -> None:
        """A panel for each group: each seed's score, and their mean with its spread."""
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        groups = [[row for row in self.rows if row.group == each] for each in sorted({row.group for row in self.rows})]
        heights = [0.7 + 0.3 * len(rows) for rows in groups]
        # Publishers refuse the default fonts of type 3.
        with rc_context({"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 9}):
            figure = Figure(figsize=(4.5, sum(heights)), layout="constrained")
            for axes, rows in zip(figure.subplots(len(groups), squeeze=False, height_ratios=heights).flat, groups):
                for place, row in enumerate(rows):
                    axes.plot(row.scores, [place + 0.22] * len(row.scores), "|", color="0.45", markersize=5)
                    axes.errorbar(row.mean, place, xerr=row.spread, fmt="o", color="C0", capsize=3, markersize=5)
                axes.axvline(rows[0].mean, color="0.7", linestyle=":", zorder=0)
                axes.set_yticks(range(len(rows)), [_one_line(row.name) for row in rows])
                better = "higher" if self._is_of_tasks else "lower"
                axes.set(xlabel=f"{_one_line(rows[0].measure)} ({better} is better)", ylim=(len(rows) - 0.4, -0.6))
                axes.spines[["top", "right"]].set_visible(False)
            figure.savefig(path, dpi=300)

    def save(self, path: str | os.PathLike) -> None:
        """The suffix says what: a table for `.md`, `.csv` and `.tex`, and the plot for `.png`, `.pdf` and `.svg`."""
        suffix = known_suffix(path := Path(path).expanduser())
        path.parent.mkdir(parents=True, exist_ok=True)
        if suffix in PLOT_SUFFIXES:
            self._plot(path)
        else:
            formats = dict(zip(TABLE_SUFFIXES, (self.to_markdown, self.to_csv, self.to_latex)))
            path.write_text(formats[suffix](), encoding="utf-8")


def known_suffix(path: str | os.PathLike) -> str:
    if (suffix := Path(path).suffix.lower()) not in TABLE_SUFFIXES + PLOT_SUFFIXES:
        raise ValueError(f"--output {path} must end in one of {', '.join(TABLE_SUFFIXES + PLOT_SUFFIXES)}.")
    return suffix
