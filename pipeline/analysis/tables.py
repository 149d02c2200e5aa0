"""A comparison as text for the terminal, as CSV, as LaTeX, and in the JSON layout of marl-eval."""

import re
from typing import Any

import numpy as np
import pandas as pd

from pipeline.analysis.comparison import Arm
from pipeline.analysis.verdicts import format_number

CURVE_POINTS = 20
# LaTeX's default font encoding prints other glyphs for `<`, `>` and `|`.
LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "−": "$-$",
}


def format_table(arms: list[Arm], table: pd.DataFrame, probabilities: pd.DataFrame) -> pd.DataFrame:
    cells = pd.DataFrame({"": [f"{row + 1}" for row in table.index], "setting": [arm.name for arm in arms]})
    cells[["metric", "seeds"]] = table[["metric", "seeds"]].astype(str)
    for name, title in {"mean": "mean (95%)", "iqm": "IQM (95%)"}.items():
        estimates = table[[name, f"{name}_low", f"{name}_high"]].map(format_number).to_numpy()
        cells[title] = [value if low == "nan" else f"{value} ({low} to {high})" for value, low, high in estimates]
    for column, values in enumerate(probabilities.to_numpy().T):
        if not np.isnan(values).all():
            cells[f"beats {column + 1}"] = ["" if np.isnan(value) else f"{value:.0%}" for value in values]
    return cells


def format_csv(table: pd.DataFrame, probabilities: pd.DataFrame) -> str:
    """Text that a spreadsheet would evaluate as a formula gets a leading apostrophe."""
    cells = table.map(lambda cell: re.sub(r"^(?=[\s=+@-])", "'", cell) if isinstance(cell, str) else cell)
    return cells.join(probabilities.add_prefix("beats ")).to_csv(index=False, lineterminator="\n")


def format_latex(cells: pd.DataFrame) -> str:
    """The result requires the booktabs package."""
    return cells.style.hide().format(_escape_latex).format_index(_escape_latex, axis=1).to_latex(hrules=True)


def _escape_latex(cell: object) -> str:
    return "".join(LATEX_ESCAPES.get(character, character) for character in str(cell))


def convert_to_marl_eval(arms: list[Arm]) -> dict[str, Any]:
    """Nest by environment, task, algorithm, run and step. A step without a finished episode repeats the last value."""
    tasks: dict[str, Any] = {}
    for arm in arms:
        algorithm = tasks.setdefault(arm.about["task"].lower(), {}).setdefault(arm.name, {})
        for index, run in enumerate(arm.runs):
            metrics, history = arm.get_metrics(run), run.learning[arm.round].dropna(axis=1, how="all")
            names = [name for name in metrics if name in history and name != "training_steps"]
            ends = np.ceil(np.linspace(0, len(history), CURVE_POINTS + 1)).astype(int)
            steps = algorithm[f"run_{index}"] = {}
            for point in range(1, CURVE_POINTS + 1):
                rows = slice(min(ends[point - 1], ends[point] - 1), ends[point])
                latest = history.ffill().bfill()[rows][-1:]
                values = {name: history[name][rows].dropna().tolist() or latest[name].tolist() for name in names}
                steps[f"step_{point}"] = {"step_count": int(history.training_steps[rows].max())} | values
            steps["absolute_metrics"] = {name: [metrics[name]] for name in names}
    return {"parley": tasks}
