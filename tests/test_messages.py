import pytest
import torch

from pipeline.analysis.controls import Evaluation
from pipeline.analysis.messages import MessageRecorder
from pipeline.analysis.probe import find_one_hot_ranges, probe_messages
from pipeline.envs.roster import Roster
from pipeline.tasks.secret import Secret
from tests.helpers import create_env, create_team
from tests.tape import HostTransferCheck, OperationLog
from tests.test_evaluate import create_runner, evaluate_untrained_team, read_page


class Scouted(Secret):
    """Only the scout sees the word. Each role has a metric."""

    def __init__(self):
        super().__init__(max_steps=3)
        spaces = self.observation_space, self.action_space
        self.roster = Roster.from_spaces(dict.fromkeys(["<carrier>_0", "scout_0", "<carrier>_1"], spaces))

    def figures(self):
        ones = torch.ones(len(self.alive))
        return {"load": 5 * ones, "load/<carrier>": 7 * ones, "load/scout": 0 * ones}

    def _sample_word(self):
        super()._sample_word()
        self.holder = torch.ones_like(self.holder)


def test_muting_a_role_costs_score_only_if_it_has_something_to_say(finished):
    vector_env = create_env("tests.test_messages:Scouted")
    metrics = Evaluation(create_runner(finished.read_team("open"), vector_env, episodes=200)).compute_metrics()
    scout, carrier = (metrics["sender_roles"][name] for name in ("scout", "<carrier>"))
    assert scout["muted"]["paired_test"]["difference"] > 0.3 > abs(carrier["muted"]["paired_test"]["difference"])
    assert scout["muted"]["messages_per_episode"] == pytest.approx(carrier["sends"] / 200)
    assert scout["sends"] + carrier["sends"] == round(200 * metrics["messages_per_episode"])
    assert [step for step, _ in scout["send_rate_by_step"]] == [0, 1, 2]
    assert [rate for _, rate in scout["send_rate_by_step"]] == pytest.approx([0.7] * 3, abs=0.12)
    (word,) = scout["probe"]
    assert word["field"] == "observation[0:4]" and word["r2"] > 0.9 and abs(word["shuffled_r2"]) < 0.1
    assert carrier["probe"] == []


def test_the_report_shows_metrics_by_role_and_says_that_useless_messages_do_not_matter(project):
    env = {"id": "tests.test_messages:Scouted", "options": {}}
    evaluate_untrained_team(project, "always", env, channel={"drop": 1.0})
    page = read_page(project)
    assert "Nothing that the messages say is shown to matter to the score." in page and "<td>Yes" not in page
    assert "<tr><th>&lt;carrier&gt;</th><td>7.00 <small>7.00 to 7.00" in page and "<carrier>" not in page


def test_the_log_holds_every_transmitted_message_of_the_held_out_episodes(finished):
    log, metrics = finished.read_table("results/gated/messages.parquet"), finished.read_metrics("gated")
    assert len(log) == round(metrics["episodes"] * metrics["messages_per_episode"])
    assert log.set_index(["episode", "step", "agent"]).index.is_monotonic_increasing
    assert list(finished.read_table("results/silent/messages.parquet")) == list(log)


def test_a_full_log_keeps_the_first_messages_and_the_final_position_is_the_last_one(tmp_path, monkeypatch, project):
    monkeypatch.setattr("pipeline.analysis.messages.MAX_LOG_ROWS", 50)
    vector_env, expected = create_env("predator_prey", size=2, agents=2, max_steps=60), {}
    (team := create_team(vector_env)).set_gate("random", 0.5)
    recorder = MessageRecorder(runner := create_runner(team, vector_env, episodes=30, greedy=False))

    def record_step(record):
        recorder.record_step(record)
        for row, agent in record.output.traffic.sent[0].nonzero().tolist():
            vectors = record.output.message, record.view.observation["observation"]
            expected[int(record.episode[row]), record.step, agent] = [part[0, row, agent].tolist() for part in vectors]

    solved = runner.run_gate(team.gate, on_step=record_step)["success"] == 1
    (tmp_path / "data").mkdir()
    recorder.write_log(tmp_path / "data/log.parquet")
    rows = project.read_table("log.parquet").itertuples()
    logged = [((row.episode, row.step, row.agent), [list(row.message), list(row.observation)]) for row in rows]
    assert logged == sorted(expected.items())[:50]
    distances = (recorder.final_positions - vector_env.env.prey).abs().sum(2)[solved]
    assert distances.max() == 1 and distances.min() == 0  # the last agent acts next to the prey


def test_the_probe_reads_a_nonlinear_code_and_cannot_memorize_episodes():
    episodes, messages = torch.arange(1200) // 6, torch.randn(1200, 4).sign()
    parity, identity = messages[:, :1] * messages[:, 1:2], torch.randn(200, 8)[episodes]
    targets = {"parity": parity, "secret": torch.randn(200, 1)[episodes], "constant": torch.ones(1200, 1)}
    rows = probe_messages(torch.cat([messages, identity / 4], 1), targets, episodes, torch.Generator().manual_seed(0))
    assert [row["field"] for row in rows] == ["parity", "secret"]
    assert rows[0]["r2"] > 0.7 and rows[0]["shuffled_r2"] < 0.05 and rows[1]["r2"] < 0.05


def test_one_hot_codes_are_found_among_other_entries():
    first, second = torch.eye(3)[torch.randint(3, (99,))], torch.eye(5)[torch.randint(5, (99,)), :4]
    values = torch.cat([torch.randn(99, 2), first, torch.zeros(99, 1), second, torch.randn(99, 1)], 1)
    assert find_one_hot_ranges(2 * values - 1) == [(0, 1), (1, 2), (2, 5), (5, 10), (10, 11)]


def test_evaluation_stays_on_the_device_and_its_callbacks_read_nothing_from_it():
    vector_env = create_env("predator_prey", size=3, agents=2, max_steps=4)
    (team := create_team(vector_env)).set_gate("threshold", 0.5, "regret")
    runner = create_runner(team, vector_env, episodes=20, greedy=False)
    with torch.device("meta"):  # a tensor that is created without a device cannot be combined with the team's
        evaluation = Evaluation(runner)
        assert evaluation.compute_metrics()["sender_roles"]["0"]["probe"]

    def record_step(record):
        with HostTransferCheck(), OperationLog():
            evaluation.sample.record_step(record)
            evaluation.sample.draw_messages(record.output.message)
            evaluation.recorder.record_step(record)

    runner.run_gate(team.gate, on_step=record_step)
