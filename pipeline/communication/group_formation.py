"""Initiators select collaborators among the agents that they can reach. Member lists are `[E, A, K]`."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.communication.link_model import compute_reachability
from pipeline.communication.traffic import PADDING_INDEX
from pipeline.envs.contract import View
from pipeline.runtime import uniform
from pipeline.trees import find_rows, scatter_rows

FREE, SELECTED, INITIATOR, UNREACHABLE = range(4)  # the order in which an initiator selects agents


def form_groups(opens: Tensor, view: View, size: int, max_distance: float | None, generator: torch.Generator) -> Tensor:
    """Return the groups of the agents `opens` `[E, A]`. An initiator that reaches nobody has none."""
    agent_count, rows, angles = opens.shape[1], find_rows(opens), uniform(generator, *opens.shape)
    reachable = compute_reachability(view._replace(neighbours=None), max_distance)
    if not len(rows) or size == 1:
        return torch.full((*opens.shape, size), PADDING_INDEX, device=opens.device)
    env, initiator = rows // agent_count, rows % agent_count
    candidates = _sort_candidates(view, env, initiator, reachable, angles)
    if (agent_count - 1 if view.neighbours is None else candidates.shape[1]) >= size:
        candidates = _select_collaborators(candidates, opens, env, initiator, size - 1)
    members = pad(torch.cat([initiator[:, None], candidates], 1), (0, size), value=PADDING_INDEX)[:, :size]
    members = members.masked_fill(members[:, 1:2] == PADDING_INDEX, PADDING_INDEX)
    return scatter_rows(members, rows, opens.shape, PADDING_INDEX)


def retain_members(members: Tensor, staying: Tensor) -> Tensor:
    """Remove the agents that are not `staying` `[E, A]` from their groups. A group ends with its initiator."""
    present = (members != PADDING_INDEX) & staying.gather(1, members.clamp(min=0).flatten(1)).view_as(members)
    present &= present[..., :1] & (present.sum(-1, keepdim=True) > 1)
    return members.masked_fill(~present, PADDING_INDEX).gather(-1, (~present).byte().argsort(dim=-1, stable=True))


def _sort_candidates(view: View, env: Tensor, initiator: Tensor, reachable: Tensor | None, angles: Tensor) -> Tensor:
    """`[G, R]`: the agents that each initiator can reach, nearest first, then padding.

    Without positions and neighbours, the agents are ordered by their random `angles` `[E, A]` on a circle.
    """
    if view.neighbours is None:
        others = torch.arange(view.alive.shape[1], device=env.device).expand(len(env), -1)
    else:
        others = view.neighbours[env, initiator]
        others = others[:, others.amax(0) != PADDING_INDEX]  # an adapter pads its lists to the whole team
    env, initiator = env[:, None], initiator[:, None]
    is_candidate = (others != PADDING_INDEX) & (others != initiator) & view.alive[env, others]
    if reachable is not None:
        is_candidate &= reachable[env, others, initiator]
    if view.positions is not None:
        distances = torch.linalg.vector_norm(view.positions[env, others] - view.positions[env, initiator], dim=2)
    else:
        distances = (angles[env, others] - angles[env, initiator]) % 1 * (view.neighbours is None)
    order = distances.masked_fill(~is_candidate, torch.inf).argsort(dim=1, stable=True)
    return others.masked_fill(~is_candidate, PADDING_INDEX).gather(1, order)


def _select_collaborators(candidates: Tensor, opens: Tensor, env: Tensor, initiator: Tensor, count: int) -> Tensor:
    """Select `[G, count]` out of `[G, R]`.

    A selection depends on the earlier ones, so the first initiators of all environments select, then the second ones.
    """
    ranks = opens.cumsum(1)[env, initiator] - 1
    selected, status = torch.empty_like(candidates[:, :count]), (opens * INITIATOR).flatten()
    slots = env[:, None] * opens.shape[1] + torch.where(candidates == PADDING_INDEX, initiator[:, None], candidates)
    for groups in ranks.argsort(stable=True).split(ranks.bincount().tolist()):
        preference = status[slots[groups]].masked_fill(candidates[groups] == PADDING_INDEX, UNREACHABLE)
        best = preference.argsort(dim=1, stable=True)[:, :count].sort(1).values
        selected[groups] = candidates[groups].gather(1, best)
        is_agent = selected[groups] != PADDING_INDEX
        status.scatter_reduce_(0, slots[groups].gather(1, best).flatten(), is_agent.flatten() * SELECTED, "amax")
    return selected
