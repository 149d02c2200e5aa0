import json
import shutil
import tempfile
import threading
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pipeline.communication import gates
from pipeline.envs.spec import Spec
from pipeline.errors import ParleyError
from pipeline.storage import layout, rollouts
from pipeline.storage.advantages import read_rollouts_with_targets
from pipeline.storage.checkpoint_files import discard_checkpoints
from pipeline.storage.checkpoints import Checkpoint
from pipeline.storage.logs import read_logs
from pipeline.storage.parquet import KEYS, list_parts
from pipeline.storage.provenance import read_provenance, write_provenance
from pipeline.storage.rollouts import encode_segment, measure_batches, read_rollouts, write_rollouts
from pipeline.storage.rows import BatchSize, plan_batches
from pipeline.training.unroll import evaluate_actions
from pipeline.trees import index_tree
from tests.helpers import CPU, create_env, create_segment, create_team

VERSION_1 = Path(__file__).parent / "fixtures/version_1"
TASKS = [
    ("predator_prey", {"agents": 3, "max_steps": 8}),
    ("traffic_junction", {"level": "easy"}),
    ("navigation", {"agents": 14, "max_steps": 4}),
    ("spread", {"max_steps": 4}),
    *(("tests.tasks:Echo", {"kind": kind}) for kind in ("branched", "masked", "mixed")),
]
GROUPS = {"protocol": "groups", "kind": "lstm", "initial_state": "random", "drop": 0.3}
TEAMS = [
    {},
    {"channel": {"kind": "lstm", "drop": 0.3, "delay_steps": [0, 2]}},
    {"channel": GROUPS, "groups": {"hold": 2}, "team": {"core": "gru"}},
]


@pytest.mark.parametrize("sections", TEAMS, ids=["broadcast", "lossy", "groups"])
@pytest.mark.parametrize(("task", "options"), TASKS)
def test_stored_rollouts_give_the_same_outputs(tmp_path, task, options, sections):
    vector_env = create_env(task, **options)
    team, spec = create_team(vector_env, **sections), vector_env.spec
    segment, protocol = create_segment(team, vector_env), team.config.channel.protocol
    write_rollouts([segment], tmp_path, spec, None)
    (stored,) = read_rollouts(tmp_path, spec, protocol, 10**6, CPU)
    table = encode_segment(segment, spec)
    assert encode_segment(stored, spec).equals(table)
    assert torch.equal(stored.continues, segment.continues[: len(stored.continues)])
    (log_prob, value), (expected_log_prob, expected_value) = (
        evaluate_actions(team, item) for item in (stored, segment)
    )
    assert_close(log_prob[stored.active], expected_log_prob[segment.active])
    assert_close(value[stored.active | stored.continues], expected_value[segment.active | segment.continues])
    (logged,) = read_logs(tmp_path, vector_env, protocol, "all", 10**6, CPU)
    assert encode_segment(logged, spec).equals(table.drop_columns(["value", "final_value"]))


@pytest.fixture(scope="module")
def recorded():
    vector_env = create_env("predator_prey", agents=3, max_steps=8)
    return create_segment(create_team(vector_env), vector_env, episode_count=21), vector_env.spec


def test_traffic_is_none_under_another_protocol_and_has_no_routing_when_silent(tmp_path):
    vector_env = create_env("predator_prey", agents=3, max_steps=8)
    team, spec = create_team(vector_env), vector_env.spec
    write_rollouts([create_segment(team, vector_env)], tmp_path / "sending", spec, None)
    assert next(read_rollouts(tmp_path / "sending", spec, "groups", 99, CPU)).traffic is None
    write_rollouts([create_segment(team, vector_env, gates.never)], tmp_path / "silent", spec, None)
    for protocol in ("broadcast", "groups"):
        sent, message_count, routing = next(read_rollouts(tmp_path / "silent", spec, protocol, 99, CPU)).traffic
        assert routing is None and not sent.any() and not message_count.any()


def test_batches_do_not_depend_on_the_parts(tmp_path, monkeypatch, recorded):
    segment, spec = recorded
    write_rollouts([segment], tmp_path / "one", spec, None)
    monkeypatch.setattr(rollouts, "MAX_PART_VALUES", 1)
    write_rollouts(
        [index_tree(segment, (slice(None), part)) for part in (slice(4), slice(4, 21))], tmp_path / "many", spec, None
    )
    assert [len(list_parts(tmp_path / name)) for name in ("one", "many")] == [1, 21]
    one, many = (list(read_rollouts(tmp_path / name, spec, "broadcast", 30, CPU)) for name in ("one", "many"))
    assert [encode_segment(batch, spec) for batch in one] == [encode_segment(batch, spec) for batch in many]
    assert measure_batches(tmp_path / "many", 30) == [int(batch.episode_lengths.sum()) for batch in one]
    assert len(one) > 2 and pd.read_parquet(tmp_path / "many").equals(pd.read_parquet(tmp_path / "one"))


