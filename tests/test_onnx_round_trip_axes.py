"""An imported model's dynamic axes stay dynamic when it is exported again."""

import numpy as np
import pytest

import trainrt as rt
from onnx_export_helpers import Function, check_export, session_of
from onnx_models import parsed, saved
from oracle import normal
from trainrt.nn import functional as F


def import_graph(directory, shape, body, **initializers):
    text = f"g (float[{shape}] x) => (float[] y) {{ {body} }}"
    return rt.from_onnx(saved(parsed(text, **initializers), directory))


@pytest.mark.parametrize(
    "attributes",
    ['mode="linear"', 'coordinate_transformation_mode="asymmetric", nearest_mode="floor"'],
)
def test_resize_by_integer_scales(attributes, tmp_path, rng):
    body = f'y = Resize<{attributes}>(x, "", scales)'
    model = import_graph(tmp_path, "N,2,H,W", body, scales=np.float32([1, 1, 2, 3]))
    example, other = normal(rng, 2, 2, 4, 5), normal(rng, 3, 2, 7, 6)
    check_export(model, tmp_path / "exported.onnx", (example,), (other,))


def test_a_slice_that_ends_at_the_largest_int32(tmp_path, rng):
    bounds = {"starts": np.int64([0, 1]), "ends": np.int64([2**31 - 1, 3])}
    model = import_graph(tmp_path, "N,4", "y = Slice(x, starts, ends)", **bounds)
    check_export(model, tmp_path / "exported.onnx", (normal(rng, 2, 4),), (normal(rng, 5, 4),))


def test_a_reshape_fixes_only_the_axis_that_it_constrains(tmp_path, rng):
    def forward(x):
        pooled = F.avg_pool2d(x, 2)
        return pooled.reshape(x.shape[0], x.shape[1], pooled.shape[3])

    example, other = normal(rng, 2, 3, 2, 8), normal(rng, 5, 3, 2, 12)
    check_export(Function(forward), tmp_path / "exported.onnx", (example,), (other,))


def test_an_axis_that_a_skip_connection_fixes_is_reported(tmp_path, rng):
    model = Function(lambda x: x + F.interpolate(F.avg_pool1d(x, 2), scale_factor=2))
    with pytest.warns(UserWarning, match="takes only 8 along the axis '.*_axis_2'"):
        rt.to_onnx(model, (normal(rng, 2, 3, 8),), tmp_path / "exported.onnx")
    assert session_of(tmp_path / "exported.onnx").get_inputs()[0].shape[2] == 8
