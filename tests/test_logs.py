import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import ParleyError
from pipeline.storage import logs
from pipeline.storage.rollouts import encode_segment, write_rollouts
from tests.helpers import CPU, TINY, create_env, create_round

SPACES = {"observation_space": {"type": "box", "shape": [2]}, "action_space": {"type": "discrete", "n": 2}}
DECLARED = {"id": "logs", "options": {"agents": 2} | SPACES}
BOUNDED = {"type": "box", "shape": [2], "low": -1, "high": 1}
COLUMNS = ["episode", "step", "agent", "observation", "action", "reward", "terminated", "truncated"]


def create_logs(episode_count=12):
    """Logs of a central controller, under which each agent's action is the cue that only the other one observes."""
    random, rows = np.random.default_rng(0), []
    for episode in range(episode_count):
        for step in range(3):
            cues = random.integers(2, size=2)
            for agent in range(2):
                rows.append([episode, step, agent, [cues[agent] / 1, step / 4], cues[1 - agent], 1.0, False, step == 2])
    return pd.DataFrame(rows, columns=COLUMNS)


def write_files(directory, *frames, suffixes=(".parquet",) * 3):
    directory.mkdir(parents=True, exist_ok=True)
    for index, (frame, suffix) in enumerate(zip(frames, suffixes, strict=False)):
        path = directory / f"{index}{suffix}"
        if isinstance(frame, pa.Table):
            pq.write_table(frame, path, row_group_size=20)
        elif "sv" in suffix.lower():
            frame.to_csv(path, index=False, sep="\t" if suffix == ".tsv" else ",")
        else:
            frame.to_parquet(path)
    return directory


def read_segments(source, batch_steps=1000, split="all", protocol="groups", **options):
    vector_env = create_env("logs", **DECLARED["options"] | options)
    return list(logs.read_logs(source, vector_env, protocol, split, batch_steps, CPU)), vector_env.spec


def read_rows(source, **options):
    segments, spec = read_segments(source, **options)
    return [encode_segment(segment, spec).to_pydict() for segment in segments]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return read_rows(write_files(tmp_path_factory.mktemp("logs"), create_logs()))


def test_the_rows_of_logs_are_read_unchanged(expected):
    assert {name: expected[0][name] for name in COLUMNS} == create_logs().to_dict("list")


def narrow_types(frame):
    types = {"episode": "int32", "step": "int32", "agent": "int32", "action": "int32", "reward": "float32"}
    return frame.astype(types).assign(observation=frame.observation.map(np.float32))


def replace_column(frame, name, values):
    return pa.Table.from_pandas(frame.drop(columns=name)).append_column(name, values)


def split_observation(frame, names=("observation_0", "observation_1")):
    return frame.drop(columns="observation").join(pd.DataFrame(frame.observation.tolist(), frame.index, names))


VARIANTS = {
    "shuffled": lambda frame: [frame.sample(frac=1, random_state=0)],
    "narrow types": lambda frame: [narrow_types(frame)],
    "files of different types": lambda frame: [narrow_types(frame[1::2]), frame[::2].astype({"episode": str})],
    "an empty file": lambda frame: [frame[:0], frame],
    "extra and empty columns": lambda frame: [frame.assign(state="idle", log_prob=np.nan, value=3.0, group=None)],
    "flags and steps as numbers": lambda frame: [frame.astype({"terminated": int, "truncated": float, "step": float})],
    "named agents": lambda frame: [frame.assign(agent=frame.agent.map({0: "ann", 1: "bo"}).astype("category"))],
    "six agents, two in each episode": lambda frame: [frame.assign(agent=frame.agent * 3 + frame.episode % 3)],
    "steps from 1": lambda frame: [frame.assign(step=frame.step + 1)],
    "keys as the index": lambda frame: [frame.set_index(["episode", "step", "agent"])],
    "nested lists": lambda frame: [frame.assign(observation=frame.observation.map(lambda values: [values]))],
    "nullable types": lambda frame: [frame.convert_dtypes()],
    "letter case": lambda frame: [frame[:9].rename(columns=str.title), frame[9:].rename(columns=str.upper)],
    "a column for each number": lambda frame: [split_observation(frame)],
    "ids above 2**63": lambda frame: [frame.assign(episode=frame.episode.astype("uint64") + np.uint64(2**63))],
    "timestamp ids": lambda frame: [frame.assign(episode=pd.to_datetime(frame.episode + 10**18, utc=True))],
    "UUID ids": lambda frame: [
        replace_column(frame, "episode", pa.array([uuid.UUID(int=index).bytes for index in frame.episode], pa.uuid()))
    ],
    "string_view ids": lambda frame: [replace_column(frame, "agent", pa.array(frame.agent.map(str), pa.string_view()))],
    "fixed_shape_tensor": lambda frame: [
        replace_column(frame, "observation", pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack(frame.observation)))
    ],
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_rows_do_not_depend_on_how_parquet_was_written(tmp_path, expected, variant):
    assert read_rows(write_files(tmp_path, *VARIANTS[variant](create_logs()))) == expected


