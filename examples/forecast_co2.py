"""Forecasts half a year of atmospheric CO2 with a GRU, and plots the result.

    pip install statsmodels matplotlib
    python examples/forecast_co2.py

Stop it with Ctrl-C and run it again: it goes on from its checkpoint.

The data is the weekly record of Mauna Loa Observatory, 1958 to 2001, by C. D. Keeling and
T. P. Whorf (Scripps Institution of Oceanography; published by CDIAC, Oak Ridge National
Laboratory, 2004). It is in the public domain, and ships inside statsmodels.
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from statsmodels.datasets import co2

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

YEAR = 52  # in weeks, as are the rest
PAST, AHEAD = 2 * YEAR, YEAR // 2
VALIDATION, TEST = 5 * YEAR, 6 * YEAR
MONTH = 4  # the weeks that the GRU reads at each of its steps


class Forecaster(nn.Module):
    """Works relative to the latest month, since the level keeps rising past all that it saw."""

    def __init__(self, hidden=48):
        super().__init__()
        self.rnn = nn.GRU(MONTH, hidden, batch_first=True)
        self.head = nn.Linear(hidden, AHEAD)

    def forward(self, past):
        level = past[:, -MONTH:].mean(1, keepdim=True)
        months = (past - level).reshape(-1, PAST // MONTH, MONTH)
        out, _ = self.rnn(months / 3)
        return level + 3 * self.head(out[:, -1])


def windows(series):
    """Each PAST weeks and the AHEAD weeks that follow. These are views: fit copies no more than
    the rows that it is using."""
    both = sliding_window_view(series, PAST + AHEAD)
    return both[:, :PAST], both[:, PAST:]


def seasonal_forecast(past):
    """The baseline: the same weeks a year ago, plus the rise since then."""
    rise = (past[:, -MONTH:] - past[:, -YEAR - MONTH : -YEAR]).mean(1, keepdims=True)
    return past[:, -YEAR : AHEAD - YEAR] + rise


def plot(dates, series, forecasts, path):
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(dates[-TEST - YEAR :], series[-TEST - YEAR :], color="0.6", label="measured")
    for start in range(0, len(forecasts), AHEAD):
        weeks = dates[-TEST:][start : start + AHEAD]
        label = None if start else f"forecast, {AHEAD} weeks at a time"
        axes.plot(weeks, forecasts[start], color="C3", marker="o", markevery=[0], label=label)
    axes.set(ylabel="CO$_2$ (ppm)", title="Mauna Loa: years that the model never saw")
    axes.legend()
    figure.savefig(path)


def main(directory, epochs):
    record = co2.load().data["co2"].ffill()  # a few weeks have no measurement
    series = record.to_numpy()
    # No week is a target in two of the three parts.
    x, y = windows(series[: -VALIDATION - TEST])
    validation = windows(series[-VALIDATION - TEST - PAST : -TEST])
    x_test, y_test = windows(series[-TEST - PAST :])

    rt.manual_seed(0)
    model = Forecaster()
    optimizer = optim.AdamW(model.parameters(), lr=5e-3)
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=3)
    trainer = rt.Trainer(model, F.mse_loss, optimizer, scheduler=scheduler, clip_grad_norm=1.0)
    history = trainer.fit(
        x,
        y,
        epochs=epochs,
        validation_data=validation,
        metrics=["mae"],
        callbacks=[
            rt.EarlyStopping(patience=10),
            rt.Checkpoint(directory / "run.safetensors", resume=True),
        ],
    )

    error = trainer.evaluate(x_test, y_test, metrics=["mae"])["mae"]
    baseline = np.abs(seasonal_forecast(x_test) - y_test).mean()
    print(f"test error: {error:.3f} ppm; a year ago plus the rise since: {baseline:.3f} ppm")
    history.plot(directory / "history.png")
    plot(record.index, series, trainer.predict(x_test), directory / "forecast.png")
    print(f"{len(history['loss'])} epochs; the plots are in {directory}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--directory", type=Path, default=Path("co2-forecast"))
    parser.add_argument("--epochs", type=int, default=60)
    main(**vars(parser.parse_args()))
