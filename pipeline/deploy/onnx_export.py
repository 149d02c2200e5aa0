"""One agent's part of `Team.forward` as stateless ONNX graphs, and the manifest that describes them."""

import json
import logging
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import opset20
from torch import Tensor, nn

from pipeline.communication.broadcast import Broadcast
from pipeline.communication.channels import SEED_COUNT
from pipeline.communication.groups import GroupExchange
from pipeline.deploy.onnx_shapes import remove_unit_dimensions
from pipeline.envs.space_union import SpaceUnion
from pipeline.envs.spaces import describe_actions, iterate_leaves
from pipeline.envs.text import BYTES_PER_CHARACTER
from pipeline.errors import ParleyError
from pipeline.models.fields import Tokens
from pipeline.models.initiator import Feedback
from pipeline.models.team import Carry, Team
from pipeline.models.vocabulary import PADDING, UNKNOWN
from pipeline.storage.layout import compute_checksums, read_versioned

VERSION, MANIFEST, RUNTIME = 2, "manifest.json", "agent_runtime.py"
ONNX_OPSET = 20  # pinned, because torch's default changes between releases
CACHE_INPUTS = ("cached", "age", "valid")  # their second dimension is dynamic
SAMPLED_GATES = ("random", "sampled")

Tensors = dict[str, Tensor]


class Graph(nn.Module):
    """`compute_outputs` as a module. Tensors are `[1, ...]`, and the team reads them as `[1, 1, 1, ...]`."""

    def __init__(self, team: Team, compute_outputs: Callable[..., Tensors], input_names: list[str]) -> None:
        super().__init__()
        self.team, self.compute_outputs, self.input_names = team, compute_outputs, input_names

    def forward(self, *tensors: Tensor) -> Tensors:
        inputs = {
            name: tensor.view(1, 1, *tensor.shape) for name, tensor in zip(self.input_names, tensors, strict=True)
        }
        return {name: tensor.flatten(0, 2).clone() for name, tensor in self.compute_outputs(self.team, inputs).items()}


def _has_feedback(team: Team) -> bool:
    """Whether `memory` holds the whole carry. Otherwise it is the receiver state alone, as in version 1."""
    return isinstance(team.protocol, Broadcast) or team.core.sender_size > 0 or team.config.gain == "regret"


def _pack_memory(carry: Carry) -> Tensor:
    return torch.cat([carry.sender_state, carry.receiver_state, *carry.feedback], -1)[None]


def _unpack_memory(team: Team, memory: Tensor) -> tuple[Feedback, Carry, Tensor]:
    """Return the last arguments of the team's methods: `feedback`, `carry` and `keep`."""
    carry = team.create_carry(1, 1)._replace(receiver_state=memory[0])
    if _has_feedback(team):
        sizes = [team.core.sender_size, team.core.receiver_size, *(part.shape[-1] for part in carry.feedback)]
        sender_state, receiver_state, *feedback = memory[0].split(sizes, -1)
        carry = Carry(sender_state, receiver_state, Feedback(*feedback), *carry[3:])
    return Feedback._make(part[None] for part in carry.feedback), carry, torch.ones(1, 1, 1, 1)


def _compute_think(team: Team, inputs: Tensors) -> Tensors:
    fields: dict[str, Any] = {name: inputs[name].flatten(0, 2) for name in team.config.spec.fields}
    fields |= {name: Tokens(fields[name], torch.zeros(1, dtype=torch.long)) for name in team.encoder.text_fields}
    feedback, carry, keep = _unpack_memory(team, inputs["memory"])
    _, thought, message, carry = team.encode_message(fields, feedback, carry, keep)
    gain = torch.ones(1, 1, 1)
    probability = gain * team.send_rate if team.config.gate == "random" else gain
    if team.config.gate in ("threshold", "sampled"):
        gain, probability, _ = team.predict_gain(thought, message, feedback)
    if _has_feedback(team):  # `thought` carries all that act.onnx needs from this graph
        thought = torch.cat([thought, message, carry.sender_state[None]], -1)
    return {"thought": thought, "message": message, "gain": gain, "probability": probability}