CSV_VARIANTS = {
    "a column for each number": split_observation,
    "numbered from 1, in reverse": lambda frame: split_observation(frame, ["Observation[1]", "Observation[2]"]).iloc[
        :, ::-1
    ],
    "lists": lambda frame: frame.assign(observation=frame.observation.map(lambda values: np.array(values).tolist())),
    "arrays": lambda frame: frame.assign(observation=frame.observation.map(np.array)),
    "floats": lambda frame: split_observation(frame).astype(float).assign(log_prob=np.nan),
    "ids above 2**64": lambda frame: split_observation(frame).assign(episode=[10**20 + i for i in frame.episode]),
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_rows_do_not_depend_on_how_csv_was_written(tmp_path, expected, variant):
    assert read_rows(write_files(tmp_path, CSV_VARIANTS[variant](create_logs()), suffixes=[".csv"])) == expected


@pytest.mark.parametrize("delimiter", ",;\t")
def test_csv_from_a_spreadsheet_is_read(tmp_path, expected, delimiter):
    lines = split_observation(create_logs()).to_csv(index=False, sep=delimiter).upper().splitlines()
    lines[5:5] = ["", "  ", delimiter * 8]
    (tmp_path / "log.csv").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_rows(tmp_path / "log.csv") == expected


@pytest.mark.parametrize("suffixes", [(".parq", ".PARQUET", ""), (".CSV", ".parquet", ".tsv"), (".csv.gz",) * 3])
def test_files_with_any_suffix_and_in_linked_directories_are_read(tmp_path, expected, suffixes):
    frame = split_observation(create_logs())
    source = write_files(tmp_path / "logs", frame[::3], frame[1::3], suffixes=suffixes)
    (source / "link").symlink_to(write_files(tmp_path / "other", frame[2::3], suffixes=suffixes[2:]))
    assert read_rows(source) == expected
    (source / "notes.txt").write_text("not a table")
    with pytest.raises(ParleyError, match=r"logs/notes\.txt cannot be read"):
        read_rows(source)


@pytest.mark.parametrize("partition_columns", [["episode"], ["agent", "truncated"]])
def test_partitioned_directories_are_read_without_temporary_files(tmp_path, expected, partition_columns):
    source = tmp_path / "_day=1/logs"
    create_logs().to_parquet(source, partition_cols=partition_columns)
    write_files(source / "_temporary/0", create_logs())
    (source / "_SUCCESS").touch()
    (source / ".DS_Store").touch()
    assert read_rows(source) == expected


def test_files_may_repeat_the_key_of_their_partition(tmp_path, expected):
    for episode, frame in create_logs().groupby("episode"):
        write_files(tmp_path / f"day=1/episode={episode}", frame)
    assert read_rows(tmp_path) == expected


def test_optional_columns_match_in_any_letter_case(tmp_path):
    (rows,) = read_rows(write_files(tmp_path, create_logs().assign(Log_Prob=-0.5)))
    assert set(rows["log_prob"]) == {-0.5}


def test_batches_do_not_depend_on_files_or_scans(tmp_path, monkeypatch):
    frame = create_logs(13)
    expected = read_rows(write_files(tmp_path / "one", frame), batch_steps=9)
    assert [len(rows["step"]) // 2 for rows in expected] == [9, 9, 9, 12]
    monkeypatch.setattr(logs, "SCAN_VALUES", 500)
    frame = frame.sample(frac=1, random_state=0)
    source = write_files(tmp_path / "many", frame[:5], pa.Table.from_pandas(frame[5:]))
    assert read_rows(source, batch_steps=9) == expected


def test_one_long_episode_does_not_pad_the_short_ones(tmp_path):
    lengths = np.array([2] * 2500 + [20_000] + [2] * 2500)
    step = np.concatenate([np.arange(length) for length in lengths])
    rows = {"episode": np.arange(len(lengths)).repeat(lengths), "step": step, "agent": 0, "action": 0, "reward": 0}
    frame = pd.DataFrame(rows | {"terminated": step == lengths.repeat(lengths) - 1, "truncated": False})
    segments, _ = read_segments(write_files(tmp_path, frame.assign(observation_0=0, observation_1=0)), 10**6, agents=1)
    assert sum(int(segment.active.sum()) for segment in segments) == len(frame)
    assert sum(segment.reward.numel() for segment in segments) < 5 * len(frame)


def test_discrete_actions_are_values_of_the_space_except_in_rollouts(tmp_path):
    frame, space = create_logs(), {"type": "discrete", "n": 3, "start": 1}
    segments, spec = read_segments(
        write_files(tmp_path / "logs", frame.assign(action=frame.action + 1)), action_space=space
    )
    assert encode_segment(segments[0], spec)["action"].to_pylist() == frame.action.tolist()
    write_rollouts(segments, tmp_path / "rollouts", spec, None)
    assert read_rows(tmp_path / "rollouts", action_space=space)[0]["action"] == frame.action.tolist()
    with pytest.raises(ParleyError, match=r"action is outside its space, Discrete\(3, start=1\)"):
        read_rows(write_files(tmp_path / "logs", frame), action_space=space)


def test_a_mask_may_omit_the_continuous_entries(tmp_path):
    space = {"type": "tuple", "spaces": [SPACES["action_space"], BOUNDED]}
    frame = create_logs(1).assign(action=[[1, 0.5, 0.5]] * 6, action_mask=[[False, True]] * 6)
    assert read_rows(write_files(tmp_path, frame), action_space=space)[0]["action"] == frame.action.tolist()


def test_a_truncated_agent_bootstraps_from_its_final_observation_or_else_its_last_row(tmp_path):
    frame = create_logs(1).assign(final_observation=[None] * 5 + [[7.0, 7.0]])
    (segment,), _ = read_segments(write_files(tmp_path, frame))
    assert segment.view.observation["observation"][3, 0].tolist() == [frame.observation[4], [7, 7]]
    assert segment.continues[3].all() and segment.traffic is None


def test_text_in_csv_is_not_parsed(tmp_path):
    frame = create_logs(1).assign(observation=["007", "", "NA", "true", 'a, "b"\nc', "[é]"])
    (rows,) = read_rows(
        write_files(tmp_path, frame, suffixes=[".csv"]), observation_space={"type": "text", "max_length": 9}
    )
    assert rows["observation"] == frame.observation.tolist()


def test_splits_are_disjoint_and_complete(tmp_path):
    frame = create_logs(100)
    source = write_files(tmp_path, frame.assign(reward=frame.episode))
    training, held_out = (set(read_rows(source, split=split)[0]["reward"]) for split in ("training", "held_out"))
    assert sorted([*training, *held_out]) == list(range(100)) and 5 < len(held_out) < 20


def replace_cell(frame, column, value):
    frame = frame.astype({column: object})
    frame.at[2, column] = value
    return frame


ROW = "episode 0, step 1, agent 0: "
INVALID_LOGS = [
    (lambda frame: frame.drop(columns="reward"), "0.parquet: the column reward is missing"),
    (lambda frame: frame.assign(Reward=0), "reward must be one column"),
    (lambda frame: split_observation(frame, ["observation_0", "observation_2"]), "numbered consecutively"),
    (lambda frame: pd.concat([frame, frame[2:3]]), ROW + "duplicate row"),
    (lambda frame: frame.drop(index=2), "episode 0, step 0, agent 0: a gap"),
    (lambda frame: frame.drop(index=5), "episode 0, step 1, agent 1: a gap"),
    (lambda frame: replace_cell(frame, "truncated", True), ROW + "the agent is truncated, and has a row"),
    (lambda frame: replace_cell(frame, "action", 2), ROW + "action is outside its space"),
    (lambda frame: frame.assign(action="left"), "the column action must hold numbers"),
    (lambda frame: frame.assign(action_mask=[[True, False]] * len(frame)), "action_mask forbids the action"),
    (lambda frame: frame.assign(log_prob=0.5), "log_prob is positive"),
    (lambda frame: replace_cell(frame, "reward", np.nan), ROW + "reward is empty or NaN"),
    (lambda frame: replace_cell(frame, "episode", None), "step 1, agent 0: episode is empty or NaN"),
    (lambda frame: replace_cell(frame, "observation", [1.0]), ROW + "observation does not have 2 values"),
    (lambda frame: replace_cell(frame, "observation", [1.0, np.inf]), ROW + "observation is not finite"),
    (lambda frame: replace_cell(frame, "observation", [0.0, -9999.0]), ROW + "observation is outside its space"),
    (lambda frame: frame.assign(final_observation=[[0, 9]] * len(frame)), "step 2, agent 0: final_observation is out"),
    (lambda frame: replace_cell(frame, "agent", 7), "step 1, agent 7: the episode has more than 2 agents"),
    (lambda frame: frame.assign(step=pd.to_datetime(frame.step)), "the column step holds timestamp"),
    (lambda frame: frame.assign(step=frame.step / 10), "the column step does not hold int64"),
    (lambda frame: frame.assign(step=frame.step * 10**9, terminated=True), "step must increase by 1"),
    (lambda frame: frame.assign(group=[[1, 0]] * len(frame)), "a group must start with its own agent"),
    (lambda frame: frame.assign(neighbours=[[2]] * len(frame)), "neighbours holds an unknown agent"),
    (lambda frame: frame.assign(agent=frame.agent + 1, neighbours=[[1]] * len(frame)), "number the agents"),
    (lambda frame: frame[:0], "no rows"),
]


@pytest.mark.parametrize(("corrupt", "message"), INVALID_LOGS, ids=[message for _, message in INVALID_LOGS])
def test_an_error_names_its_cause(tmp_path, corrupt, message):
    with pytest.raises(ParleyError) as error:
        read_rows(write_files(tmp_path, corrupt(create_logs())), observation_space=BOUNDED)
    assert message in str(error.value) and str(tmp_path) in str(error.value) and "\n" not in str(error.value)


def test_a_continuous_action_may_exceed_its_bounds_only_by_rounding(tmp_path):
    frame = create_logs().assign(action=[[1.0000002, -1.0]] * 72)
    assert read_rows(write_files(tmp_path, frame), action_space=BOUNDED)
    with pytest.raises(ParleyError, match=ROW + "action is outside its space"):
        read_rows(write_files(tmp_path, replace_cell(frame, "action", [10.0, 0.0])), action_space=BOUNDED)


def configure_logs(project, frame, env=DECLARED, gate="always", **changes):
    write_files(project.path / "logs", frame)
    rounds = {"copy": create_round("scratch", gate, 0, 1.0, logs="logs")}
    project.configure(TINY, **{"env": env, "rounds": rounds} | changes)


def test_collect_and_check_report_invalid_logs(project):
    configure_logs(project, create_logs().drop(index=2))
    project.run("validate")
    project.run("initialize")
    assert "episode 0, step 0, agent 0: a gap" in project.get_error("collect", "copy")
    assert "episode 0, step 0, agent 0: a gap" in project.get_error("check")


def test_without_a_simulator_a_team_learns_to_send_what_the_controller_observed(project):
    configure_logs(project, create_logs(300), train={"passes": 10})
    project.repro()
    metrics, training_episodes = project.read_metrics("copy"), project.read_table("rollouts/copy").episode.nunique()
    assert metrics["action_error"] < 0.05 and metrics["controls"]["muted"]["action_error"] > 0.3
    assert metrics["episodes"] + training_episodes == 300 and 15 < metrics["episodes"] < 45
    assert "return" not in metrics and not metrics["about"]["played"]
    assert "The team was not played" in (project.path / "data/report/index.html").read_text()


def test_without_a_simulator_a_learned_gate_sends_within_its_budget(project):
    rounds = {"open": create_round("scratch", "always", 0, 1.0), "gated": create_round("open", "learned", 0, 0.5)}
    rounds = {name: values | {"logs": "logs"} for name, values in rounds.items()}
    configure_logs(project, create_logs(300), rounds=rounds, train={"passes": 10})
    project.repro(report=False)
    metrics = project.read_metrics("gated")
    assert 0.2 < metrics["message_rate"] < 0.6
    assert metrics["action_error"] < metrics["controls"]["muted"]["action_error"] - 0.1


def test_a_team_trained_on_logs_is_evaluated_in_the_simulator(project):
    cues = np.random.default_rng(0).integers(3, size=600)
    rows = {"episode": np.arange(600) // 2, "step": 0, "agent": np.arange(600) % 2, "observation": cues}
    frame = pd.DataFrame(rows | {"action": cues - 1, "reward": 1, "terminated": True, "truncated": False})
    configure_logs(project, frame, env={"id": "tests.tasks:Echo"}, train={"passes": 30})
    project.repro(report=False)
    assert project.read_metrics("copy")["return"] > 0.9


@pytest.mark.parametrize(
    "space",
    [
        {"type": "multi_discrete", "nvec": [2, 2], "start": [5, 5]},
        {"type": "box", "shape": [2], "low": 5, "high": 6, "dtype": "uint16"},
    ],
)
def test_training_accepts_spaces_that_exclude_the_zeros_of_absent_agents(project, space):
    frame = create_logs().assign(observation=[[5, 6]] * 72)
    env = DECLARED | {"options": DECLARED["options"] | {"observation_space": space}}
    configure_logs(project, frame[(frame.agent == 0) | (frame.step > 0)], env=env, train={"passes": 1})
    project.repro(report=False)


def test_parleys_own_rollouts_serve_as_logs(finished, tmp_path):
    project = finished.copy(tmp_path)
    rounds = {"copy": create_round("open", steps=0, logs="data/rollouts/open")}
    project.configure(project.values, rounds=project.values["rounds"] | rounds, train={"passes": 1})
    project.run("validate")
    project.run_round("copy")
    expected = project.read_table("rollouts/open").drop(columns=["value", "final_value"])
    assert project.read_table("rollouts/copy").equals(expected)
    (tmp_path / "data/rollouts/open/part-00000.parquet").unlink()
    assert "open/part-00000.parquet is missing" in project.get_error("collect", "copy")


def test_collect_does_not_overwrite_logs_in_its_output_directory(project):
    source = write_files(project.path / "data/rollouts/r", create_logs())
    configure_logs(project, create_logs(), rounds={"r": create_round("scratch", "never", 0, 0, logs="data/rollouts/r")})
    project.run("initialize")
    assert "data/rollouts/r" in project.get_error("collect", "r")
    assert [path.name for path in source.iterdir()] == ["0.parquet"]


def test_rounds_that_require_a_simulator_are_rejected_without_one(project):
    project.configure(TINY, env=DECLARED)
    assert "rounds.talk.logs: name your logs" in project.get_error("validate")
    configure_logs(project, create_logs(), rounds={"talk": create_round("scratch", "always", 9, 1, logs="logs")})
    assert "rounds.talk.steps: use 0" in project.get_error("validate")
    configure_logs(project, create_logs(), rounds={"talk": create_round("scratch", "always", 0, 1, logs="lgos")})
    assert "rounds.talk.logs: there is no file or directory 'lgos'" in project.get_error("validate")
