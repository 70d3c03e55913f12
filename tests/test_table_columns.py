"""DataFrames are matched by column name, and lists of Python values are split like arrays."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import trainrt as rt
from resume_helpers import make_seeded_trainer
from training_helpers import make_trainer, mlp, rows
from trainrt import nn, optim
from trainrt.nn import functional as F

X, Y = rows(40)
TABLE = pd.DataFrame(X, columns=list("abcde"))
PERMUTED = TABLE[list("caebd")]


@pytest.mark.parametrize("first_call", ["step", "fit", "stream"])
@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, x: trainer.predict(x),
        lambda trainer, x: trainer.predict((x,)),
        lambda trainer, x: trainer.evaluate(x, Y),
        lambda trainer, x: trainer.evaluate([(TABLE, Y), (x, Y)]),
        lambda trainer, x: trainer.step(x, Y),
        lambda trainer, x: trainer.gradients(x, Y),
        lambda trainer, x: trainer.fit(x, Y, validation_data=(x, Y)),
    ],
)
def test_the_order_of_columns_does_not_matter(tmp_path, first_call, call):
    results = []
    for index, table in enumerate([X, TABLE, PERMUTED]):
        trainer = make_seeded_trainer()
        if first_call == "stream":
            trainer.fit([(TABLE, Y)])
        else:
            getattr(trainer, first_call)(TABLE, Y)
        trainer.save(tmp_path / str(index))
        loaded = make_seeded_trainer()
        loaded.load(tmp_path / str(index))
        results.append(call(loaded, table))
    np.testing.assert_equal(results[1:], results[:1] * 2)


def test_validation_and_a_resumed_run_follow_the_training_order(tmp_path):
    expected = make_seeded_trainer().fit(X, Y, epochs=2, validation_data=(X, Y))
    saver = rt.Checkpoint(tmp_path / "run", resume=True)
    for epochs, table in (1, TABLE), (2, PERMUTED):
        options = {"epochs": epochs, "validation_data": (PERMUTED, Y), "callbacks": [saver]}
        history = make_seeded_trainer().fit(table, Y, **options)
    assert history == expected


def test_nested_tables_and_targets_are_matched():
    class Model(nn.Linear):
        def forward(self, left, right):
            return super().forward(left - right)

    model = Model(5, 5)
    trainer = rt.Trainer(model, F.mse_loss, optim.SGD(model.parameters(), 0.0))
    numbered = pd.DataFrame(X[::-1])
    expected = trainer.step((TABLE, numbered), TABLE)
    keywords = {"right": numbered[[4, 2, 0, 1, 3]], "left": PERMUTED}
    assert trainer.step(keywords, PERMUTED) == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.rename(columns={"a": "z"}), r"\['a'\] are missing and \['z'\] are unexpected"),
        (TABLE.assign(z=0.0), r"\['z'\] are unexpected"),
        (TABLE[list("aabcde")], "names repeat"),
    ],
)
def test_other_columns_are_rejected(table, message):
    trainer = make_seeded_trainer()
    trainer.fit(TABLE, Y)
    for call in trainer.step, trainer.fit, trainer.evaluate:
        with pytest.raises(ValueError, match=message):
            call(table, Y)
    assert trainer.steps == 2


def test_only_training_fixes_the_columns():
    trainer = make_seeded_trainer()
    trainer.predict(PERMUTED)
    for call in trainer.step, trainer.fit:
        with pytest.raises(IndexError):
            call(PERMUTED, Y + 3)
    assert trainer.column_names == {}
    trainer.step(TABLE, Y)
    assert trainer.column_names == {"x": list("abcde")}
    trainer.model = mlp()
    assert trainer.column_names == {}


class Signed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, signs, positive=("+",)):
        if not hasattr(signs, "shape"):
            signs = rt.tensor([[1.0 if sign in positive else -1.0] for sign in signs])
        return self.body(x * signs)


@pytest.mark.parametrize("sequence", [list, tuple])
def test_a_column_of_strings_is_split_and_shuffled_with_its_rows(sequence):
    results, signs = [], np.where(Y[:, None] > 0, 1.0, -1.0)
    for column in signs, sequence("+" if label else "-" for label in Y):
        rt.manual_seed(0)
        trainer, x = make_trainer(Signed()), {"x": X, "signs": column, "positive": ["+"]}
        history = trainer.fit(x, Y, batch_size=16, validation_split=0.2)
        results.append([*history["loss"], *history["val_loss"], *trainer.predict(x).ravel()])
    np.testing.assert_allclose(*results, atol=1e-6)


def test_data_that_cannot_be_split_is_rejected_by_name():
    with pytest.raises(ValueError, match="a tuple has one item for each of the 40 rows"):
        make_trainer(Signed()).predict({"x": X, "signs": (1.0,) * 40})
    for y in Y, None:
        with pytest.raises(TypeError, match="sparse matrix"):
            make_trainer().fit(scipy.sparse.csr_array(X), y)
