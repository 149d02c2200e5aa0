"""The upgrade step for each param of Parley 0.1 that has changed. CHANGELOG.md lists the same steps."""

from typing import Any

REPLACED_KEYS = {
    "groups.reach": "move it to channel.range",
    "advantages.fragment": "use train.segment_length",
    "advantages.step_cost": "delete it, or subtract it from your environment's reward",
    "train.episodes": "use train.num_envs, or null",
    "train.max_steps": "use rounds.<name>.steps",
    "train.belief": "use train.prediction",
    "train.cuda_graphs": "delete it, since graphs are automatic",
    "train.compile": "delete it, since a compiled update is no faster",
}
DELETED_INITIATOR_KEYS = ("talk_cost", "noise_share", "explore", "refit_every", "episodes", "labels", "steps")
REPLACED_VALUES = {
    ("initiator.gain", "influence"): "regret",
    ("env.id", "pipeline.envs.speaker_listener:muted"): "speaker_listener",
}


def list_upgrade_steps(values: Any) -> str:
    """Return the steps that apply to the parsed file `values`, or an empty string."""
    sections = _select_mappings(values)
    keys = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    steps = [
        f"rounds.{name}.cycles: use steps = cycles × train.episodes × the mean episode length"
        for name, round_ in _select_mappings(sections.get("rounds")).items()
        if "cycles" in round_
    ]
    steps += [f"{key}: {step}" for key, step in REPLACED_KEYS.items() if key in keys]
    if deleted := [f"initiator.{key}" for key in DELETED_INITIATOR_KEYS if f"initiator.{key}" in keys]:
        steps.append(f"{', '.join(deleted)}: delete, since the initiator trains for the round's steps")
    steps += [f"{key}: replace {old} with {new}" for (key, old), new in REPLACED_VALUES.items() if keys.get(key) == old]
    if steps and keys.get("channel.message_size") and "channel.message_bits" not in keys:
        steps.append("channel.message_size: use channel.message_bits, or add message_bits: null")
    return "; ".join(steps)


def _select_mappings(values: Any) -> dict[Any, dict[Any, Any]]:
    return {key: value for key, value in values.items() if isinstance(value, dict)} if isinstance(values, dict) else {}
