"""Computes the layout of `templates/replay.svg`, which is animated without a script."""

from typing import Any

import numpy as np

SCENE_PIXELS = 400
STEP_SECONDS, MAX_SECONDS = 0.55, 25
PAUSE_FRAMES = 3  # repetitions of the last frame


def compute_layout(replay: dict[str, Any]) -> dict[str, Any]:
    scene = replay["scene"]
    scale = SCENE_PIXELS / (scene["high"] - scene["low"])

    def convert_to_pixels(points: Any) -> np.ndarray:
        return ((np.array(points or np.zeros((0, 2)))[..., ::-1] - scene["low"]) * scale).round(1)

    positions = convert_to_pixels(replay["positions"])
    step_count, agent_count, _ = positions.shape
    if scene["cells"]:  # agents may share a cell, so each has its own offset
        angles = np.arange(agent_count) * 2 * np.pi / agent_count
        positions = (positions + 0.17 * scale * np.stack([np.cos(angles), np.sin(angles)], 1)).round(1)
    frames = [*range(step_count), *[step_count - 1] * PAUSE_FRAMES]
    is_new, is_shown = np.array(replay["new"])[frames].T, np.array(replay["shown"], int)[frames].T.tolist()
    return replay | {
        "side": SCENE_PIXELS,
        "frames": len(frames),
        "duration": round(min(STEP_SECONDS * len(frames), MAX_SECONDS), 2),
        "cell": round(scale, 2),
        "radius": round(max(scene["radius"] * scale, 3), 1),
        "cells": convert_to_pixels(scene["cells"]).tolist(),
        "goals": convert_to_pixels(scene["goals"]).tolist(),
        "positions": positions.tolist(),
        "agents": [(_format_path(positions[frames, i], is_new[i]), is_shown[i]) for i in range(agent_count)],
    }


def _format_path(positions: np.ndarray, is_new: np.ndarray) -> str:
    """Three keyframes per step: an agent waits while messages are shown, then moves, unless its slot is reused."""
    targets = np.where(np.append(is_new[1:], True)[:, None], positions, np.roll(positions, -1, 0))
    return ";".join(f"{x:g} {y:g}" for x, y in np.stack([positions, positions, targets], 1).reshape(-1, 2))
