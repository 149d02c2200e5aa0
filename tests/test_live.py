"""A trained team outside the pipeline: through `load_team`, and as ONNX graphs that exchange only bytes."""

import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.communication.quantization import distribute_bits
from pipeline.deploy import agent_runtime, onnx_export
from pipeline.deploy.agent_runtime import AgentRuntime, PayloadCodec
from pipeline.errors import ParleyError
from pipeline.models.team import CommunicationConfig
from pipeline.runtime import derive_seed
from pipeline.storage.teams import save_team
from pipeline.tasks import speaker_listener
from pipeline.training.episodes import record_episodes, run_episodes
from tests.foreign import Sampler, Shifts, Street
from tests.helpers import ROOT, Project, create_env, create_segment, create_team
from tests.test_udp_example import import_example

TIMETABLE = {"a_0": "  xxxxxxxxxC", "a_1": "xxT xxxxxxxT", "a_2": "xxxxV", "a_3": "C  xxxxxxxxC"}
FIXTURE_DIRECTORY = ROOT / "tests/fixtures/version_1"
GROUPS = {"protocol": "groups"}
VERSION_1 = {"team": {"core": "gru"}, "gain": "value"}


def save_gated_team(directory, vector_env, **sections):
    """Save and return an untrained team whose threshold gate opens on some steps only."""
    team, gains = create_team(vector_env, **{"gate": "threshold", "gain": "regret"} | sections), []
    segment = create_segment(team, vector_env, episode_count=2)
    observation = {name: field[segment.view.alive] for name, field in segment.view.observation.items()}
    team.encoder.update_normalizers(observation, segment.view.alive[segment.view.alive])
    team.encoder.update_vocabulary(observation)
    team.send_rate.fill_(0.5)
    if team.initiator is not None:
        getattr(team.initiator, "bounds", torch.zeros(2))[1] = 1
        for _ in range(3):  # the gain depends on what was sent before
            gains.clear()
            record_gain = lambda step: gains.append(step.output.initiator.gain[step.view.alive])  # noqa: E731
            run_episodes(team, vector_env, CommunicationConfig(team.gate), 2, 0, on_step=record_gain)
            team.threshold.fill_(torch.cat(gains).quantile(0.6) + 1e-4)
    save_team(team, [], directory)
    return team


def record_episode(team, vector_env, greedy=True):
    """Return the collector's episode with the seed of a loaded team's first one."""
    return record_episodes(team, vector_env, CommunicationConfig(team.gate), 1, derive_seed(0, 0), greedy=greedy)


def export_team(directory):
    Project(directory).run("export", ".", "--out", "export")
    return directory / "export"


@pytest.mark.parametrize(
    "sections",
    [
        {},
        {"channel": {"drop": 0.3, "max_senders": 2, "range": 1.0, "kind": "lstm"}, "gate": "random", "gain": None},
        {"channel": {"delay_steps": [1, 3]}},
        {"channel": GROUPS | {"drop": 0.2}, "groups": {"bandwidth": 2, "hold": 2}, "gate": "sampled"} | VERSION_1,
    ],
)
@pytest.mark.parametrize("greedy", [False, True])
def test_loaded_team_acts_exactly_as_the_collector(tmp_path, sections, greedy):
    vector_env = create_env("spread", agents=4, max_steps=10)
    segment = record_episode(save_gated_team(tmp_path, vector_env, **sections), vector_env, greedy)
    team, matrices = pipeline.load_team(tmp_path, greedy=greedy), segment.traffic.compute_matrix()[:, 0]
    assert 0 < segment.traffic.sent.sum() < 40
    for step in range(10):
        infos = [{"position": position} for position in segment.view.positions[step, 0].tolist()]
        actions = team.act(segment.view.observation["observation"][step, 0].numpy(), infos)
        assert actions == segment.action[step, 0, :, 0].tolist()
        expected = matrices[step]
        if is_broadcast := team.team.config.channel.protocol == "broadcast":
            sent = segment.traffic.sent[step, 0]
            is_delayed = team.team.config.channel.delay_steps != 0
            expected = sent[:, None].expand(4, 4) if is_delayed else expected | sent.diag()
        assert team.matrix == expected.tolist()
        senders = {agent for group in team.groups for agent in group[: 1 if is_broadcast else None]}
        assert set(team.messages) == senders
        assert [group[0] for group in team.groups] == expected.any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize("sections", [{"channel": {"delay_steps": 2}}, {"channel": GROUPS, "groups": {"hold": 3}}])