def plan_lengths(lengths, batch_steps):
    return plan_batches([BatchSize(length, length, 1, length) for length in lengths], batch_steps)


def test_a_small_last_batch_is_merged():
    assert [batch.step_count for batch in plan_lengths([4] * 7, 10)] == [12, 16]
    assert [batch.step_count for batch in plan_lengths([4] * 8, 10)] == [12, 12, 8]


@settings(max_examples=100)
@given(st.lists(st.sampled_from([1, 2, 30, 9000]), min_size=1, max_size=60), st.sampled_from([1, 50, 10**6]))
def test_batches_hold_every_episode_with_bounded_padding(lengths, batch_steps):
    batches = plan_lengths(lengths, batch_steps)
    assert sum(batch.step_count for batch in batches) == sum(lengths)
    for batch in batches:
        assert batch.episode_count * batch.max_length <= 4 * max(batch.step_count, min(batch_steps, 4096))


@pytest.mark.parametrize("case", ["attention_parallel", "lstm_random_drop", "mean_hold", "relay_roles"])
def test_version_1_rollouts_and_advantages_are_read_completely(case):
    directory = VERSION_1 / case
    spec = Spec(**json.loads((directory / "team/team.json").read_text())["spec"])
    paths = directory / "rollouts", directory / "advantages"
    ((segment, targets),) = read_rollouts_with_targets(*paths, spec, "groups", 10**6, CPU)
    original, table = pq.read_table(paths[0]), encode_segment(segment, spec)
    assert table.select(original.column_names).to_pydict() == original.to_pydict()
    advantages = targets.advantage.transpose(0, 1)[segment.active.transpose(0, 1)]
    assert advantages.tolist() == pq.read_table(paths[1])["advantage"].to_pylist()
    assert torch.equal(segment.traffic.message_count, segment.traffic.compute_matrix().any(2).long())
    assert next(read_rollouts(paths[0], spec, "broadcast", 99, CPU)).traffic is None


def test_pandas_opens_rollouts_and_advantages(finished):
    rows, advantages = finished.read_table("rollouts/open"), finished.read_table("advantages/open")
    assert list(rows)[:9] == [*KEYS, "action", "log_prob", "reward", "terminated", "truncated", "initiator"]
    assert not rows.duplicated(KEYS).any() and rows[KEYS].equals(advantages[KEYS])
    assert (rows.initiator == rows.message_count).all() and rows.cache_sender.map(len).any()
    assert (rows.final_observation.notna() == rows.truncated).all()
    assert (advantages.baseline == rows.value).all()
    assert (advantages.critic_target - advantages.baseline - advantages.advantage).abs().max() < 1e-5


@pytest.mark.parametrize("baseline", ["critic", "state_mean"])
def test_advantages_do_not_depend_on_the_parts_or_on_stored_values(finished, tmp_path, monkeypatch, baseline):
    project, directory = finished.copy(tmp_path), tmp_path / "data/rollouts/open"
    project.configure(project.values, advantages={"baseline": baseline})
    project.run("advantages", "open")
    expected, spec = project.read_table("advantages/open"), project.read_team("open").config.spec
    segments = list(read_rollouts(directory, spec, "broadcast", 100, CPU))
    shutil.rmtree(directory)
    write_rollouts(segments, directory, spec, None)
    monkeypatch.setattr("pipeline.stages.advantages.BATCH_ROWS", 150)
    project.run("advantages", "open")
    assert len(list_parts(tmp_path / "data/advantages/open")) == len(segments) > 2
    pd.testing.assert_frame_equal(project.read_table("advantages/open"), expected, atol=1e-5)


def test_version_1_text_image_and_grid_fields_are_read_completely():
    directory = VERSION_1 / "feed_forward_fields"
    spec = Spec(**json.loads((directory / "team/team.json").read_text())["spec"])
    (segment,) = read_rollouts(directory / "rollouts", spec, "groups", 10**6, CPU)
    original = pq.read_table(directory / "rollouts")
    assert encode_segment(segment, spec).select(original.column_names).to_pydict() == original.to_pydict()


