import gymnasium
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Text
from torch.nn.functional import one_hot
from torch.testing import assert_close

import pipeline
from pipeline.analysis.imagination import measure_model_accuracy, record_imagined_rollouts
from pipeline.communication import gates
from pipeline.config.schema import ModelParams
from pipeline.envs.contract import Env, Outcome, View
from pipeline.models.imagination.deduplication import find_unique_rows, select_observations
from pipeline.models.team import TeamInputs
from pipeline.runtime import uniform
from pipeline.storage.teams import read_team, save_team
from pipeline.training.unroll import replay_segment, unroll
from pipeline.training.world_model_learner import WorldModelLearner
from pipeline.trees import index_tree
from tests.helpers import TINY, create_env, create_round, create_segment, create_team

WALK = "tests.test_imagination:Walk"
SMALL = {"model": "learned", "width": 48, "code_size": 8}


class Walk(Env):
    """One agent starts in the first column of a grid with odd sides. The last column terminates it with reward 3."""

    agents, max_steps, fields = 1, 8, {"grid": "grid"}
    observation_space = Dict(grid=Box(1, 7, (3, 5, 1), int), column=Box(0, 4, (1,)), mission=Text(8))
    action_space = Discrete(2, start=1)

    def reset(self, copies, generator):
        self.row = (uniform(generator, copies, 1) * 3).long()
        self.column = torch.zeros_like(self.row)
        return self._create_view()

    def step(self, actions):
        self.column = (self.column + (actions == 2)).clamp(max=4)
        is_done = self.column == 4
        return Outcome(self._create_view(), 3.0 * is_done, is_done, is_done[:, 0])

    def _create_view(self):
        grid = 1 + 6 * one_hot(self.row * 5 + self.column, 15).view(-1, 1, 3, 5, 1)
        missions = [[f"row {row}"] for row in self.row.flatten().tolist()]
        return View({"grid": grid, "column": self.column[..., None], "mission": missions}, self.row >= 0)


class ManyActions(Walk):
    action_space = MultiDiscrete([6, 6])


@pytest.fixture(scope="module")
def fitted():
    """A team whose environment model has learned `Walk`, and that environment."""
    torch.manual_seed(0)
    vector_env = create_env(WALK)
    team = create_team(vector_env, imagination=SMALL)
    torch.nn.init.zeros_(team.action_head.output.weight)
    segment = create_segment(team, vector_env, episode_count=200)
    team.encoder.update_vocabulary(segment.view.observation)
    for lr in (0.005, 0.001):
        WorldModelLearner(team.encoder, ModelParams(lr=lr)).update_weights(segment, 150, torch.Generator())
    torch.nn.init.normal_(team.action_head.output.weight, std=0.02)
    return team, vector_env


def collect_observations(team, vector_env, episode_count=6):
    segment = create_segment(team, vector_env, episode_count=episode_count)
    return team.encoder.tokenize_texts(index_tree(segment.view.observation, segment.active))


def test_model_predicts_every_step_of_unseen_episodes(fitted):
    rows = measure_model_accuracy(fitted[0], create_segment(*fitted, episode_count=40, seed=1))
    changes = [row for row in rows if row["figure"] == "accuracy where it changes"]
    assert [(row["depth"], row["model"], row["baseline"]) for row in changes] == [(1, 1, 0), (2, 1, 0), (3, 1, 0)]
    errors = [row for row in rows if row["figure"] == "error"]
    assert len(errors) == 6 and all(row["model"] < row["baseline"] / 3 for row in errors)


def test_copy_control_has_the_same_weights_and_predicts_no_change(fitted):
    team, vector_env = fitted
    control = create_team(vector_env, imagination=SMALL | {"model": "copy"})
    control.load_state_dict(team.state_dict())
    rows = measure_model_accuracy(control, create_segment(control, vector_env, episode_count=40))
    assert all(row["model"] == row["baseline"] for row in rows if row["of"] != "reward")


def test_batched_rollouts_equal_a_loop_over_states_and_actions(fitted):
    imagination, starts, rows = fitted[0].encoder.imagination, collect_observations(*fitted), torch.arange(0, 20, 3)
    rollouts = imagination.imagine(starts, rows)
    for index, row in enumerate(rows):
        for first_action in range(2):
            observation, action = select_observations(starts, row[None]), torch.tensor([first_action])
            for depth in range(3):
                action, (observation, reward, end) = imagination.model(observation, None if depth else action)
                fields = {name: observation[name] for name in rollouts.observation}
                expected = index_tree((action, fields, reward, end), 0)
                assert_close(index_tree(tuple(rollouts), (index, first_action, depth)), expected)


def test_equal_observations_are_imagined_once_with_the_same_result(fitted):
    encoder, starts = fitted[0].encoder, collect_observations(*fitted, episode_count=20)
    rows, inverse = find_unique_rows(starts)
    assert len(rows) == 12 < len(inverse)
    expected = [encoder(select_observations(starts, row[None]))[0] for row in torch.arange(0, len(inverse), 5)]
    assert_close(encoder(starts)[0][::5], torch.cat(expected), atol=1e-4, rtol=1e-4)


def test_untrained_model_predicts_only_ids_of_the_space():
    vector_env = create_env(WALK)
    team = create_team(vector_env, imagination=SMALL)
    for weight in team.encoder.imagination.model.decoders.parameters():
        torch.nn.init.normal_(weight, std=3)
    rollouts = team.encoder.imagination.imagine(collect_observations(team, vector_env), torch.arange(9))
    grids = rollouts.observation["observation.grid"]
    assert grids.shape == (9, 2, 3, 3, 5, 1) and grids.dtype == torch.long
    assert grids.unique().tolist() == [1, 2, 3, 4, 5, 6, 7]


