"""Lists of tables and of their rows are matched by column name."""

import numpy as np
import pandas as pd
import pytest

import trainrt as rt
from training_helpers import make_trainer, mlp, rows
from trainrt import nn

X, Y = rows(12)
TABLE = pd.DataFrame(X, columns=list("abcde"))


def list_windows(table):
    return [table.iloc[start : start + 3] for start in range(10)]


def test_windows_are_matched_by_column_name():
    trainer = make_trainer(nn.Sequential(mlp(), nn.Flatten()))
    trainer.fit(list_windows(TABLE), Y[:10])
    expected = trainer.predict(np.array(list_windows(TABLE)))
    np.testing.assert_array_equal(trainer.predict(list_windows(TABLE[list("cbeda")])), expected)
    with pytest.raises(ValueError, match=r"\['e'\] are missing and \['f'\] are unexpected"):
        trainer.predict(list_windows(TABLE.rename(columns={"e": "f"})))


def test_rows_are_matched_by_column_name():
    trainer = make_trainer()
    trainer.fit(TABLE, Y)
    reordered = [row for _, row in TABLE[list("cbeda")].iterrows()]
    np.testing.assert_array_equal(trainer.predict(reordered), trainer.predict(X))
    np.testing.assert_array_equal(trainer.predict(list(map(pd.Series, X))), trainer.predict(X))


@pytest.mark.parametrize("value", ["text", pd.Timestamp("2020-01-01")])
def test_error_names_the_column_that_is_not_numeric(value):
    with pytest.raises(TypeError, match=r"column 'c' \(.*expected real numbers"):
        rt.softmax(TABLE.assign(c=value), dim=1)