def zero_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1100] + bytes(1000) + content[-100:])


def set_version(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 9}))


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("part-00001.parquet", Path.unlink, "is missing"),
        ("part-00001.parquet", zero_bytes, "is damaged"),
        ("part-00002.parquet", lambda path: shutil.copy(path.with_stem("part-00001"), path), "is not one of the 2"),
        ("_manifest.json", Path.unlink, "does not hold Parley's rollouts"),
        ("_manifest.json", set_version, "has format version 9"),
    ],
)
def test_an_error_names_a_missing_extra_or_damaged_file(tmp_path, recorded, name, corrupt, message):
    segment, spec = recorded
    write_rollouts([segment] * 2, tmp_path, spec, None)
    corrupt(tmp_path / name)
    with pytest.raises(ParleyError, match=f"{name} {message}"):
        next(read_rollouts(tmp_path, spec, "broadcast", 10, CPU))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "cannot be read"),
        (lambda path: pd.DataFrame({"a": [1]}).to_parquet(path), "holds no rollouts"),
        (lambda path: pq.write_table(pq.read_table(path).drop_columns("reward"), path), "reward is missing"),
    ],
)
def test_an_invalid_version_1_part_is_named_and_the_old_output_is_kept(finished, tmp_path, corrupt, message):
    project, directory = finished.copy(tmp_path), tmp_path / "data/rollouts/open"
    shutil.rmtree(directory)
    shutil.copytree(VERSION_1 / "attention_parallel/rollouts", directory)
    shutil.rmtree(tmp_path / "data/teams/scratch")
    shutil.copytree(VERSION_1 / "attention_parallel/team", tmp_path / "data/teams/scratch")
    corrupt(directory / "part-00000.parquet")
    error = project.get_error("advantages", "open")
    assert "rollouts/open/part-00000.parquet" in error and message in error
    assert project.read_table("advantages/open").equals(finished.read_table("advantages/open"))
    assert not list((tmp_path / layout.STAGING).rglob("*.new"))


def test_advantages_of_other_rollouts_with_the_same_keys_are_rejected(finished, tmp_path):
    spec, data = finished.read_team("open").config.spec, finished.path / "data"
    segments = read_rollouts(data / "rollouts/open", spec, "broadcast", 10**6, CPU)
    write_rollouts((item._replace(reward=item.reward + 1) for item in segments), tmp_path, spec, None)
    with pytest.raises(ParleyError, match="run `advantages` again"):
        next(read_rollouts_with_targets(tmp_path, data / "advantages/open", spec, "broadcast", 99, CPU))


@pytest.fixture
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DVC_ROOT", raising=False)


def write_team_file(directory, text):
    with layout.write_output(directory) as staging:
        (staging / "team.json").write_text(text)


