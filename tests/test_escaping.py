"""Names from users and files stay text in tables, plots and error messages."""

import io

import numpy as np
import pytest

import trainrt as rt
from trainrt import nn, optim
from trainrt.graph import escape_text
from trainrt.nn import functional as F
from trainrt.runtime.figures import escape_label, figure

NAME = "a\x1b[2J\r\n\x9b\u202e\u2028\ud800é"
ESCAPED = r"a\x1b[2J\r\n\x9b\u202e\u2028\ud800é"


def make_trainer(layer):
    model = nn.Sequential()
    model.add_module(NAME, layer)
    return rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters()))


def test_escaping_is_idempotent():
    assert escape_text(NAME) == escape_text(ESCAPED) == ESCAPED


@pytest.mark.parametrize("method", ["explain", "profile"])
def test_tables_escape_names(method):
    x = np.ones((4, 2), "f")
    table = str(getattr(make_trainer(nn.Linear(2, 2)), method)(x, x))
    assert ESCAPED in table
    assert all(line.isprintable() for line in table.split("\n"))


@pytest.mark.parametrize(
    ("layer", "x", "error"),
    [(nn.Linear, np.ones((4, 3)), ValueError), (nn.Embedding, np.arange(4), IndexError)],
)
def test_errors_escape_names(layer, x, error):
    with pytest.raises(error) as caught:
        make_trainer(layer(2, 2)).step(x, np.ones((4, 2)))
    assert ESCAPED in str(caught.value)
    assert str(caught.value).isprintable()


@pytest.mark.parametrize("label", [r"$\unknown{$", r"\$a^$", r"\\$\x$", NAME])
def test_labels_are_not_parsed_as_mathtext(label):
    image = io.BytesIO()
    with figure("plot", image, (2, 2)) as drawing:
        drawing.text(0, 0, escape_label(label))
    assert image.getvalue().startswith(b"\x89PNG")
