"""Draws trainrt's speed-up over the fastest peer."""

from suite.report import Results, milliseconds

PEERS = {"torch": "PyTorch", "torch-compile": "torch.compile", "jax": "JAX"}


def draw_chart(results: Results, path: str) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    ratios, labels = [], []
    for contest in results.values():
        ours = next(result for result in contest if result.engine.name == "trainrt")
        peer = min((result for result in contest if result.engine.is_peer), key=lambda r: r.seconds)
        ratios.append(peer.seconds / ours.seconds)
        theirs = f"{PEERS[peer.engine.name]} {milliseconds(peer.seconds)}"
        labels.append(f"{ratios[-1]:.1f}×  ({milliseconds(ours.seconds)} ms; {theirs})")
    figure = Figure(figsize=(7.5, 0.9 + 0.28 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([workload.name for workload in results], ratios, color="#2171b5")
    axes.bar_label(bars, labels, padding=4, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set(xlim=(0, 1.6 * max(ratios)), xlabel="Speed of a training step over the fastest peer")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)