@pytest.mark.usefixtures("in_project")
class TestWriteOutput:
    directory = layout.CHANNEL / "open"

    def read_output(self):
        return (self.directory / "team.json").read_text()

    @pytest.mark.parametrize(
        "name",
        [
            "export/gated/notes.txt",
            "export/gated/robot/act.onnx",
            "rollouts/r/part-00000.parquet",
            "rollouts/r/learning.csv",
        ],
    )
    def test_a_users_file_is_never_deleted(self, name):
        path = layout.DATA / name
        path.parent.mkdir(parents=True)
        pd.DataFrame({"episode": [1]}).to_parquet(path)
        with pytest.raises(ParleyError, match=f"Parley did not write data/{name}"):
            write_team_file(Path(*path.parts[:3]), "new")
        assert layout.list_files(layout.DATA) == [path]

    def test_a_file_that_is_added_during_the_block_is_not_deleted(self):
        write_team_file(self.directory, "old")
        with pytest.raises(ParleyError, match=r"notes\.txt"), layout.write_output(self.directory):
            (self.directory / "notes.txt").touch()
        assert self.read_output() == "old"

    @pytest.mark.parametrize(
        ("source", "target"),
        [
            ("attention_parallel/rollouts", layout.ROLLOUTS),
            ("attention_parallel/advantages", layout.ADVANTAGES),
            ("attention_parallel/team", layout.TEAMS),
            ("lstm_sequential/export", layout.EXPORT),
        ],
    )
    def test_version_1_outputs_can_be_replaced(self, source, target):
        shutil.copytree(VERSION_1 / source, target / "r")
        (target / "r/.DS_Store").touch()
        with layout.write_output(target / "r"):
            pass
        assert not list((target / "r").iterdir())

    def test_every_output_of_a_finished_project_can_be_replaced(self, finished, tmp_path):
        finished.copy(tmp_path)
        parents = [layout.ROLLOUTS, layout.ADVANTAGES, layout.CHANNEL, layout.TEAMS, layout.RESULTS]
        for directory in [layout.REPORT, layout.ROUNDS, *(path for parent in parents for path in parent.iterdir())]:
            with layout.write_output(directory):
                pass

    @pytest.mark.parametrize("failing_suffix", ["", ".new"], ids=["first rename", "second rename"])
    def test_the_old_output_survives_an_interrupted_replacement(self, monkeypatch, failing_suffix):
        write_team_file(self.directory, "old")
        rename = Path.rename

        def interrupt_rename(path, target):
            if path.suffix == failing_suffix:
                raise KeyboardInterrupt
            return rename(path, target)

        monkeypatch.setattr(Path, "rename", interrupt_rename)
        with pytest.raises(KeyboardInterrupt):
            write_team_file(self.directory, "new")
        assert self.read_output() == "old"

    @pytest.mark.parametrize("link", [layout.DATA, layout.CHANNEL, directory], ids=str)
    def test_an_output_may_be_linked_to_another_file_system(self, link):
        with tempfile.TemporaryDirectory(dir="/dev/shm" if Path("/dev/shm").is_dir() else None) as other:
            link.parent.mkdir(parents=True, exist_ok=True)
            (Path(other) / "target").mkdir()
            link.symlink_to(Path(other) / "target")
            write_team_file(self.directory, "old")
            write_team_file(self.directory, "new")
            assert link.is_symlink() and self.read_output() == "new"

    def test_a_second_writer_waits_for_the_first(self):
        second = threading.Thread(target=write_team_file, args=(self.directory, "second"))
        with layout.write_output(self.directory) as staging:
            (staging / "team.json").write_text("first")
            second.start()
            second.join(0.2)
            assert second.is_alive() and (staging / "team.json").read_text() == "first"
        second.join()
        assert self.read_output() == "second"


def test_a_digest_follows_links_and_ignores_system_files(tmp_path):
    source, other = tmp_path / "source", tmp_path / "other"
    source.mkdir()
    other.mkdir()
    (source / "link").symlink_to(other)
    digest = layout.compute_digest(source)
    (source / ".DS_Store").write_text("window positions")
    assert layout.compute_digest(source) == digest
    (other / "map.txt").touch()
    assert layout.compute_digest(source) != digest


@pytest.mark.usefixtures("in_project")
@pytest.mark.parametrize(
    "corrupt",
    [
        zero_bytes,
        lambda path: path.write_bytes(path.read_bytes()[:50]),
        lambda path: path.write_bytes(path.read_bytes().replace(b": 3}", b": 4}")),
    ],
    ids=["tensor", "truncated", "metadata"],
)
def test_a_damaged_checkpoint_is_an_error(corrupt):
    checkpoint, tensors = Checkpoint({"seed": 0}, []), {"weight": torch.ones(999), "count": torch.tensor(2)}
    assert checkpoint.read(CPU) is None
    checkpoint.write((tensors, {"iteration": 3}), "team")
    discard_checkpoints("another team")
    assert_close(checkpoint.read(CPU), (tensors, {"iteration": 3}))
    corrupt(checkpoint.path)
    with pytest.raises(ParleyError, match=f"{checkpoint.path.name} is damaged"):
        checkpoint.read(CPU)


def test_provenance_holds_the_names_of_options_without_their_values(tmp_path):
    earlier = [{"stage": "initialize", "params": {"env": {"id": "robot", "options": {"licence": {"SECRET": 1}}}}}]
    params = {"seed": 3, "rounds": {"open": {"env_options": {"key": "SECRET"}}}}
    write_provenance("train_channel@open", params, CPU, earlier, tmp_path)
    write_provenance("train_initiator@open", {}, CPU, read_provenance(tmp_path), tmp_path)
    assert "SECRET" not in (tmp_path / "provenance.json").read_text()
    first, second, _ = (stage["params"] for stage in read_provenance(tmp_path))
    assert first == {"env": {"id": "robot", "options": ["licence"]}}
    assert second == {"seed": 3, "rounds": {"open": {"env_options": ["key"]}}}
