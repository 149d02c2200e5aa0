"""Writes data/sweep: the page, and its data as Parquet, figures and a LaTeX table."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from pipeline.analysis.comparison import Arm
from pipeline.analysis.statistics import estimate_mean
from pipeline.analysis.tables import format_latex
from pipeline.analysis.verdicts import SIGNIFICANCE_LEVEL, format_number
from pipeline.storage import layout
from pipeline.storage.experiments import Run
from pipeline.sweep import records
from pipeline.sweep.figures import write_figures

COST_COLUMNS = {"bits": "bits_per_episode", "messages": "messages_per_episode"}


def write_sweep(runs: list[Run], failures: dict[str, str]) -> pd.DataFrame:
    """Return the summary table, as text."""
    keys = records.list_swept_keys(runs)
    arms = {records.get_label(arm, keys): arm for arm in records.list_sweep_arms(runs)}
    learning, pairs, summary = records.create_learning(arms, keys), records.create_pairs(arms), _format_summary(arms)
    tables = {"results": records.create_results(arms, keys), "learning": learning, "comparisons": pairs}
    templates = Environment(loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined)
    templates.filters["number"] = format_number
    with layout.write_output(layout.SWEEP) as directory:
        for name, table in tables.items():
            arrow_table = pa.Table.from_pandas(table, preserve_index=False).replace_schema_metadata({"parley": "sweep"})
            pq.write_table(arrow_table, directory / f"{name}.parquet")
        write_figures(arms, learning, directory)
        (directory / "table.tex").write_text(format_latex(summary), encoding="utf-8")
        page = templates.get_template("page.html").render(
            tasks=list(dict.fromkeys(arm.about["task"] for arm in arms.values())),
            runs=runs,
            keys=keys,
            failures=failures,
            summary=summary,
            figures={path.stem: _read_svg(path) for path in directory.glob("*.svg")},
            comparisons=_select_comparisons(arms, pairs),
            files=sorted(path.name for path in directory.iterdir()),
        )
        (directory / "index.html").write_text(page, encoding="utf-8")
    return summary


def _format_summary(arms: dict[str, Arm]) -> pd.DataFrame:
    """Each cell is a mean over seeds ± half of its 95% interval."""
    rows, scores = [], dict.fromkeys(arm.about["score"] for arm in arms.values())
    for label, arm in arms.items():
        row = {"setting": label, "seeds": str(len(arm.runs))} | dict.fromkeys(scores, "")
        for title, metric in ({arm.about["score"]: arm.about["score"]} | COST_COLUMNS).items():
            mean, _, high = estimate_mean(arm.get_values(metric))
            row[title] = format_number(mean) + (f" ± {format_number(high - mean)}" if high > mean else "")
        rows.append(row)
    return pd.DataFrame(rows)


def _select_comparisons(arms: dict[str, Arm], pairs: pd.DataFrame) -> dict[str, list[dict[str, Any]]]:
    """Select the pairs before seeing their results: each arm against its baseline, and its round's first setting."""
    first_labels = {arm.round: label for label, arm in reversed(arms.items())}
    groups: dict[str, list[dict[str, Any]]] = {}
    for pair in pairs.sort_values("is_baseline", ascending=False, kind="stable").to_dict("records"):
        arm = arms[pair["first"]]
        if pair["is_baseline"] or pair["second"] == first_labels[arm.round]:
            verdict = "better" if np.sign(pair["difference"]) == arm.get_sign(None) else "worse"
            pair["verdict"] = verdict if pair["p_value"] < SIGNIFICANCE_LEVEL else "unclear"
            groups.setdefault(pair["second"], []).append(pair)
    return groups


def _read_svg(path: Path) -> str:
    """Omit the XML prolog, which is invalid inside HTML."""
    return "<svg" + path.read_text(encoding="utf-8").partition("<svg")[2]
