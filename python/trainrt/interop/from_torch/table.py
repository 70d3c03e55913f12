"""Prints the documentation's table of what `from_torch` accepts."""

from collections.abc import Iterable

from trainrt.interop.from_torch.layers import LAYERS
from trainrt.interop.from_torch.ops import ATEN, FUNCTIONS


def supported_table() -> str:
    in_place_only = [n for n in FUNCTIONS if n[-1] == "_" and "." not in n and n[:-1] not in ATEN]
    rows = {
        "Layers that become trainrt's own": LAYERS,
        "ATen ops, and their in-place forms": ATEN,
        "In place only": set(in_place_only) - set(ATEN),
    }
    lines = [f"| {kind} | {_listed(names)} |" for kind, names in rows.items()]
    return "\n".join(["| Kind | Names |", "|---|---|", *lines])


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names, key=lambda n: (n.strip("_").lower(), n)))


if __name__ == "__main__":
    print(supported_table())