def _compute_integrate(team: Team, inputs: Tensors) -> Tensors:
    messages, present, seed = (tensor[0, 0] for tensor in inputs.values())
    channel: Any = team.protocol.channel
    integrated = channel(team.message_encoder.quantize(messages), present, seed % SEED_COUNT)
    exchanges = (present.sum(1, keepdim=True) > 1) & (present[:, :1] | (not channel.is_one_way))
    return {"integrated": (integrated * (present & exchanges)[..., None])[None, None]}


def _compute_act(team: Team, inputs: Tensors) -> Tensors:
    feedback, carry, keep = _unpack_memory(team, inputs["memory"])
    thought, message, sent = inputs["thought"], feedback.message, inputs.get("sent", keep[..., 0])
    if _has_feedback(team):
        thought, message, state = thought.split([team.thought_size, team.message_size, team.core.sender_size], -1)
        carry = carry._replace(sender_state=state[0])
    if isinstance(team.protocol, Broadcast):
        received = team.protocol.aggregate_messages(thought, message, *(inputs[name] for name in CACHE_INPUTS))
    else:
        received = inputs["integrated"]
    features, carry = team.update_hidden_state(thought, message, sent, received, feedback, carry, keep)
    distribution = team.action_head(features, inputs["mask"])
    return {
        "action": distribution.sample(inputs["noise"]),
        "likeliest_action": distribution.compute_mode(),
        "new_memory": _pack_memory(carry) if _has_feedback(team) else features,
    }


def _create_example_inputs(team: Team) -> dict[Callable[..., Tensors], Tensors]:
    config, size, has_feedback = team.config, team.message_size, _has_feedback(team)
    memory = _pack_memory(team.create_carry(1, 1))[0, 0] if has_feedback else torch.zeros(1, config.team.width)
    graphs: dict[Callable[..., Tensors], Tensors] = {_compute_think: {"memory": memory}}
    for name, field in config.spec.fields.items():
        shape = [field.size // BYTES_PER_CHARACTER] if field.kind == "text" else field.shape  # a word id per character
        dtype = torch.long if field.kind == "text" else getattr(torch, field.dtype)
        graphs[_compute_think][name] = torch.full((1, *shape), max(field.first, default=0), dtype=dtype)
    count = config.groups.bandwidth + 1 if isinstance(team.protocol, GroupExchange) else 3
    messages, flags = torch.zeros(1, count, size), torch.ones(1, count, dtype=torch.bool)
    received = {"cached": messages, "age": flags.long(), "valid": flags}
    if isinstance(team.protocol, GroupExchange):
        graphs[_compute_integrate] = {"messages": messages, "present": flags, "seed": torch.zeros(1, dtype=torch.long)}
        received = {"integrated": torch.zeros(1, size)}
    thought = torch.zeros(1, team.thought_size + has_feedback * (size + team.core.sender_size))
    mask, noise = torch.ones(1, config.spec.actions.mask_size).bool(), torch.zeros(1, config.spec.actions.size)
    sent = {"sent": torch.ones(1, dtype=torch.bool)} if has_feedback else {}
    return graphs | {
        _compute_act: {"thought": thought, **received, "memory": memory, "mask": mask, "noise": noise, **sent}
    }


def _translate_lerp(start: Any, end: Any, weight: Any) -> Any:
    """Three nodes, where torch's translation has eight."""
    return opset20.Add(start, opset20.Mul(weight, opset20.Sub(end, start)))


@torch.no_grad()
def _export_graph(graph: Graph, inputs: Tensors, path: Path) -> dict[str, Any]:
    """Return the graph's entry in the manifest."""
    output_names = list(graph.eval()(*inputs.values()))  # also fills the cache of `constant` before tracing
    dimensions = tuple({1: torch.export.Dim.DYNAMIC} if name in CACHE_INPUTS else None for name in inputs)
    for logger_name in ("torch.onnx", "onnx_ir"):  # they list absent optional packages, and skipped optimizations
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=output_names,
            opset_version=ONNX_OPSET,
            dynamic_shapes=(dimensions,) if any(dimensions) else None,
            custom_translation_table={torch.ops.aten.lerp.Tensor: _translate_lerp},
            verbose=False,
        )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with local paths
    model = program.model_proto
    remove_unit_dimensions(model.graph)
    onnx.save(model, path)
    entries: dict[str, Any] = {}
    for name, tensor in inputs.items():
        shape = [1, None, *tensor.shape[2:]] if name in CACHE_INPUTS else list(tensor.shape)
        entries[name] = {"shape": shape, "dtype": tensor.numpy().dtype.name}
    return {"inputs": entries, "outputs": output_names}


