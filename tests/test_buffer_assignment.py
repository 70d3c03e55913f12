"""Assignment to a buffer inside forward, against PyTorch."""

import numpy as np
import pytest

import trainrt as rt
from oracle import TRAINRT, check_training, normal
from trainrt import nn


def make_model(lib, source):
    """A module whose forward runs `source`, which reads `h` and may change it."""
    code = compile(source, "<forward>", "exec")

    class Stateful(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = lib.nn.Linear(3, 3), lib.nn.Linear(3, 1)
            self.register_buffer("a", lib.rt.ones(4, 3))
            self.register_buffer("b", lib.rt.zeros(4, 3))
            self.register_buffer("index", lib.rt.tensor(0))

        def forward(self, x):
            self.a, self.b = self.a.detach(), self.b.detach()
            names = {"self": self, "h": self.layer(x), "rt": lib.rt}
            exec(code, names)
            return self.head(names["h"] + 0)

    return Stateful()


@pytest.mark.parametrize(
    "source",
    [
        "old = self.a; self.a = h.detach(); h = h - old",
        "row = self.a[0]; self.a = h * 2; h = self.a + row",
        "self.a = self.a + h; self.a = self.a.tanh(); h = self.a",
        "self.a, self.b = self.b + h, self.a; h = self.a * self.b",
        "self.a, self.b = self.b, self.a; h = h * self.a",
        "self.a = h; h += 1; h = self.a",
        "self.a = h; self.a[0] = 5",
        "old = self.a; self.a = h + 1; old.zero_(); h = self.a + old",
        "self.a += h; h = self.a",
        "self.a.copy_(h); h = self.a",
        "self.a[1] = h[0]; h = self.a",
        "self.a = rt.cat([self.a, h[:1]]); self.a = self.a[-4:]; h = self.a",
        "old = self.a.data; self.a.data = h * 2; h = h + old + self.a",
        "self.register_buffer('a', self.a + h); h = self.a",
        "self.a, self.b = rt.cat([h, h * 2]).chunk(2); h = self.a - self.b",
        "self.a[self.index].copy_(h[0]); self.index = self.index + 1; h = self.a",
        "with rt.no_grad(): self.a = self.a + h\nh = h * self.a",
        "self.a = h; h = sum(buffer.sum() for buffer in self.buffers()) * h",
    ],
)
def test_buffer_assignment_matches_pytorch(source, rng):
    batches = [(normal(rng, 4, 3), normal(rng, 4, 1)) for _ in range(3)]
    check_training(
        lambda lib: make_model(lib, source),
        lambda lib, output, y: lib.F.mse_loss(output, y),
        lambda lib, parameters: lib.optim.SGD(parameters, lr=0.01),
        batches,
    )


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("self.a = h[0]", ValueError, r"'a' has shape \(4, 3\)"),
        ("self.index = self.index + 0.5", TypeError, "'index' has dtype int64"),
        ("self.a = None", TypeError, "buffer 'a'"),
        ("self.a = self.head.weight.detach().expand(4, 3)", RuntimeError, "'a'.*parameter"),
        ("self.a += 1; self.b = self.a", RuntimeError, "share memory"),
        ("self.a = h; self.kept = self.a", RuntimeError, "kept in 'kept'"),
        ("self.a = h; raise KeyError('user error')", KeyError, "user error"),
    ],
)
def test_rejected_assignment_leaves_the_module_unchanged(source, error, message, rng):
    model = make_model(TRAINRT, source)
    buffers, state = dict(model.named_buffers()), model.state_dict()
    with pytest.raises(error, match=message):
        model(normal(rng, 4, 3))
    assert all(getattr(model, name) is buffer for name, buffer in buffers.items())
    np.testing.assert_equal(model.state_dict(), state)


def test_rebinding_a_shared_buffer_is_rejected(rng):
    model = make_model(TRAINRT, "self.a = h")
    model.head.register_buffer("shared", model.a)
    assert model.head.shared is model.a
    with pytest.raises(RuntimeError, match=r"head\.shared"):
        model(normal(rng, 4, 3))


def test_batch_norm_updates_a_rebound_buffer():
    layer = nn.BatchNorm1d(1, momentum=0.5)

    @rt.compile
    def normalize(x):
        layer.running_mean = layer.running_mean + 10
        return layer(x)

    normalize(np.array([[1.0], [3.0]]))
    assert layer.running_mean.item() == 6
