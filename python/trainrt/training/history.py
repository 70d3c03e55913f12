"""What `fit` returns."""

from typing import Any

from trainrt.runtime.figures import escape_label, figure


class History(dict[str, list[float]]):
    """For "loss", each metric, and their "val_" forms: one float an epoch."""

    def plot(self, path: Any = None) -> Any:
        """Draws one panel for each quantity. Returns the matplotlib figure, which is saved to
        `path` if that is given, and otherwise belongs to pyplot, for `plt.show()`."""
        names = [name for name in self if not name.startswith("val_")]
        if not names:
            raise ValueError("History.plot: there is no epoch to draw")
        with figure("History.plot", path, (4.5 * len(names), 3.5)) as drawing:
            panels = drawing.subplots(1, len(names), squeeze=False)[0]
            for axes, name in zip(panels, names, strict=True):
                for key, label in (name, "training"), (f"val_{name}", "validation"):
                    if key in self:
                        axes.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
                axes.set(xlabel="epoch", ylabel=escape_label(name))
                axes.locator_params(axis="x", integer=True)
                axes.legend()
        return drawing
