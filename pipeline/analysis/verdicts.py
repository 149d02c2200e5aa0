"""Answers the report's questions for each communicating team, from intervals and paired tests."""

from typing import Any, NamedTuple

from pipeline.analysis.results import Result

SIGNIFICANCE_LEVEL = 0.05
MATCHED_SHARE = 0.9  # of a learned gate's messages, which the random control must send

BENEFIT, SUFFICIENCY = "Does communication help?", "How many bits are enough?"
CONTENT, GATE = "Does the content of messages matter?", "Does the learned gate beat a random one?"


class Verdict(NamedTuple):
    answer: str
    evidence: str
    command: str = ""
    """Exports the recommended `point`."""
    point: dict[str, Any] | None = None


def select_baseline(results: list[Result]) -> Result | None:
    """Return the silent team with the most training steps."""
    silent = [result for result in results if result.is_silent]
    return max(silent, key=lambda result: result.metrics["training_steps"], default=None)


def compute_verdicts(results: list[Result]) -> dict[str, dict[str, Verdict]]:
    """Return the verdicts by communicating round and question."""
    baseline, verdicts = select_baseline(results), {}
    for team in (result for result in results if not result.is_silent):
        answers = verdicts[team.name] = {BENEFIT: _judge_benefit(team, baseline)}
        if answers[BENEFIT].answer in ("Yes", "Cannot tell"):
            answers[SUFFICIENCY] = _describe_recommended_point(team)
        if team.metrics["message_rate"]:
            answers[CONTENT] = _judge_control(team, "swapped")
            if team.metrics["about"]["learned_gate"]:
                answers[GATE] = _judge_learned_gate(team, results)
    return verdicts


def find_dominating_point(team: Result, results: list[Result]) -> tuple[str, float, float] | None:
    """Return the round, bits and score of a point without a learned gate that beats `team` on both axes."""
    (score, sign), points = get_objective(team), []
    bound = sign * team.metrics[score]
    for other in results:
        if team.metrics["about"]["learned_gate"] and not (other.is_silent or other.metrics["about"]["learned_gate"]):
            bits = other.curve.messages_per_episode * other.metrics["about"]["message_bits"]
            is_better = (bits <= team.metrics["bits_per_episode"]) & (sign * other.curve.score > bound)
            points += [
                (other.name, *point) for point in zip(bits[is_better], other.curve.score[is_better], strict=True)
            ]
    return max(points, key=lambda point: sign * point[2], default=None)


def judge_difference(result: Result, test: dict[str, float]) -> str:
    """Answer whether the team's own score is better than that of a control, from their paired `test`."""
    if test["p_value"] >= SIGNIFICANCE_LEVEL:
        return "Not shown"
    return "Yes" if get_objective(result)[1] * test["difference"] > 0 else "No"


def _judge_benefit(team: Result, baseline: Result | None) -> Verdict:
    """Two training seeds can differ by more than their intervals, so the `swapped` control must be worse too."""
    if team.metrics["about"]["gate"] == "never":
        return Verdict("No", "it ended in silence, since messages did not improve its validation score.")
    if not team.metrics["message_rate"]:
        return Verdict("No messages", "it sent none in any episode.")
    if baseline is None:
        return Verdict("Cannot tell", "no round has gate: never, so there is no silent team to compare with.")
    own, silent, (score, sign) = team.metrics, baseline.metrics, get_objective(team)
    (low, high), (silent_low, silent_high) = (sorted(sign * x for x in side["ci95"][score]) for side in (own, silent))
    evidence = f"{score} {format_number(own[score])}, against {format_number(silent[score])} for {baseline.name}"
    if high < silent_low:
        return Verdict("No", f"{evidence}.")
    if low <= silent_high:
        return Verdict("Not shown", f"{evidence}. The intervals overlap.")
    if silent["training_steps"] < own["training_steps"]:
        steps = f"{silent['training_steps']:,} steps against {own['training_steps']:,}"
        return Verdict("Cannot tell", f"{evidence}, which had less training: {steps}.")
    if _judge_control(team, "swapped").answer != "Yes":
        return Verdict("Not shown", f"{evidence}. No harm from swapped messages is shown, so seeds may explain it.")
    return Verdict("Yes", f"{evidence}, and worse with swapped messages.")


def _judge_control(team: Result, name: str) -> Verdict:
    own, control, (score, _) = team.metrics, team.metrics["controls"][name], get_objective(team)
    condition = "with messages from other episodes" if name == "swapped" else "with as many messages at random"
    p_value = format_p_value(control["paired_test"]["p_value"])
    evidence = f"{format_number(own[score])}, against {format_number(control[score])} {condition} ({p_value})."
    return Verdict(judge_difference(team, control["paired_test"]), evidence)


def _judge_learned_gate(team: Result, results: list[Result]) -> Verdict:
    own, verdict, (score, _) = team.metrics, _judge_control(team, "random"), get_objective(team)
    if point := find_dominating_point(team, results):
        name, bits, value = point
        own_point = f"{format_number(own[score])} with {format_number(own['bits_per_episode'])} bits an episode"
        other_point = f"{format_number(value)} with {format_number(bits)}"
        return Verdict("No", f"it is worse than {name} on both axes: {own_point}, against {other_point}.")
    random_count = own["controls"]["random"]["messages_per_episode"]
    if verdict.answer == "Yes" and random_count < MATCHED_SHARE * own["messages_per_episode"]:
        return Verdict("Cannot tell", "no random gate was found that sends as many messages.")
    return verdict


def _describe_recommended_point(team: Result) -> Verdict:
    point, always, (score, _) = (
        team.metrics["recommended_point"],
        team.metrics["controls"]["always"],
        get_objective(team),
    )
    low, high = map(format_number, point["ci95"][score])
    evidence = (
        f"{format_number(point['messages_per_episode'])} messages of {team.metrics['about']['message_bits']:,} bits "
        f"under a {point['gate']} gate give {score} {format_number(point[score])} ({low} to {high}). "
        f"Always sending gives {format_number(always[score])}, with {format_number(always['bits_per_episode'])} bits."
    )
    command = " ".join(["parley export", team.name, *point["export_options"]])
    return Verdict(f"{format_number(point['bits_per_episode'])} bits an episode", evidence, command, point)


def get_objective(result: Result) -> tuple[str, int]:
    """Return the score's name, and the sign that makes higher values better."""
    return result.metrics["about"]["score"], -1 if result.metrics["about"]["lower_is_better"] else 1


def format_p_value(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def format_number(value: float) -> str:
    return (f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:#.3g}".rstrip(".") if value else "0").replace("-", "−")
