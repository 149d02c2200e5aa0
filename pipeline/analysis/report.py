"""Renders the report as one self-contained HTML page."""

from collections import Counter
from functools import partial
from itertools import chain, cycle
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from pipeline.analysis import charts
from pipeline.analysis.animation import compute_layout
from pipeline.analysis.answers import compute_answers, describe_robustness, list_warnings, select_featured_team
from pipeline.analysis.results import Result
from pipeline.analysis.verdicts import (
    SUFFICIENCY,
    compute_verdicts,
    format_number,
    format_p_value,
    judge_difference,
    select_baseline,
)

BACKGROUND_COLORS = ["#f1f3f5", "#adb5bd"]
TEAM_METRICS = ("team_return", "messages_per_episode", "bits_per_episode", "message_rate")  # void for one agent


def render_report(results: list[Result], final: Result, robustness: dict[str, Any] | None) -> tuple[str, str]:
    """Return the page, and its animation as an SVG document. `robustness` is that of the `final` team."""
    loader = PackageLoader("pipeline.analysis")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    templates.filters |= {"number": format_number, "p_value": format_p_value}
    verdicts, baseline = compute_verdicts(results), select_baseline(results)
    featured = select_featured_team(results, verdicts)
    about, roles = featured.metrics["about"], featured.metrics.get("sender_roles", {})
    answers = compute_answers(results, verdicts, featured)
    point = answers[SUFFICIENCY].point if answers else None
    colors = charts.assign_colors(results, featured, baseline)
    animation = templates.get_template("replay.svg").render(compute_layout(featured.replay)).strip()
    page = templates.get_template("report.html").render(
        featured=featured,
        final=final,
        results=results,
        about=about,
        answers=answers | describe_robustness(final, robustness),
        warnings=list_warnings(results, verdicts),
        verdicts=verdicts,
        roles=roles,
        robustness=robustness,
        judge_difference=partial(judge_difference, featured),
        animation=animation,
        palette=_create_palette(featured.replay.get("futures", [])),
        curve_chart=point and charts.draw_curve(results, featured, baseline, point, colors),
        robustness_chart=robustness and charts.draw_robustness(robustness, about["score"]),
        send_rate_chart=roles and charts.draw_send_rates(roles),
        learning_chart=charts.draw_learning_curves(results, about["score"], colors),
        **_group_metrics(featured),
    )
    return page, animation


def _group_metrics(result: Result) -> dict[str, list[str]]:
    """Return the names of the team's metrics, with the score first, and those that also exist as `NAME/ROLE`."""
    about, names = result.metrics["about"], list(result.metrics["ci95"])
    by_role = {
        name: name.removesuffix(f"/{role}") for name in names for role in about["roles"] if name.endswith(f"/{role}")
    }
    hidden = {"bytes_per_step", *by_role, *(() if about["agents"] > 1 else TEAM_METRICS)}
    team_metrics = dict.fromkeys([about["score"], *(name for name in names if name not in hidden)])
    return {"team_metrics": list(team_metrics), "role_metrics": list(dict.fromkeys(by_role.values()))}


def _create_palette(states: list[dict[str, Any]]) -> dict[str, str]:
    """Assign a color to each cell value in the grids of imagined rollouts. The two most frequent are gray."""
    frames = [frame for state in states for option in state["options"] for frame in option["imagined"] + option["real"]]
    observations = [state["start"] for state in states] + [frame["fields"] for frame in frames]
    grids = [field for fields in observations for field in fields.values() if isinstance(field[0], list)]
    cells = Counter(" ".join(map(str, ids)) for grid in grids for row in grid for ids in row)
    return dict(zip(dict(cells.most_common()), chain(BACKGROUND_COLORS, cycle(charts.COLORS)), strict=False))