def test_agents_that_join_and_leave_act_as_in_the_collector(tmp_path, sections):
    vector_env = create_env("tests.foreign:Shifts", timetable=TIMETABLE, has_positions=True)
    trained = save_gated_team(tmp_path, vector_env, gate="always", gain=None, **sections)
    features, team, env = [], pipeline.load_team(tmp_path, greedy=True), Shifts(TIMETABLE, has_positions=True)
    communication = CommunicationConfig(trained.gate)
    run_episodes(trained, vector_env, communication, 1, 0, on_step=lambda step: features.append(step.output.features))
    for _ in range(2):
        team.reset()
        observations, infos = env.reset()
        for expected in features:
            actions = team.act({agent: observations[agent] for agent in env.agents}, infos)
            for agent in env.agents:
                actual = team.carry.feedback.features[0, team.agents.index(agent)]
                torch.testing.assert_close(actual, expected[0, 0, int(agent[-1])])
            observations, *_, infos = env.step(actions)


@pytest.fixture
def silent_team(tmp_path):
    save_gated_team(tmp_path, create_env("navigation", agents=4, max_steps=3), gate="never", gain=None)
    team = pipeline.load_team(tmp_path, greedy=True)
    team.team.action_head.output.weight.data *= 0.1  # so that no action is clipped
    return team, np.full(team.spec.fields["observation"].shape, 0.01)


def test_state_persists_until_an_agent_is_absent_forgotten_or_reset(silent_team):
    team, observation = silent_team
    first, second = (team.act({"ann": observation})["ann"] for _ in range(2))
    assert not np.allclose(first, second)
    assert np.allclose(team.act({"bo": observation})["bo"], first)
    actions = team.act({"ann": observation, "bo": observation})
    assert np.allclose(actions["ann"], first) and np.allclose(actions["bo"], second)
    for clear_state in (lambda: team.forget("bo"), lambda: team.act({}), team.reset):
        clear_state()
        assert np.allclose(team.act({"bo": observation})["bo"], first)


def test_list_requires_none_for_an_agent_that_has_left(silent_team):
    team, observation = silent_team
    team.act([observation, -observation])
    expected = team.act([observation, -observation])[1]
    team.reset()
    team.act([observation, -observation])
    with pytest.raises(ParleyError, match="must have 2 entries, with None for an absent agent"):
        team.act([-observation])
    absent, action = team.act([None, -observation])
    assert absent is None and np.allclose(action, expected)
    team.reset()
    assert team.act([]) == [] and len(team.act([observation])) == 1


def test_team_takes_any_number_of_each_role():
    team = pipeline.load_team(FIXTURE_DIRECTORY / "relay_roles/team")
    observations = {f"driver_{index}": {"gear": 2, "speed": [1, 1]} for index in range(5)} | {"scout_7": [0, 0, 0]}
    actions = team.act(observations, {agent: {"position": [0, 0]} for agent in observations})
    assert [np.shape(action) for action in actions.values()] == [(2,)] * 5 + [()]
    with pytest.raises(ParleyError, match="infos must give each agent's position"):
        team.act(observations)
    with pytest.raises(ParleyError, match="knows no agent 'pilot_0'"):
        team.act({"pilot_0": [0, 0, 0]})
    assert team.act({"scout_7": [0, 0, 0]})["scout_7"] in range(4)


