"""`load_weights` on sharded safetensors checkpoints."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import trainrt as rt
from training_helpers import mlp

INDEX_NAME = "model.safetensors.index.json"


def write_shards(directory, state, **changed_entries):
    directory.mkdir(exist_ok=True)
    weight_map = {key: f"model-{key[0]}.safetensors" for key in state}
    for name in set(weight_map.values()):
        save_file({k: v for k, v in state.items() if weight_map[k] == name}, directory / name)
    (directory / INDEX_NAME).write_text(json.dumps({"weight_map": weight_map | changed_entries}))


@pytest.mark.parametrize("name", ["", INDEX_NAME])
def test_an_index_or_its_directory_loads(name, tmp_path):
    model, expected = mlp(), mlp().state_dict()
    write_shards(tmp_path, expected)
    (tmp_path / "model-0.safetensors").rename(tmp_path / "blob")
    (tmp_path / "model-0.safetensors").symlink_to("blob")
    rt.load_weights(model, tmp_path / name)
    np.testing.assert_equal(model.state_dict(), expected)


def test_a_directory_needs_exactly_one_set_of_weights(tmp_path):
    model, source = mlp(), mlp()
    with pytest.raises(FileNotFoundError, match="got none"):
        rt.load_weights(model, tmp_path)
    rt.save_weights(source, tmp_path / "model.safetensors")
    rt.load_weights(model, tmp_path)
    np.testing.assert_equal(model.state_dict(), source.state_dict())
    write_shards(tmp_path, source.state_dict())
    with pytest.raises(ValueError, match="expected one shard index"):
        rt.load_weights(model, tmp_path)


@pytest.mark.parametrize(
    ("shard_name", "error_type", "message"),
    [
        ("../model-2.safetensors", ValueError, "inside its directory"),
        ("{root}/model-2.safetensors", ValueError, "inside its directory"),
        ("absent.safetensors", FileNotFoundError, "the shard 'absent.safetensors'"),
        ("model-0.safetensors", ValueError, "'2.bias' in the shard"),
        (7, ValueError, "weight_map"),
    ],
)
def test_a_bad_index_changes_nothing(shard_name, error_type, message, tmp_path):
    model, state = mlp(), mlp().state_dict()
    before = model.state_dict()
    write_shards(tmp_path, state)
    if isinstance(shard_name, str):
        shard_name = shard_name.format(root=tmp_path)
    write_shards(tmp_path / "inner", state, **{"2.bias": shard_name})
    with pytest.raises(error_type, match=message):
        rt.load_weights(model, tmp_path / "inner", strict=False)
    np.testing.assert_equal(model.state_dict(), before)
