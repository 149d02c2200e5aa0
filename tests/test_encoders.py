import json

import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from pipeline.envs.spaces import describe_field
from pipeline.envs.text import pack_texts
from pipeline.models.encoders import Encoder
from pipeline.models.vocabulary import CAPACITY, UNKNOWN, Vocabulary, split_words
from tests.helpers import TINY, create_round


def pack_missions(*texts):
    return {"mission": pack_texts(texts, 80)}


def encode_missions(encoder, *texts):
    return encoder(pack_missions(*texts))[0]


@pytest.fixture
def encoder():
    encoder = Encoder({"mission": describe_field("mission", spaces.Text(20))}, 8)
    encoder.update_vocabulary(pack_missions("go to the red door", "then the blue one"))
    return encoder


def test_encoding_of_a_text_does_not_depend_on_the_rest_of_the_batch(encoder):
    batch = encode_missions(encoder, "red door", "go to the red door then the blue one", "", "red door", "door red")
    assert_close(batch[[0, 2]], torch.cat([encode_missions(encoder, "Red  DOOR"), encode_missions(encoder, "")]))
    assert_close(batch[0], batch[3])
    assert not torch.allclose(batch[0], batch[4])


def test_encoding_does_not_extend_the_vocabulary(encoder):
    assert encode_missions(encoder, "green").equal(encode_missions(encoder, "purple"))
    assert "green" not in encoder.vocabulary.ids


def test_digits_and_all_scripts_are_kept():
    expected = ["go", "to", "42", ",", "rue", "émile", ":", "北京", "दरवाज़ा"]
    assert split_words("Go to 42, Rue E\u0301mile: 北京 दरवाज़ा") == expected


def test_last_id_is_inside_the_embedding_table(encoder):
    encoder.vocabulary = Vocabulary()
    encoder.vocabulary.add_words(f"w{index}" for index in range(CAPACITY))
    assert encoder.vocabulary.encode_text(f"w{CAPACITY - 3} w{CAPACITY - 2}") == [CAPACITY - 1, UNKNOWN]
    assert encode_missions(encoder, f"w{CAPACITY - 3}").isfinite().all()


@pytest.mark.parametrize("kind", ["grid", "image"])
@pytest.mark.parametrize("shape", [(1, 1, 3), (7, 5, 3), (33, 10, 1), (6, 6)])
def test_corner_cells_of_any_grid_or_image_affect_the_encoding(kind, shape):
    encoder = Encoder({"view": describe_field("view", spaces.Box(0, 255, shape, "uint8"), kind)}, 16)
    views = torch.full((3, *shape), 100, dtype=torch.uint8)
    views[1, 0, 0], views[2, -1, -1] = 255, 255
    plain, first, last = encoder({"view": views})[0]
    assert not plain.equal(first) and not plain.equal(last)


def test_task_with_every_kind_of_field_is_learned_and_stored_compactly(project):
    rounds, env = {"solo": create_round(gate="never", steps=3000)}, {"id": "tests.foreign:Street"}
    train = {"num_envs": 32, "segment_length": 6, "lr": 0.015}
    project.configure(TINY, env=env, rounds=rounds, team={"memory": False}, train=train, evaluate={"episodes": 64})
    project.run_all_rounds()
    assert project.read_metrics("solo")["return"] > 0.95  # ignoring any one cue would cost 0.125

    rows = project.read_table("rollouts/solo")
    assert rows["observation.image"][0].dtype == "uint8" and rows["observation.rel_gps"][0].dtype == "float64"
    assert set(rows["observation.visible_text.street_names"]) == {"", "Rue ÉMILE"}
    assert (project.path / "data/rollouts/solo/part-00000.parquet").stat().st_size < 1.3 * len(rows) * 18 * 22 * 3
    saved = json.loads((project.path / "data/teams/solo/team.json").read_text())["vocabulary"]
    assert saved == list(project.read_team("solo").encoder.vocabulary.ids) == ["rue", "émile", "7"]