@pytest.mark.parametrize(
    ("name", "options", "factory"),
    [
        ("speaker_listener", {"max_cycles": 4}, speaker_listener.create_env),
        ("tests.foreign:Shifts", {"timetable": TIMETABLE, "mask_in": "observation"}, Shifts),
        ("tests.foreign:Shifts", {"timetable": TIMETABLE, "mask_in": "info"}, Shifts),
    ],
)
def test_team_runs_in_a_pettingzoo_loop(tmp_path, name, options, factory):
    save_gated_team(tmp_path, create_env(name, **options))
    team, env = pipeline.load_team(tmp_path), factory(**options)
    observations, infos = env.reset(seed=0)
    while env.agents:
        actions = team.act({agent: observations[agent] for agent in env.agents}, infos)
        assert all(env.action_space(agent).contains(actions[agent]) for agent in env.agents)
        assert {agent for group in team.groups for agent in group} <= set(env.agents)
        observations, *_, infos = env.step(actions)


def test_team_runs_in_a_gymnasium_loop_and_names_invalid_input(tmp_path):
    save_gated_team(tmp_path, create_env("tests.foreign:Sampler"))
    team, env = pipeline.load_team(str(tmp_path)), Sampler()
    observation, _ = env.reset(seed=0)
    assert env.action_space.contains(team.act(observation))
    with pytest.raises(ParleyError, match=r"observation\.box does not fit its space"):
        team.act(observation | {"box": [1, 2, 3]})
    with pytest.raises(ParleyError, match=r"step 1: its observation\.box is not finite"):
        team.act(observation | {"box": np.full((2, 2), np.nan)})
    with pytest.raises(ParleyError, match=r"imagine\(\) requires imagination\.model"):
        team.imagine(observation)


def test_imagine_returns_rollouts_and_takes_no_step():
    directory = FIXTURE_DIRECTORY / "mean_imagination"
    team = pipeline.load_team(directory / "team", greedy=True)
    for step in json.loads((directory / "recording.json").read_bytes())["episodes"][0][:3]:
        for rollouts in team.imagine(step["observations"], step["infos"]).values():
            assert rollouts.actions[:, 0].tolist() == list(range(5))
            assert rollouts.observations["observation"].shape[:2] == rollouts.rewards.shape == rollouts.ends.shape
        assert team.act(step["observations"], step["infos"]) == step["actions"]


class GroupAgent:
    """One agent of a groups export, in the parallel schedule. It reads only its observations and received bytes."""

    def __init__(self, directory):
        self.manifest = json.loads((directory / "manifest.json").read_bytes())
        self.sessions = {name: onnxruntime.InferenceSession(directory / name) for name in self.manifest["graphs"]}
        self.memory = self.create_input("act.onnx", "memory")

    def create_input(self, graph_name, name, fill_value=0):
        entry = self.manifest["graphs"][graph_name]["inputs"][name]
        return np.full(entry["shape"], fill_value, entry["dtype"])

    def encode_message(self, observation):
        inputs = {"memory": self.memory, "observation": observation[None]}
        self.thought, message, gain, _ = self.sessions["think.onnx"].run(None, inputs)
        self.message, self.replies, self.sent = message.tobytes(), [], gain > self.manifest["initiator"]["threshold"]
        return self.sent[0]

    def integrate_messages(self, messages):
        inputs = {name: self.create_input("integrate.onnx", name) for name in ("messages", "present", "seed")}
        inputs["messages"][0, : len(messages)] = [np.frombuffer(message, np.float32) for message in messages]
        inputs["present"][0, : len(messages)] = True
        return [row.tobytes() for row in self.sessions["integrate.onnx"].run(None, inputs)[0][0, : len(messages)]]

    def receive_reply(self, reply):
        self.replies.append(np.frombuffer(reply, np.float32)[None])

    def select_action(self):
        inputs = {"thought": self.thought, "memory": self.memory, "sent": self.sent}
        inputs |= {"integrated": np.mean(self.replies, 0)} if self.replies else {}
        names = self.manifest["graphs"]["act.onnx"]["inputs"]
        inputs = {name: inputs.get(name, self.create_input("act.onnx", name, name == "mask")) for name in names}
        _, action, self.memory = self.sessions["act.onnx"].run(None, inputs)
        return action[0]


