"""The charts of the report and of a comparison, as SVG."""

import io
from itertools import cycle
from textwrap import fill
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from pipeline.analysis.results import Result

COLORS = ["#2563eb", "#d9480f", "#0f9d74", "#9333ea", "#b58900", "#0891b2"]
GRAY, LIGHT_GRAY, BLACK = "#6b7280", "#c4c9d1", "#111827"
OTHER_ROUNDS = "other rounds"
STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "parley", "text.parse_math": False, "legend.frameon": False}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.color": "#eceef1"}


@mpl.rc_context(STYLE)
def draw_learning_curves(results: list[Result], score: str, colors: dict[str, str]) -> str | None:
    """Return None if no training episode finished. Episode metrics are empty in iterations in which none did."""
    names = [name for name in (score, "return") if any(name in result.learning for result in results)]
    if not names:
        return None
    by_steps = any(result.learning.training_steps.is_unique for result in results)  # repeated passes add no steps
    axes = _create_axes(xlabel="environment steps of training" if by_steps else "iterations", ylabel=names[0])
    for result in results:
        rows = result.learning[result.learning["round"] == result.name]
        values = rows.reindex(columns=names[:1])[names[0]].dropna()
        steps = rows.training_steps[values.index] if by_steps else values.index
        smoothed = values.rolling(max(1, len(values) // 30), center=True, min_periods=1).mean()
        marker = "o" * (len(values) < 10)
        if color := colors.get(result.name):
            axes.plot(steps, values, color=color, alpha=0.2, linewidth=0.8)
            axes.plot(steps, smoothed, color=color, label=result.name, marker=marker)
        else:
            axes.plot(steps, smoothed, color=LIGHT_GRAY, label=OTHER_ROUNDS, marker=marker, linewidth=0.8, zorder=1.9)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _render_with_legend(axes)


@mpl.rc_context(STYLE)
def draw_curve(
    results: list[Result],
    featured: Result,
    baseline: Result | None,
    recommended: dict[str, Any],
    colors: dict[str, str],
) -> str:
    """Draw the curves of `featured` with the metrics of the `recommended` point, and each team as trained."""
    about, curve = featured.metrics["about"], featured.curve
    axes, score = _create_axes(xlabel="bits per episode", ylabel=about["score"]), about["score"]
    is_end = (curve.gate == "random") & curve.setting.isin((0, 1))  # never and always belong to both curves
    for gate in curve.gate.unique():
        points = curve[(curve.gate == gate) | is_end].sort_values("messages_per_episode")
        color, style = (colors[featured.name], "-") if gate == "learned" else (BLACK, ":")
        bits = points.messages_per_episode * about["message_bits"]
        axes.plot(bits, points.score, style, color=color, marker=".", label=f"{gate} gate")
        axes.fill_between(bits, points.low, points.high, color=color, alpha=0.12, linewidth=0)
    for result in (result for result in results if not result.is_silent):
        label = f"{result.name}, as trained" if result.name in colors else OTHER_ROUNDS
        point = result.metrics["bits_per_episode"], result.metrics[score]
        axes.plot(*point, "D", color=colors.get(result.name, LIGHT_GRAY), markersize=5, label=label)
    point = recommended["bits_per_episode"], recommended[score]
    axes.plot(*point, "o", color=BLACK, markersize=14, fillstyle="none", label="recommended", gid="recommended")
    if baseline is not None:
        axes.axhline(baseline.metrics[score], color=GRAY, linestyle="--", linewidth=1, label=baseline.name)
    axes.set_xscale("symlog", linthresh=10, linscale=0.5)
    axes.set_xlim(-2, 2 * max(axes.dataLim.xmax, 10))
    axes.margins(y=0.08)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _render_with_legend(axes)


@mpl.rc_context(STYLE)
def draw_send_rates(roles: dict[str, Any]) -> str:
    axes = _create_axes(2.6, xlabel="step of the episode", ylabel="send rate")
    for (name, role), color in zip(roles.items(), cycle(COLORS)):
        axes.plot(*np.reshape(role["send_rate_by_step"], (-1, 2)).T, color=color, marker=".", label=fill(name, 20))
    axes.set_ylim(0, 1.1 * axes.dataLim.ymax)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return _render_with_legend(axes) if len(roles) > 1 else _render_svg(axes.figure)


@mpl.rc_context(STYLE)
def draw_robustness(robustness: dict[str, Any], score: str) -> str:
    """Draw a row for each condition, with its interval."""
    nominal = robustness["nominal"] | {"label": "as evaluated"}
    sizes = [row | {"label": f"team of {row['agents']}"} for row in robustness["team_sizes"]]
    rows = [nominal, *robustness["conditions"], *sizes]
    axes = _create_axes(1.2 + 0.24 * len(rows), xlabel=score, ylim=(len(rows) - 0.5, -0.5))
    axes.set_yticks(range(len(rows)), [fill(row["label"], 30) for row in rows], fontsize=9)
    axes.axvline(nominal["score"], color=GRAY, linewidth=1)
    styles = {"breaks": ("X", COLORS[1]), "holds": ("o", COLORS[0]), "unclear": ("s", GRAY), "": ("o", BLACK)}
    for index, row in enumerate(rows):
        label = row.get("status", "")
        marker, color = styles[label]
        axes.plot([row["low"], row["high"]], [index, index], color=color)
        axes.plot(row["score"], index, marker, color=color, label=label)
        if muted := robustness["muted"] if row is nominal else row.get("muted"):
            axes.plot(muted["score"], index, "o", color=GRAY, fillstyle="none", label="muted")
    return _render_with_legend(axes, 3)


@mpl.rc_context(STYLE)
def draw_comparison(table: pd.DataFrame, names: list[str], seed_values: list[np.ndarray]) -> str:
    """Draw a panel for each metric. `names` and `seed_values` have an entry for each row of `table`."""
    panels, labels = table.groupby("metric", sort=False), [fill(name, 40) for name in names]
    row_height = max(0.45, 0.2 * (1 + max(label.count("\n") for label in labels)))
    figure = Figure((8, 0.3 + row_height * len(table) + 0.7 * panels.ngroups), layout="constrained")
    grid = figure.subplots(panels.ngroups, squeeze=False, height_ratios=panels.size())
    for axes, (metric, rows) in zip(grid[:, 0], panels, strict=True):
        ticks = np.arange(len(rows))
        for index, (name, label) in enumerate({"mean": "mean, with 95% interval", "iqm": "interquartile mean"}.items()):
            margins = (rows[f"{name}_high"] - rows[name]).clip(lower=0)
            axes.errorbar(rows[name], ticks + 0.4 * index - 0.2, xerr=margins, fmt="o", c=COLORS[index], label=label)
        points = [(value, tick) for tick, row in enumerate(rows.index) for value in seed_values[row]]
        axes.plot(*zip(*points, strict=True), "|", color=GRAY, label="one seed")
        axes.set(xlabel=metric, yticks=ticks, yticklabels=[labels[i] for i in rows.index], ylim=(len(rows) - 0.5, -0.5))
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3)
    return _render_svg(figure)


def assign_colors(results: list[Result], featured: Result, baseline: Result | None) -> dict[str, str]:
    """With more rounds than colors, only `featured` and `baseline` have one."""
    shown = [result for result in results if len(results) <= len(COLORS) or result is featured or result is baseline]
    colors = iter(COLORS)
    return {result.name: GRAY if result is baseline else next(colors) for result in shown}


def _create_axes(height: float = 3.6, **properties: Any) -> Axes:
    """The width keeps the text legible on a phone."""
    return Figure((4.6, height), layout="constrained").add_subplot(**properties)


def _render_with_legend(axes: Axes, column_count: int = 2) -> str:
    """The legend is below the axes, and lists each label once."""
    handles = {fill(label, 24): handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    axes.figure.legend(handles.values(), handles, loc="outside lower center", ncols=column_count)
    return _render_svg(axes.figure)


def _render_svg(figure: Any) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]
