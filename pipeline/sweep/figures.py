"""A sweep's charts, with a panel for each task and intervals over seeds."""

import math
from collections.abc import Iterator
from itertools import cycle, product
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pipeline.analysis.charts import COLORS, GRAY, STYLE
from pipeline.analysis.comparison import Arm
from pipeline.analysis.statistics import estimate_mean
from pipeline.sweep.records import is_silent

WIDTH, PANEL_HEIGHT, LEGEND_LINE_HEIGHT = 4.4, 3.0, 0.21  # inches: legible at phone width and in a paper's column
LEGEND_CHARACTERS = 46
LINE_STYLES, MARKERS = ("-", "--", ":", "-."), "osD^"
PDF_STYLE: Any = {"pdf.fonttype": 42}  # publishers reject Type 3 fonts


def write_figures(arms: dict[str, Arm], learning: pd.DataFrame, directory: Path) -> None:
    """Write `cost` and, if any training episode finished, `learning`, each as SVG and PDF."""
    with mpl.rc_context(STYLE | PDF_STYLE):
        for name, figure in {"cost": _draw_cost(arms), "learning": _draw_learning(arms, learning)}.items():
            if any(axes.has_data() for axes in figure.axes):
                _add_legend(figure)
                figure.savefig(directory / f"{name}.svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
                figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})


def _draw_cost(arms: dict[str, Arm]) -> Figure:
    figure = Figure(layout="constrained")
    for axes, label, arm, style in _iterate_arms(figure, arms, "bits per episode"):
        bits, score = (estimate_mean(arm.get_values(metric)) for metric in ("bits_per_episode", None))
        if is_silent(arm):
            axes.axhline(score[0], color=GRAY, linestyle=style["linestyle"], linewidth=1)
            axes.axhspan(*score[1:], color=GRAY, alpha=0.12, linewidth=0)
        margins = {"xerr": [[min(bits[0], bits[2] - bits[0])], [bits[2] - bits[0]]], "yerr": score[2] - score[0]}
        axes.errorbar(bits[0], score[0], **margins, **style | {"linestyle": ""}, label=label, elinewidth=1)
    costs = [cost for arm in arms.values() if (cost := arm.get_values("bits_per_episode").mean())]
    for axes in figure.axes:
        if costs and max(costs) > 10 * min(costs):
            axes.set_xscale("symlog", linthresh=10 ** math.floor(math.log10(min(costs))), linscale=0.4)
            axes.xaxis.set_major_formatter(EngFormatter(sep="") if min(costs) >= 1 else "{x:g}")
            axes.autoscale_view()
    return figure


def _draw_learning(arms: dict[str, Arm], learning: pd.DataFrame) -> Figure:
    figure = Figure(layout="constrained")
    for axes, label, arm, style in _iterate_arms(figure, arms, "environment steps of training"):
        rows = learning[(learning.setting == label) & (learning.metric == arm.about["score"])]
        points = [(step, *estimate_mean(values.to_numpy())) for step, values in rows.groupby("training_steps").value]
        if points:
            steps, means, lows, highs = np.transpose(points)
            axes.plot(steps, means, **style, markevery=[-1], markersize=4, label=label)
            axes.fill_between(steps, lows, highs, color=style["color"], alpha=0.15, linewidth=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure


def _iterate_arms(figure: Figure, arms: dict[str, Arm], x_label: str) -> Iterator[tuple[Any, str, Arm, dict[str, Any]]]:
    """Yield each arm with its panel, its label and a style that is the same in every figure."""
    tasks = list(dict.fromkeys((arm.about["task"], arm.about["score"]) for arm in arms.values()))
    panels = figure.subplots(len(tasks), squeeze=False)[:, 0]
    shapes = list(zip(LINE_STYLES, MARKERS, strict=True))
    styles = {True: cycle(product(shapes, [GRAY])), False: cycle(product(shapes, COLORS))}
    for label, arm in arms.items():
        task, score, direction = (
            arm.about["task"],
            arm.about["score"],
            ["higher", "lower"][arm.about["lower_is_better"]],
        )
        axes, ((line_style, marker), color) = panels[tasks.index((task, score))], next(styles[is_silent(arm)])
        axes.set(xlabel=x_label, ylabel=f"{score} ({direction} is better)", title=task * (len(tasks) > 1))
        yield axes, label, arm, {"color": color, "linestyle": line_style, "marker": marker}


def _add_legend(figure: Figure) -> None:
    entries = [entry for axes in figure.axes for entry in zip(*axes.get_legend_handles_labels(), strict=True)]
    handles, labels = [handle for handle, _ in entries], [label for _, label in entries]
    column_count = 2 if max(map(len, labels)) <= LEGEND_CHARACTERS / 2 - 4 else 1
    labels = [fill(label, LEGEND_CHARACTERS) for label in labels]
    line_count = math.ceil(sum(1 + label.count("\n") for label in labels) / column_count)
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count)
    figure.set_size_inches(WIDTH, PANEL_HEIGHT * len(figure.axes) + LEGEND_LINE_HEIGHT * line_count)