def test_group_agents_that_exchange_only_bytes_play_the_same_episode(tmp_path):
    sections = {"channel": GROUPS, "imagination": {"model": "learned", "depth": 2, "width": 8}}
    vector_env = create_env("spread", agents=4, max_steps=10)
    segment = record_episode(save_gated_team(tmp_path, vector_env, **sections), vector_env)
    directory = export_team(tmp_path)
    agents = [GroupAgent(directory) for _ in range(4)]
    assert 0 < segment.traffic.sent.sum() < 40
    for step in range(10):
        observations, positions = segment.view.observation["observation"][step, 0], segment.view.positions[step, 0]
        sent = [agent.encode_message(own.numpy()) for agent, own in zip(agents, observations, strict=True)]
        assert sent == segment.traffic.sent[step, 0].tolist()
        for initiator in np.flatnonzero(sent):
            members = [agents[index] for index in (positions - positions[initiator]).norm(dim=1).argsort()]
            replies = members[0].integrate_messages([member.message for member in members])
            for member, reply in zip(members, replies, strict=True):
                member.receive_reply(reply)
        np.testing.assert_allclose([agent.select_action() for agent in agents], segment.action[step, 0], atol=1e-4)
        assert all(len(np.unique(np.frombuffer(agent.message, np.float32))) <= 4 for agent in agents)  # 2 bits each
    assert not np.frombuffer(*agents[0].integrate_messages([agents[0].message]), np.float32).any()


