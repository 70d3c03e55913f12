import re
from pathlib import Path

import pytest

import trainrt as rt

PAGES = (Path(__file__).parents[1] / "docs").glob("*.md")
CODE = " ".join(
    code for page in PAGES for code in re.findall(r"`+([^`]+)`+", page.read_text("utf-8"))
)


@pytest.mark.parametrize(
    "namespace",
    [rt, rt.Tensor, rt.nn, rt.nn.functional, rt.nn.init, rt.distributions],
    ids=lambda namespace: namespace.__name__,
)
def test_every_public_name_is_documented(namespace):
    names = getattr(namespace, "__all__", [name for name in dir(namespace) if name[0] != "_"])
    assert sorted(set(names) - set(re.findall(r"\w+", CODE))) == []