def _describe_roles(team: Team) -> list[dict[str, Any]]:
    """For each role: its position in the union of all roles' spaces, and the values of the fields that it lacks."""
    roles = team.config.roster.roles
    union = SpaceUnion(team.config.roster, [role.agents[0] for role in roles])
    fields = list(iterate_leaves(union.observation_space, "observation", union.create_view([{}], [{}]).observation))
    specs = list(enumerate(map(describe_actions, union.action_spaces)))
    owners = [space for space, spec in specs for _ in spec.branches] + [
        space for space, spec in specs for _ in spec.low
    ]
    return [
        {
            "prefix": f"observation.{union.observation_indices[index]}" if len(roles) > 1 else "observation",
            "defaults": {name: values[0, index].tolist() for name, _, values in fields if values[0, index].any()},
            "mask": union.role_mask[index].tolist(),
            "mask_columns": union.choice_columns[space].tolist(),
            "action_columns": [column for column, owner in enumerate(owners) if owner == space],
        }
        for index, space in enumerate(union.action_indices.tolist())
    ]


def check_unmodified(directory: Path) -> None:
    """Raise an error if `directory` holds an export in which the user has edited a file."""
    if (directory / MANIFEST).exists():
        expected = read_versioned(directory / MANIFEST, "export", VERSION)[1].get("checksums", {})
        actual = compute_checksums(directory, [name for name in expected if (directory / name).exists()])
        for name, _ in actual.items() - expected.items():
            raise ParleyError(f"cannot replace {directory}: {name} was modified; move or delete that file")


def export_team(team: Team, origin: dict[str, Any], directory: Path) -> None:
    """Write the graphs, a manifest with the entries of `origin` and, for the broadcast protocol, the runtime."""
    graphs, settings = {}, team.config.model_dump(mode="json")
    for function, inputs in _create_example_inputs(team).items():
        name = f"{function.__name__.removeprefix('_compute_')}.onnx"
        graphs[name] = _export_graph(Graph(team, function, list(inputs)), inputs, directory / name)
    gate, learned_threshold = team.config.gate, team.threshold.nan_to_num(posinf=torch.inf).item()
    threshold = {"never": torch.inf, "always": 0.0, "random": 0.0}.get(gate, learned_threshold)
    link = team.config.channel.model_dump(include={"protocol", "delay_steps", "drop", "max_senders", "range"})
    manifest = {
        "format": "parley.export",
        "version": VERSION,
        **origin,
        "gate": gate,
        "send_rate": float(f"{team.send_rate.item():.6g}") if gate == "random" else None,
        "graphs": graphs,
        "initiator": {"threshold": threshold if threshold < torch.inf else None, "sampled": gate in SAMPLED_GATES},
        "link": link | {"message_bits": team.message_bits, "bit_widths": team.message_encoder.bits},
        "normalisers": {
            name: {key: part.get_buffer(f"normalizer.{key}").tolist() for key in ("mean", "scale")}
            for name, part in team.encoder.by_name.items()
            if hasattr(part, "normalizer")
        },
        "vocabulary": {"padding": PADDING, "unknown": UNKNOWN, "words": team.encoder.vocabulary.ids},
        "fields": settings["spec"]["fields"],
        "actions": settings["spec"]["actions"],
        "roster": settings["roster"],
        "roles": _describe_roles(team),
    }
    if isinstance(team.protocol, GroupExchange):
        manifest["groups"] = settings["groups"] | {"reach": link["range"], "one_way": team.protocol.channel.is_one_way}
    else:
        manifest["link"]["max_age"] = team.protocol.max_age
        shutil.copyfile(Path(__file__).with_name(RUNTIME), directory / RUNTIME)
    manifest["checksums"] = compute_checksums(directory, sorted(path.name for path in directory.iterdir()))
    (directory / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