def assert_runtimes_reproduce_episode(team, vector_env, directory):
    """Deliver the runtimes' payloads at the steps and with the ages that the link model drew."""
    segment, payloads = record_episode(team, vector_env), {}
    runtimes = [AgentRuntime(directory, greedy=True) for _ in range(vector_env.env.agents)]
    ages, _, valid = segment.traffic.routing
    is_cached, delivered = set(), [[] for _ in runtimes]
    assert 0 < segment.traffic.sent.sum() < segment.active.sum()
    for step, observations in enumerate(segment.view.observation["observation"][:-1, 0].numpy()):
        payloads[step] = [runtime.create_packet(own) for runtime, own in zip(runtimes, observations, strict=True)]
        assert [payload is not None for payload in payloads[step]] == segment.traffic.sent[step, 0].tolist()
        assert {len(payload) for payload in payloads[step] if payload} <= {-(-team.message_bits // 8)}
        for receiver, runtime in enumerate(runtimes):
            packets = []
            for sender in valid[step, 0, receiver].nonzero().flatten().tolist()[::-1]:
                age = int(ages.expand_as(valid)[step, 0, receiver, sender])
                if (receiver, sender, step - age) not in is_cached:
                    is_cached.add((receiver, sender, step - age))
                    packets.append((sender, payloads[step - age][sender], age))
            packets += delivered[receiver]  # duplicates, which may be out of order or too late by now
            delivered[receiver] = [(sender, payload, age + 1) for sender, payload, age in packets]
            np.testing.assert_allclose(runtime.select_action(packets), segment.action[step, 0, receiver], atol=1e-4)
    return segment


@pytest.fixture(scope="module")
def broadcast_export(tmp_path_factory):
    torch.manual_seed(0)
    directory, vector_env = tmp_path_factory.mktemp("broadcast"), create_env("spread", agents=4, continuous=True)
    team = save_gated_team(directory, vector_env, channel={"message_bits": 13, "delay_steps": [1, 3], "drop": 0.5})
    Project(directory).run("export", ".")
    return team, vector_env, directory / "data/export" / directory.name


def test_runtimes_play_the_same_episode_with_delay_loss_and_expiry(broadcast_export):
    valid = assert_runtimes_reproduce_episode(*broadcast_export).traffic.routing.valid[:-1]
    assert (valid[:-1] & ~valid[1:]).any()


def test_loaded_team_exposes_the_payloads_that_runtimes_send(broadcast_export):
    trained, vector_env, directory = broadcast_export
    team, runtime, count = pipeline.load_team(directory.parents[2]), AgentRuntime(directory), 0
    assert team.messages == {}
    for observation in record_episode(trained, vector_env).view.observation["observation"][:, 0, 0].numpy():
        team.act({"ann": observation})
        payload = runtime.create_packet(observation)
        runtime.select_action([])
        assert {name: message.payload for name, message in team.messages.items()} == (
            {"ann": payload} if payload else {}
        )
        if payload:
            np.testing.assert_allclose(team.messages["ann"].values, team.carry.feedback.message[0, 0], atol=1e-6)
            count += 1
    team.reset()
    assert count and team.messages == {}


def test_runtime_keeps_the_newest_unexpired_message_of_each_sender(broadcast_export):
    runtime, old, new = AgentRuntime(broadcast_export[2], greedy=True), b"\x00\x00", b"\xff\xf8"

    def select_action(packets):
        runtime.reset_state()
        runtime.create_packet(np.zeros(24))
        return runtime.select_action(packets).tolist()

    expected, max_age = select_action([("a", new, 1)]), runtime.manifest["link"]["max_age"]
    assert select_action([("a", new, 1), ("a", old, 2)]) == select_action([("a", old, 2), ("a", new, 1)]) == expected
    assert select_action([("a", new, 1), (("10.0.0.1", 9), old, 2)]) != expected
    assert select_action([("a", new, max_age + 1)]) == select_action([]) != select_action([("a", new, max_age)])
    assert select_action([("a", new, 1), ("a", bytearray(new), np.int64(1))]) == expected
    assert len(select_action([(sender, new, 1) for sender in range(50)])) == 5
    assert select_action([("a", new, 1)]) == pytest.approx(expected, abs=1e-5)  # 49 rows of the cache are unused


class TorchGraph:
    """The interface of `agent_runtime._BoundGraph`."""

    def __init__(self, graph, example_inputs):
        self.graph, self.inputs = graph, {name: tensor.numpy() for name, tensor in example_inputs.items()}
        self.outputs = self.run()

    def bind_inputs(self, arrays):
        self.inputs |= arrays

    @torch.no_grad()
    def run(self):
        return {name: tensor.numpy() for name, tensor in self.graph(*map(torch.tensor, self.inputs.values())).items()}


@pytest.mark.parametrize(
    ("gate", "gain", "threshold", "expected_rate"),
    [
        ("never", None, 0, 0),
        ("always", None, 0, 1),
        ("random", None, 0, 0.25),
        ("threshold", "regret", torch.inf, 0),
        ("threshold", "regret", -torch.inf, 1),
        ("sampled", "value", -torch.inf, 0.5),
    ],
)
def test_runtime_sends_at_the_rate_of_each_gate(monkeypatch, tmp_path, gate, gain, threshold, expected_rate):
    """The graphs run in torch here, since an ONNX export takes seconds."""
    graphs = {}

    def register_graph(graph, inputs, path):
        path.touch()
        graphs[path.name] = TorchGraph(graph, inputs)
        return {"inputs": {name: {"shape": tensor.shape, "dtype": "float32"} for name, tensor in inputs.items()}}

    monkeypatch.setattr(onnx_export, "_export_graph", register_graph)
    monkeypatch.setattr(agent_runtime, "_BoundGraph", lambda path, _: graphs[path.name])
    team = create_team(create_env("spread", agents=4), gate=gate, gain=gain)
    team.send_rate.fill_(0.25)
    team.threshold.fill_(threshold)
    onnx_export.export_team(team, {"greedy": False}, tmp_path)
    runtime = AgentRuntime(tmp_path)
    rate = np.mean([runtime.create_packet(np.zeros(24)) is not None for _ in range(100)])
    assert rate == pytest.approx(expected_rate, abs=0.15 if 0 < expected_rate < 1 else 0)


@given(st.integers(1, 300), st.integers(0, 2**32))
def test_payload_holds_each_level_with_its_most_significant_bit_first(bit_count, seed):
    widths = distribute_bits(bit_count)
    max_levels, codec = 2 ** np.array(widths) - 1, PayloadCodec(widths)
    levels = np.random.default_rng(seed).integers(max_levels + 1)
    message = (2 * levels / max_levels - 1).astype(np.float32)
    bits = "".join(f"{level:0{width}b}" for level, width in zip(levels, widths, strict=True))
    payload = codec.encode_message(message)
    assert payload == np.packbits([int(bit) for bit in bits]).tobytes() and len(payload) == -(-bit_count // 8)
    np.testing.assert_allclose(np.frombuffer(codec.decode_payload(payload), np.float32), message, atol=1e-6)


def test_runtime_rejects_invalid_input_and_keeps_its_state(broadcast_export):
    runtime, reference = (AgentRuntime(broadcast_export[2], seed=3) for _ in range(2))
    with pytest.raises(RuntimeError, match="requires a preceding create_packet"):
        runtime.select_action([])
    for agent in (runtime, reference):  # fills the memory and the cache
        agent.create_packet(np.ones(24))
        agent.select_action([("a", b"\xff\xf8", 3)])
    assert runtime.create_packet(np.zeros(24)) == reference.create_packet(np.zeros(24))
    for observation in (np.zeros(23), np.zeros((4, 6)), np.full(24, np.nan), None, "text", ["1"] * 24, {}):
        with pytest.raises(ValueError, match="observation does not fit its space"):
            runtime.create_packet(observation)
    for packet, message in [
        (("b", b"abc", 0), "must have 2 bytes; got 3"),
        (("b", b"", 99), "must have 2 bytes; got 0"),
        (("b", "ab", 0), "bytes-like"),
        (("b", b"ab", -1), "age_steps must be an integer of at least 0; got -1"),
        (("b", b"ab", 0.5), "age_steps must be an integer"),
        (([], b"ab", 0), "unhashable"),
        (("b", b"ab"), r"invalid \(sender_id, payload, age_steps\) \('b', b'ab'\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtime.select_action([("a", b"ab", 1), packet])
    assert (runtime.select_action([]) == reference.select_action([])).all()


def test_export_runs_without_torch_and_detects_damage(broadcast_export, tmp_path):
    directory = shutil.copytree(broadcast_export[2], tmp_path / "export")
    code = (
        "import sys; sys.modules.update(torch=None, pipeline=None, gymnasium=None); import agent_runtime;"
        "agent = agent_runtime.AgentRuntime('.'); agent.create_packet([0] * 24); print(len(agent.select_action([])))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=directory) == b"5\n"
    weights = (broadcast_export[2].parents[2] / "weights.safetensors").read_bytes()
    manifest = json.loads((directory / "manifest.json").read_bytes())
    assert manifest["weights_sha256"] == hashlib.sha256(weights).hexdigest()
    assert (manifest["version"], manifest["link"]["delay_steps"], manifest["link"]["drop"]) == (2, [1, 3], 0.5)
    for path in directory.glob("*.onnx"):
        assert str(ROOT).encode() not in path.read_bytes()
        assert {opset.domain: opset.version for opset in onnx.load(path).opset_import} == {"": 20}
    (directory / "act.onnx").write_bytes(b"")
    with pytest.raises(ValueError, match=r"act\.onnx is damaged"):
        AgentRuntime(directory)


@pytest.mark.parametrize("name", ["notes.txt", "agent_runtime.py", "manifest.json"])
def test_export_keeps_a_file_that_the_user_wrote(broadcast_export, tmp_path, name):
    source = broadcast_export[2].parents[2]
    directory = shutil.copytree(broadcast_export[2], tmp_path / "data/export" / source.name)
    (directory / name).write_text("user content")
    assert name in Project(tmp_path).get_error("export", str(source))
    assert (directory / name).read_text() == "user content"


def test_export_requires_a_new_output_directory(project):
    source = str(FIXTURE_DIRECTORY / "lstm_sequential/team")
    assert "is the working directory" in project.get_error("export", source, "--out", ".")
    (project.path / "file").touch()
    for path, message in {"file": "is not empty", "..": "is not empty", "file/export": "cannot write"}.items():
        assert message in project.get_error("export", source, "--out", path)


class MixedRoles(Shifts):
    """A role with images and text, a role with every nested space, and a role with action masks."""

    def __init__(self):
        super().__init__(
            {"street_0": "xxxC", "nested_0": "xxxC", "nested_1": "xxxC", "masked_0": "xxxC"}, "observation"
        )
        self.envs = {"street_0": Street(), "nested_0": Sampler(), "nested_1": Sampler()}
        self.envs["street_0"].action_space = spaces.Box(-50, 50, (3,))  # shows any difference in its features

    def observation_space(self, agent):
        return self.envs[agent].observation_space if agent in self.envs else super().observation_space(agent)

    def action_space(self, agent):
        return self.envs[agent].action_space if agent in self.envs else super().action_space(agent)

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        return super().step(actions | dict.fromkeys(self.envs, actions["masked_0"]))

    def _observe(self, leaving):
        observations, infos = super()._observe(leaving)
        return observations | {agent: env.reset(seed=self.time)[0] for agent, env in self.envs.items()}, infos


def test_runtimes_handle_roles_masks_images_text_and_nested_spaces(tmp_path):
    sections = {"channel": {"kind": "lstm", "message_bits": None}, "team": {"memory": False}}
    save_gated_team(tmp_path, create_env("tests.test_live:MixedRoles"), gate="always", gain=None, **sections)
    directory, team, env = export_team(tmp_path), pipeline.load_team(tmp_path, greedy=True), MixedRoles()
    roles = {"street_0": "street", "nested_0": 1, "nested_1": "nested_9", "masked_0": "masked_0"}
    runtimes = {agent: AgentRuntime(directory, role, greedy=True) for agent, role in roles.items()}
    first, _ = observations, _ = env.reset()
    while env.agents:
        payloads = {agent: runtime.create_packet(observations[agent]) for agent, runtime in runtimes.items()}
        actions, expected = {}, team.act(observations)
        for agent, runtime in runtimes.items():
            senders = [(slot, name) for slot, name in enumerate(roles) if name != agent]
            actions[agent] = runtime.select_action([(slot, payloads[name], 0) for slot, name in reversed(senders)])
            values = [spaces.flatten(env.action_space(agent), source[agent]) for source in (actions, expected)]
            np.testing.assert_allclose(*values, atol=1e-3)
        observations, *_ = env.step(actions)
    vector_env = create_env("tests.test_live:MixedRoles")  # its `step` asserts that each action fits its space
    scores, broadcast_count = import_example("simulate").run_team(directory, runtime.manifest, vector_env, 1, 0)
    assert (len(scores), broadcast_count) == (1, vector_env.agent_steps.item())
    assert len(runtime.manifest["normalisers"]["observation.0.image"]["mean"]) == 3
    for agent, observation, message in [
        ("nested_0", {}, r"observation\.1 must be a dict of"),
        ("nested_0", first["nested_0"] | {"nested": (7, {"bits": np.zeros((2, 2))})}, "ids that start at"),
        ("nested_0", first["nested_0"] | {"counts": [2.5, 3]}, "int32"),
        ("masked_0", first["masked_0"] | {"action_mask": [0, 0, 0]}, "allows no action"),
        ("masked_0", first["masked_0"] | {"action_mask": [1]}, "must have 3 entries"),
    ]:
        with pytest.raises(ValueError, match=message):
            runtimes[agent].create_packet(observation)
    runtime.create_packet(first["masked_0"])
    with pytest.raises(ValueError, match="not finite"):
        runtime.select_action([(0, b"\xff" * runtime.payload_size, 0)])
    for role in (None, "pilot", 3):
        with pytest.raises(ValueError, match="role must name one of"):
            AgentRuntime(directory, role)
