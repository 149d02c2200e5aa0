"""The names and spaces of an environment's agents, which are saved with a team."""

from collections.abc import Mapping, Sequence
from string import digits
from typing import Any

from pipeline.envs.declared import Declared, Dict, declare_space
from pipeline.envs.frozen import Frozen
from pipeline.errors import ParleyError

MASK = "action_mask"


class Role(Frozen):
    """Agents with the same spaces, whose names differ only in a trailing number."""

    agents: list[str]
    observation_space: Declared
    """Excludes any action mask."""
    action_space: Declared


class Roster(Frozen):
    agents: list[str]
    """In the order of their slots."""
    roles: list[Role]
    single: bool = False
    """True for a Gymnasium environment whose one agent has no name."""

    @classmethod
    def create_uniform(cls, count: int, observation_space: Any, action_space: Any) -> "Roster":
        agents, action = list(map(str, range(count))), declare_space(action_space, "action")
        role = Role(agents=agents, observation_space=declare_space(observation_space), action_space=action)
        return cls(agents=agents, roles=[role])

    @classmethod
    def from_spaces(cls, spaces: Mapping[Any, tuple[Any, Any]], single: bool = False) -> "Roster":
        """`spaces` maps each agent to its observation space and action space."""
        roles: dict[tuple[str, str], Role] = {}
        for agent, (observation_space, action_space) in spaces.items():
            observation = declare_space(observation_space)
            if isinstance(observation, Dict):
                observation = Dict(spaces={key: part for key, part in observation.spaces.items() if key != MASK})
            role = Role(agents=[], observation_space=observation, action_space=declare_space(action_space, "action"))
            roles.setdefault((str(agent).rstrip(digits), role.model_dump_json()), role).agents.append(str(agent))
        return cls(agents=list(map(str, spaces)), roles=list(roles.values()), single=single)

    def list_role_names(self) -> list[str]:
        """A role is named by its agents' prefix, or by its first agent if that prefix is empty or not unique."""
        prefixes = [role.agents[0].rstrip(digits).rstrip("_- ") for role in self.roles]
        pairs = zip(prefixes, self.roles, strict=True)
        return [prefix if prefix and prefixes.count(prefix) == 1 else role.agents[0] for prefix, role in pairs]

    def find_roles(self, names: Sequence[Any]) -> list[int]:
        """Return each agent's role index. A new name gets the only role whose names have the same prefix."""
        indices = {agent: index for index, role in enumerate(self.roles) for agent in role.agents}
        prefixes = [role.agents[0].rstrip(digits) for role in self.roles]
        for name in set(map(str, names)) - indices.keys():
            if len(prefixes) > 1 and prefixes.count(name.rstrip(digits)) != 1:
                raise ParleyError(f"the team knows no agent {name!r}; it has {', '.join(self.agents)}")
            indices[name] = prefixes.index(name.rstrip(digits)) if len(prefixes) > 1 else 0
        return [indices[str(name)] for name in names]