def test_mission_is_an_input_of_every_imagined_step(fitted):
    imagination, starts, indices = fitted[0].encoder.imagination, collect_observations(*fitted), []
    text_encoder = imagination.model.encoder.by_name["observation.mission"]
    with text_encoder.register_forward_hook(lambda module, inputs, output: indices.append(inputs[0].text_index)):
        imagination.imagine(starts, torch.arange(6))
    expected = starts["observation.mission"].text_index[:6].repeat_interleave(2)
    assert len(indices) == 3 and indices[0].equal(expected) and len(expected.unique()) > 1
    assert all(index.unique().equal(expected.unique()) for index in indices)


def test_policy_gradient_reaches_the_rollout_encoder_and_not_the_model():
    vector_env = create_env("predator_prey", max_steps=4)
    team = create_team(vector_env, imagination=SMALL)
    segment = create_segment(team, vector_env, gates.never)
    rollout = replay_segment(team, segment, None, None)
    inputs = TeamInputs(segment.view, segment.continues, segment.traffic, rollout.feedback)
    log_prob = team.action_head(unroll(team, inputs, rollout.carry)[3], segment.view.mask).compute_log_prob(
        segment.action
    )
    assert_close(log_prob[segment.active], segment.log_prob[segment.active], atol=1e-4, rtol=1e-4)
    log_prob[segment.active].sum().backward()
    for name, weight in team.encoder.imagination.named_parameters():
        assert weight.grad is None if name.startswith("model.") else weight.grad.any(), name


def test_message_depends_on_the_imagined_rollouts():
    vector_env = create_env("predator_prey", max_steps=1)
    team, messages = create_team(vector_env, imagination=SMALL, channel={"message_bits": None}), []
    team.message_encoder.register_forward_hook(lambda module, inputs, output: messages.append(output))
    create_segment(team, vector_env, gates.always)
    team.encoder.imagination.model.outcome.bias.data[0] += 5
    create_segment(team, vector_env, gates.always)
    assert not torch.allclose(messages[0], messages[2])


def test_rollout_policy_is_distilled_from_the_real_one():
    vector_env = create_env("secret")
    team = create_team(vector_env, imagination=SMALL)
    team.action_head.output.bias.data[3] = 30
    learner = WorldModelLearner(team.encoder, ModelParams(lr=0.003))
    learner.update_weights(create_segment(team, vector_env), 30, torch.Generator())
    actions = team.encoder.imagination.imagine(collect_observations(team, vector_env), torch.arange(10)).action
    assert (actions[..., 0] == torch.arange(5)).all() and (actions[..., 1:] == 3).all()


def test_rollouts_of_a_fitted_model_match_the_real_environment(fitted):
    states = record_imagined_rollouts(*fitted, 0)
    assert len(states) == 3 and states[0]["step"] == 0 < states[2]["step"]
    for option in (option for state in states for option in state["options"]):
        for imagined, real in zip(option["imagined"], option["real"], strict=False):
            assert imagined["end"] == real["end"] and imagined["reward"] == pytest.approx(real["reward"], abs=0.5)
            assert imagined["fields"].get("observation.grid") == real["fields"].get("observation.grid")
    assert states[0]["options"][0]["real"][0] != states[0]["options"][1]["real"][0]


def test_team_without_imagination_has_none_of_its_weights():
    assert not [name for name in create_team(create_env("secret")).state_dict() if "imagination" in name]


@pytest.mark.parametrize(
    ("task", "message"),
    [("navigation", "continuous actions"), ("tests.test_imagination:ManyActions", "36 actions are more than 32")],
)
def test_actions_that_cannot_be_enumerated_are_rejected(project, task, message):
    project.configure(TINY, env={"id": task}, imagination=SMALL)
    assert f"imagination.model: {message}" in project.get_error("initialize")


def test_minigrid_team_passes_the_stages_and_exposes_its_rollouts(project):
    env = {"id": "gymnasium:make", "options": {"id": "minigrid:MiniGrid-LavaGapS5-v0"}, "max_steps": 12}
    sizes = {"collect": {"episodes": 16}, "evaluate": {"episodes": 8, "greedy": False}}
    train, rounds = {"num_envs": 16, "model": {"first_steps": 80}}, {"silent": create_round(gate="never", steps=1)}
    project.configure(TINY, env=env, rounds=rounds, imagination=SMALL, train=train, **sizes)
    project.repro()
    (changes,) = [
        row
        for row in project.read_metrics("silent")["foresight"]
        if (row["depth"], row["of"], row["figure"]) == (1, "observation.image", "accuracy where it changes")
    ]
    assert changes["model"] > 0.5
    assert (project.path / "data/report/index.html").read_text().count("<th>actions") == 3 * 7

    team = pipeline.load_team(project.path / "data/teams/silent")
    observation, _ = gymnasium.make(env["options"]["id"]).reset(seed=0)
    rollouts = team.imagine(observation)
    assert rollouts.actions[:, 0].tolist() == list(range(7)) and rollouts.rewards.shape == (7, 3)
    assert rollouts.observations["observation.image"].shape == (7, 3, 7, 7, 3)
    assert rollouts.observations["observation.mission"] == observation["mission"]
    assert team.act(observation) in range(7)


def test_saved_team_imagines_the_same_rollouts(fitted, tmp_path):
    team, vector_env = fitted
    save_team(team, [], tmp_path)
    loaded, starts = read_team(tmp_path, team.device), collect_observations(*fitted)
    assert_close(*(each.encoder.imagination.imagine(starts, torch.arange(9)) for each in (loaded, team)))
    assert create_segment(loaded, vector_env).log_prob.equal(create_segment(team, vector_env).log_prob)
