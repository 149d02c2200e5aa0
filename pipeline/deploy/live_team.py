"""Runs a trained team on the observations of a user's own loop."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from pipeline.communication.groups import GroupState
from pipeline.communication.link_model import EMPTY
from pipeline.communication.traffic import PADDING_INDEX
from pipeline.deploy.agent_runtime import PayloadCodec
from pipeline.envs.checks import flatten_view
from pipeline.envs.contract import View
from pipeline.envs.space_union import SpaceUnion
from pipeline.envs.spaces import nest_actions
from pipeline.envs.text import unpack_texts
from pipeline.errors import ParleyError
from pipeline.models.team import CommunicationConfig, Team, TeamInputs
from pipeline.runtime import create_generator, derive_seed, select_device, use_single_thread
from pipeline.storage.teams import read_team
from pipeline.trees import find_rows, index_tree, tree_map


def load_team(path: str | Path, *, device: str = "cpu", seed: int = 0, greedy: bool = False) -> "LiveTeam":
    """Load the team in the directory `path`. It samples its actions, or with `greedy` takes the likeliest."""
    return LiveTeam(read_team(Path(path), select_device(device)), seed, greedy)


class AgentRollouts(NamedTuple):
    """One agent's imagined rollouts, as arrays `[first action, depth, ...]`. A text field stays one string."""

    actions: Any
    observations: dict[str, Any]
    rewards: Any
    ends: Any


class Message(NamedTuple):
    values: np.ndarray
    """`[M]`: the numbers that the receivers decode."""
    payload: bytes
    """The same message as `agent_runtime.py` transmits it."""


