"""Records what a team sends on the held-out episodes: the message log, send rates, and the rows of the probe."""

import json
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from pipeline.analysis.probe import probe_messages, split_observation
from pipeline.analysis.runner import EpisodeRunner
from pipeline.analysis.sampling import Reservoir
from pipeline.analysis.summaries import round_number
from pipeline.params import MAX_STEPS
from pipeline.training.episodes import EpisodeStep

LOG_VERSION = 2
LOG_KINDS = ("vector", "category")  # of the sender's observation fields that the log holds
MAX_LOG_ROWS, MAX_PROBE_ROWS = 20_000, 4096
MAX_NUMBERS = 2**21  # in the log, or in the probe's rows of one role: it lowers those limits for wide rows
MAX_TIME_BINS = 50


class MessageRecorder:
    """`record_step` is an `on_step` callback that reads nothing from the device."""

    def __init__(self, runner: EpisodeRunner) -> None:
        team = runner.team
        self.runner, self.generator = runner, runner.create_generator("probe")
        self.fields = {name: field.size for name, field in team.config.spec.fields.items() if field.kind in LOG_KINDS}
        self.log = Reservoir(_compute_capacity(MAX_LOG_ROWS, team.message_size + sum(self.fields.values())))
        capacity = _compute_capacity(MAX_PROBE_ROWS, team.message_size + team.encoder.observation_size)
        self.samples = {name: Reservoir(capacity, self.generator) for name in runner.roles}
        self.counts: dict[int, Tensor] = {}
        """By step, `[2, A]`: the agents that sent, and those that were alive."""
        self.final_positions: Tensor | None = None
        """`[episode, A, D]`: where each agent last acted."""

    def record_step(self, record: EpisodeStep) -> None:
        step, episodes, view, output = record
        sent, message_count, routing = output.traffic
        self.counts[step] = self.counts.get(step, 0) + torch.cat([sent, view.alive]).sum(1)
        if routing is None and self.log.parts:  # nobody sends, and the log has its columns
            return
        agents, is_transmitted = torch.arange(sent.shape[2], device=sent.device), (message_count[0] > 0).long()
        episode, agent = torch.broadcast_tensors(episodes[:, None], agents)
        rows = {"episode": episode, "step": torch.full_like(agent, step), "agent": agent}
        rows |= {"sent": sent[0], "message_count": message_count[0], "message": output.message[0]}
        rows |= {name: view.observation[name].reshape(*agent.shape, size) for name, size in self.fields.items()}
        index = (episode * (MAX_STEPS + 1) + step) * len(agents) + agent
        self.log.add_rows(_flatten_rows(rows), is_transmitted.flatten(), -index.flatten())

        rows = {"episode": episode, "agent": agent, "message": output.message[0], "observation": output.observation[0]}
        if view.positions is not None and self.runner.vector_env.env.playable:
            rows["position"] = positions = view.positions[0].float()
            if self.final_positions is None:
                self.final_positions = positions.new_zeros(self.runner.episode_count, *positions.shape[1:])
            self.final_positions[episodes] = positions.where(view.alive[0, ..., None], self.final_positions[episodes])
        for name, slots in self.runner.roles.items():
            self.samples[name].add_rows(_flatten_rows(rows, slots), is_transmitted[:, slots].flatten())

    def describe_roles(self) -> dict[str, dict[str, Any]]:
        """Return each role's send rate, in total and over the episode, and what its messages predict."""
        counts = torch.stack(list(self.counts.values())).double()
        bin_size, roles = -(-len(counts) // MAX_TIME_BINS), {}
        for name, slots in self.runner.roles.items():
            bins = torch.stack([part.sum(0) for part in counts[..., slots].sum(2).split(bin_size)]).tolist()
            send_count, step_count = map(sum, zip(*bins, strict=True))
            timeline = [[i * bin_size, round_number(sent / alive)] for i, (sent, alive) in enumerate(bins) if alive]
            roles[name] = {
                "agents": len(slots),
                "sends": int(send_count),
                "send_rate": round_number(send_count / max(step_count, 1)),
                "send_rate_by_step": timeline,
                "probe": self._probe_role(name),
            }
        return roles

    def write_log(self, path: Path) -> None:
        """Write the first transmitted messages, in the order of episode, step and agent."""
        columns = {name: values.cpu().numpy() for name, values in self.log.read_rows(1).items()}
        roster, vectors = self.runner.vector_env.roster, {name: columns.pop(name) for name in ("message", *self.fields)}
        roles = {slot: name for name, slots in self.runner.roles.items() for slot in slots.tolist()}
        columns["agent_name"] = pa.array([roster.agents[slot] for slot in columns["agent"]], pa.string())
        columns["role"] = pa.array([roles[slot] for slot in columns["agent"]], pa.string())
        for name, values in vectors.items():
            columns[name] = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
        header = json.dumps({"format": "parley.messages", "version": LOG_VERSION})
        pq.write_table(pa.table(columns, metadata={"parley": header}), path, compression="zstd")

    def _probe_role(self, name: str) -> list[dict[str, Any]]:
        rows = self.samples[name].read_rows(1)
        targets = split_observation(self.runner.team, rows["observation"])
        if self.final_positions is not None:
            targets["position"] = rows["position"]
            targets["final position"] = self.final_positions[rows["episode"], rows["agent"]]
        return probe_messages(rows["message"], targets, rows["episode"], self.generator)


def _compute_capacity(max_rows: int, row_size: int) -> int:
    return min(max_rows, MAX_NUMBERS // row_size + 1)


def _flatten_rows(rows: dict[str, Tensor], slots: Tensor | slice = slice(None)) -> dict[str, Tensor]:
    """From `[E, A, ...]` to one row for each environment and each agent in `slots`."""
    return {name: values[:, slots].flatten(0, 1) for name, values in rows.items()}
