"""The answers that head the report: whether communication helps, how many bits are enough, and what breaks the team."""

from typing import Any

from pipeline.analysis.results import Result
from pipeline.analysis.verdicts import (
    BENEFIT,
    GATE,
    SUFFICIENCY,
    Verdict,
    find_dominating_point,
    format_number,
    select_baseline,
)

CONDITIONS = "Under which conditions?"

Verdicts = dict[str, dict[str, Verdict]]


def select_featured_team(results: list[Result], verdicts: Verdicts) -> Result:
    """Return the team that the report shows: by preference one that communication helps, and then the last one."""

    def rank_team(result: Result) -> tuple[bool, ...]:
        is_helped = not result.is_silent and verdicts[result.name][BENEFIT].answer == "Yes"
        is_dominated = find_dominating_point(result, results) is not None
        return is_helped, result.metrics["message_rate"] > 0, not result.is_silent, not is_dominated

    return max(reversed(results), key=rank_team)


def compute_answers(results: list[Result], verdicts: Verdicts, featured: Result) -> dict[str, Verdict]:
    if featured.is_silent or featured.metrics["about"]["agents"] == 1:
        return {}
    benefit, baseline = verdicts[featured.name][BENEFIT], select_baseline(results)
    benefit = benefit._replace(evidence=f"For {featured.name}: {benefit.evidence}")
    if SUFFICIENCY in verdicts[featured.name]:
        return {BENEFIT: benefit, SUFFICIENCY: verdicts[featured.name][SUFFICIENCY]}
    silent = baseline or featured
    score = featured.metrics["about"]["score"]
    evidence = f"{silent.name} gives {score} {format_number(silent.metrics[score])} without any message."
    is_unclear = benefit.answer == "Not shown"
    answer, advice = ("None are shown to help", " Rounds with more steps may differ.") if is_unclear else ("None", "")
    return {
        BENEFIT: benefit._replace(evidence=f"Communication adds nothing measurable in this run. {benefit.evidence}"),
        SUFFICIENCY: Verdict(answer, evidence + advice, f"parley export {silent.name}", silent.metrics),
    }


def list_warnings(results: list[Result], verdicts: Verdicts) -> list[str]:
    """Name the rounds that ended in silence, and the gated teams that are worse than an open one on both axes."""
    warnings = []
    for result in (result for result in results if not result.is_silent):
        if not result.metrics["message_rate"]:
            warnings.append(f"{result.name}: {verdicts[result.name][BENEFIT].evidence}")
        elif find_dominating_point(result, results):
            warnings.append(f"{result.name}: {verdicts[result.name][GATE].evidence}")
    return warnings


def describe_robustness(team: Result, robustness: dict[str, Any] | None) -> dict[str, Verdict]:
    """Name for each kind of fault the mildest condition that breaks `team`, and the worst under which it holds."""
    if not robustness or not (conditions := robustness["conditions"]):
        return {}
    broken: dict[str, Any] = {}
    held: dict[str, str] = {}
    for row in sorted(conditions, key=lambda row: (row["severity"], -abs(row["difference"]))):
        same_kind = [other for other in conditions if other["kind"] == row["kind"]]
        if row["status"] == "breaks":
            broken.setdefault(row["kind"], row)
        elif all(other["status"] == "holds" for other in same_kind if other["severity"] <= row["severity"]):
            held[row["kind"]] = row["label"]
    notes = f" It holds with {_join_labels([*held.values()])}." if held else ""
    if not team.metrics["message_rate"]:
        notes += " It sends no messages, so no fault of the radio was tested."
    if not broken:
        answer = "Nothing tested breaks it" if all(row["status"] == "holds" for row in conditions) else "Cannot tell"
        return {CONDITIONS: Verdict(answer, f"For {team.name}, on {robustness['episodes']:,} episodes.{notes}")}
    before, *after = (format_number(row["score"]) for row in (robustness["nominal"], *broken.values()))
    evidence = f"For {team.name}, {team.metrics['about']['score']} goes from {before} to {_join_labels(after)}.{notes}"
    return {CONDITIONS: Verdict(f"It breaks with {_join_labels([row['label'] for row in broken.values()])}", evidence)}


def _join_labels(labels: list[str]) -> str:
    return " or ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
