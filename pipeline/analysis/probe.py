"""Measures what a message says about its sender, with a regression that is scored on other episodes."""

from typing import Any

import torch
from torch import Tensor

from pipeline.models.team import Team

FEATURE_COUNT = 256
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1, 100)  # per row: the candidates for the ridge penalty
MIN_ROWS = 20  # in each of the two halves
MAX_TARGETS = 12  # that are stored


def split_observation(team: Team, observation: Tensor) -> dict[str, Tensor]:
    """Split normalized observations `[N, observation_size]` into fields, and vectors further into their entries.

    Adjacent entries that form a one-hot code stay together. A grid, an image or a text is its encoder's features.
    """
    parts, targets = team.encoder.by_name, {}
    for name, values in zip(parts, observation.split([part.size for part in parts.values()], 1), strict=True):
        if team.config.spec.fields[name].kind != "vector" or values.shape[1] == 1 or not len(values):
            targets[name] = values
            continue
        for start, stop in find_one_hot_ranges(values.cpu()):
            targets[f"{name}[{start}:{stop}]" if stop > start + 1 else f"{name}[{start}]"] = values[:, start:stop]
    return targets


def find_one_hot_ranges(values: Tensor) -> list[tuple[int, int]]:
    """Partition the columns into the longest runs of two-valued columns of which no row has more than one high."""
    is_high = values > values.amin(0)
    is_binary = (is_high == (values == values.amax(0))).all(0) | ~is_high.any(0)
    starts, is_taken = [], torch.ones(len(values), dtype=torch.bool)
    for index, column in enumerate(is_high.T):
        if index and is_binary[index - 1] and is_binary[index] and not (is_taken & column).any() and not is_taken.all():
            is_taken = is_taken | column
        else:
            starts.append(index)
            is_taken = column
    return list(zip(starts, [*starts[1:], values.shape[1]], strict=True))


def probe_messages(
    messages: Tensor, targets: dict[str, Tensor], episodes: Tensor, generator: torch.Generator
) -> list[dict[str, Any]]:
    """Return the R² of the best predicted `targets` `[N, ...]`, beside that of the same probe on shuffled messages.

    The probe is fitted on half of the episodes, and scored on the others. Targets that are constant are omitted.
    """
    is_test = episodes.unique(return_inverse=True)[1] % 2 == 1
    if min(is_test.sum(), (~is_test).sum()) < MIN_ROWS:
        return []
    targets = {name: values for name, values in targets.items() if (values[is_test] != values[is_test][0]).any()}
    if not targets:
        return []
    features, values = _compute_features(messages, generator), torch.cat(list(targets.values()), 1).double()
    shuffled = features[torch.randperm(len(features), generator=generator, device=generator.device)]
    errors = [_compute_test_errors(inputs, values, is_test) for inputs in (features, shuffled)]
    columns = torch.stack([*errors, values[is_test].var(0, correction=0)]).cpu()
    rows: list[dict[str, Any]] = []
    for name, part in zip(targets, columns.split([target.shape[1] for target in targets.values()], 1), strict=True):
        error, shuffled_error, variance = part.sum(1).tolist()
        scores = {"r2": 1 - error / variance, "shuffled_r2": 1 - shuffled_error / variance}
        rows.append({"field": name} | {key: round(score, 3) for key, score in scores.items()})
    return sorted(rows, key=lambda row: -row["r2"])[:MAX_TARGETS]


def _compute_features(messages: Tensor, generator: torch.Generator) -> Tensor:
    """One hidden layer of random ReLU units, so that a nonlinear code can be read by a linear regression."""
    inputs = (messages - messages.mean(0)).double()
    inputs = inputs / inputs.square().sum(1).mean().sqrt().clamp(min=1e-9)
    weights = torch.randn(inputs.shape[1] + 1, FEATURE_COUNT, generator=generator, device=generator.device).double()
    return (inputs @ weights[1:] + weights[0] / 2).relu()


def _compute_test_errors(features: Tensor, targets: Tensor, is_test: Tensor) -> Tensor:
    """Return each column's mean squared error under ridge regression, with its penalty from generalized validation."""
    features, targets = features - features[~is_test].mean(0), targets - targets[~is_test].mean(0)
    inputs, outputs = features[~is_test], targets[~is_test]
    eigenvalues, basis = torch.linalg.eigh(inputs.T @ inputs)
    projected = basis.T @ (inputs.T @ outputs)
    inverses = 1 / (eigenvalues + len(inputs) * eigenvalues.new_tensor(PENALTIES)[:, None])  # [penalty, feature]
    residuals = outputs.square().sum(0) - (inverses * (2 - inverses * eigenvalues)) @ projected.square()
    free_rows = len(inputs) - 1 - inverses @ eigenvalues
    best = (residuals / free_rows[:, None].square()).argmin(0)
    return (features[is_test] @ (basis @ (inverses[best].T * projected)) - targets[is_test]).square().mean(0)