class LiveTeam:
    """Runs one episode at a time, under the team's own gate and link model."""

    groups: list[list[Any]]
    """The groups of the last `act`, each with its initiator first. For a broadcast: the sender, then its receivers."""

    def __init__(self, team: Team, seed: int, greedy: bool) -> None:
        self.team, self.seed, self.greedy, self.episode_count = team, seed, greedy, 0
        self.roster, self.spec = team.config.roster, team.config.spec
        self._codec = PayloadCodec(team.message_encoder.bits)
        self.reset()

    def reset(self) -> None:
        """Start a new episode."""
        seed, device = derive_seed(self.seed, self.episode_count), self.team.device
        self.generators = {purpose: create_generator(device, seed, purpose) for purpose in ("action", "link")}
        self.union, self.carry = SpaceUnion(self.roster, []), self.team.create_carry(1, 0)
        self.groups, self.step_count, self.episode_count = [], 0, self.episode_count + 1
        self.continuing: set[Any] = set()
        self._sent_values: dict[Any, np.ndarray] = {}

    def forget(self, agent: Any) -> None:
        """Reset the state of `agent`, whose name a new agent takes at once. An absent agent is reset anyway."""
        self.continuing.discard(agent)

    def act(self, observations: Any, infos: Any = None) -> Any:
        """Map a dict or a list of observations, or a Gymnasium team's one observation, to actions in the same form.

        None stands for an absent agent. `infos` may hold each agent's `action_mask`, `position` and `neighbours`.
        """
        return self._apply(self._select_actions, observations, infos)

    def imagine(self, observations: Any, infos: Any = None) -> Any:
        """Like `act`, but return `AgentRollouts` in place of each action, and take no step."""
        return self._apply(self._imagine_rollouts, observations, infos)

    @property
    def agents(self) -> list[Any]:
        return list(self.union.names)

    @property
    def messages(self) -> dict[Any, Message]:
        """What each sender transmitted in the last `act`, received or not. All members of a group send."""
        return {name: Message(values, self._codec.encode_message(values)) for name, values in self._sent_values.items()}

    @property
    def matrix(self) -> list[list[bool]]:
        """ATOC's communication matrix: row i marks the group of `agents[i]`."""
        groups = {group[0]: set(group) for group in self.groups}
        return [[name in groups.get(initiator, ()) for name in self.union.names] for initiator in self.union.names]

    @use_single_thread()
    @torch.no_grad()
    def _apply(self, function: Callable[[View], dict[Any, Any]], observations: Any, infos: Any) -> Any:
        if self.roster.single:
            return function(self._create_view({"agent": observations}, {"agent": infos}))["agent"]
        if is_list := not isinstance(observations, Mapping):
            has_roles = len(self.roster.roles) > 1
            names = self.roster.agents if has_roles else range(max(len(observations), len(self.union.names)))
            if len(names) != len(observations):
                expected = f"{len(names)} entries, with None for an absent agent, or be a dict by agent"
                raise ParleyError(f"observations must have {expected}; got {len(observations)} entries")
            observations = dict(zip(names, observations, strict=True))
            infos = infos if isinstance(infos, Mapping | None) else dict(zip(names, infos, strict=False))
        results = function(self._create_view(observations, infos or {})) if observations or self.union.names else {}
        return list(map(results.get, observations)) if is_list else {name: results.get(name) for name in observations}

    def _create_view(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any]) -> View:
        if new_names := [name for name in observations if name not in self.union.slots]:
            self._add_agents(new_names)
        present = {name: value for name, value in observations.items() if value is not None or self.roster.single}
        view = self.union.create_view([present], [infos])
        if self.team.config.channel.range and view.positions is None:
            if len(present) > 1 and self.team.config.gate != "never":
                raise ParleyError("infos must give each agent's position, since the team has a channel.range")
            view = view._replace(positions=torch.zeros(*view.alive.shape, 1))
        view = flatten_view(view, view.alive, self.union.observation_space, self.spec, self._describe_agent)
        return tree_map(lambda tensor: tensor.to(self.team.device), view)

    def _select_actions(self, view: View) -> dict[Any, Any]:
        team, names = self.team, self.union.names
        continues = torch.tensor([[[name in self.continuing for name in names]]], device=team.device)
        inputs = TeamInputs(index_tree(view, None), continues)
        output, self.carry = team(inputs, self.carry, CommunicationConfig(team.gate), self.generators["link"])
        distribution = team.action_head(output.features, inputs.view.mask)
        noise = team.action_head.draw_noise(self.generators["action"], *continues.shape)
        rows = (distribution.compute_mode() if self.greedy else distribution.sample(noise))[0]
        if isinstance(state := self.carry.link_state, GroupState):
            groups = [[slot for slot in group if slot != PADDING_INDEX] for group in state.members[0].tolist()]
            senders = sorted({slot for group in groups if len(group) > 1 for slot in group})
        else:  # a delayed packet counts at the step in which it is sent
            reached = ((state.age[0] == 0) | (state.delays[0, :1] != EMPTY).any(0)).cpu().numpy()
            senders = find_rows(output.traffic.sent).tolist()
            groups = [[slot, *reached[:, slot].nonzero()[0].tolist()] for slot in senders]
        self.groups = [[names[slot] for slot in group] for group in groups if group]
        values = output.message[0, 0].cpu().numpy()
        self._sent_values = {names[slot]: values[slot].copy() for slot in senders}
        actions = nest_actions(self.union.action_space, rows, len(self.spec.actions.branches))
        (by_agent,) = self.union.split_actions(actions, view.alive.cpu())
        self.continuing, self.step_count = set(by_agent), self.step_count + 1
        return by_agent

    def _imagine_rollouts(self, view: View) -> dict[Any, Any]:
        if (imagination := self.team.encoder.imagination) is None:
            raise ParleyError("imagine() requires imagination.model 'learned' or 'copy'; got 'none'")
        fields, slots = index_tree(view.observation, 0), find_rows(view.alive)
        indices, *predictions = imagination.imagine(self.team.encoder.tokenize_texts(fields), slots)
        actions = nest_actions(self.union.action_space, imagination.actions[indices], imagination.actions.shape[1])
        rollouts = tree_map(lambda tensor: tensor.cpu(), AgentRollouts._make([actions, *predictions]))
        results = {}
        for row, slot in enumerate(slots.tolist()):
            results[self.union.names[slot]] = own = tree_map(torch.Tensor.numpy, index_tree(rollouts, row))
            own.observations.update({name: unpack_texts(fields[name])[slot] for name in self.team.encoder.text_fields})
        return results

    def _add_agents(self, new_names: list[Any]) -> None:
        """Assign slots in the order of training, with unknown names last, and move the carry to those slots."""
        ranks, old_names = {name: rank for rank, name in enumerate(self.roster.agents)}, self.union.names
        names = sorted(old_names + new_names, key=lambda name: ranks.get(str(name), len(ranks)))
        self.union, old, new = SpaceUnion(self.roster, names), self.carry, self.team.create_carry(1, len(names))
        slots = torch.tensor([self.union.slots[name] for name in old_names], dtype=torch.long, device=self.team.device)
        tree_map(lambda target, source: target.index_copy_(1, slots, source), new[:3], old[:3])
        new.past_messages.index_copy_(2, slots, old.past_messages)
        if isinstance(new.link_state, GroupState):
            members, step = old.link_state
            new.link_state.members[:, slots, : members.shape[2]] = slots[members].where(members >= 0, PADDING_INDEX)
            new.link_state.step.copy_(step)
        else:
            for target, source in zip(new.link_state, old.link_state, strict=True):
                target[..., slots[:, None], slots] = source
        self.carry = new

    def _describe_agent(self, env_index: int, slot: int) -> str:
        return f"agent {self.union.names[slot]!r}, step {self.step_count}"
