"""Every op in the importer's table, against PyTorch."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import trainrt as rt
from oracle import assert_close, normal, to_torch
from torch_import import tensors_in
from trainrt.interop.from_torch import ops
from trainrt.interop.from_torch.table import supported_table

UNARY = """
abs absolute atan atanh ceil clone contiguous cos detach erf exp expm1 floor isfinite isinf isnan
log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round rsqrt sigmoid sign sin sqrt
square tan tanh trunc all any argmax argmin argsort flatten max mean min sort std sum var t tril
triu diag diagonal squeeze
"""
BINARY = """
add div eq floor_divide fmod ge gt le logaddexp logical_and logical_or logical_xor lt maximum
minimum mul multiply ne pow remainder sub true_divide expand_as reshape_as type_as view_as
"""
ALONG = "all amax amin any argmax argmin cumsum log_softmax logsumexp max mean min softmax sum"
ACTIVATIONS = "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu"


def methods(x, y):
    yield from (getattr(x, name)() for name in UNARY.split())
    yield from (getattr(x, name)(y) for name in BINARY.split())
    yield from (getattr(x, name)(-1) for name in ALONG.split())
    yield x.var(1, False), x.std(0, keepdim=True), x.var(1, correction=0), x.sum((0, 1), True)
    yield x.clamp(max=0.5), x.clip(y / 2, y), x.clamp_min(0.3), x.clamp_max(0.6), x.lerp(y, 0.3)
    yield x.add(y, alpha=2), 1 - x, 2**x, x.div(y, rounding_mode="floor"), x.round(decimals=1)
    yield x.addcmul(x, y, value=2), x.addcdiv(x, y), x.norm(dim=1), x.norm(1), F.normalize(x)
    yield x.topk(2, largest=False), x.sort(dim=0, descending=True, stable=True), x.max(y)
    a, b = x > 0.5, y > 0.5
    yield a & b, a | b, a ^ b, ~a, a.bitwise_and(b), a.bitwise_or(b), a.bitwise_xor(b), a.diff()
    yield (
        torch.where(a, x, 0.0),
        x.masked_fill(a, -1),
        a.float(),
        (x * 9).long(),
        a.to(x, copy=True),
    )


def shapes(x, y):
    rows, order = x.shape[0], x.argsort(1)
    yield x.view(-1), x.reshape(2, rows, 2), x.permute(1, 0), x.transpose(0, 1), x.T, x.mT, x[...]
    yield x.movedim(0, 1), x.moveaxis(1, 0), x.swapaxes(0, 1), x.swapdims(0, 1), x[None].squeeze(0)
    yield x[0], x[:, -1], x[1:, ::2], x.narrow(1, 1, 2), x.unflatten(1, (2, 2)), x.flip(0, 1)
    yield x.expand(2, -1, -1), x.broadcast_to(2, rows, 4), x.repeat(2, 1), x.tile(2), x.roll(1)
    yield x.roll(1, 1), x.repeat_interleave(2, 1), x.unfold(1, 2, 2), x.diff(2, 0, prepend=y)
    yield x.chunk(2, 1), x.split(3, 1), x.split([1, 3], 1), x.unbind(1), torch.stack([x, y], 1)
    yield torch.cat([x, y]), torch.concat([x, y], 1), torch.concatenate([x, y], -1)
    yield torch.broadcast_tensors(x, y[0]), torch.meshgrid(x[0], y[:, 0], indexing="xy")
    yield x.gather(1, order), x.scatter(1, order, y), x.scatter_add(1, order, y), x[:, order[0]]
    yield x.index_select(1, order[0]), x.index_add(1, order[0], y, alpha=2), F.one_hot(order, 4)
    yield x.scatter(1, order[:, :1], 3.0), x[torch.arange(rows), order[:, 0]], x * x.numel()
    yield x @ y.T, x.mm(y.T), x[None].bmm(y.T[None]), x[0].dot(y[0]), x[0].outer(y[0]), x.mv(y[0])
    yield (
        torch.einsum("ij,kj->ik", x, y),
        torch.addmm(x[0], y, x.T @ y),
        x.addmm(y, x.T @ y, beta=2),
    )
    yield x[None].baddbmm(y[None], (x.T @ y)[None], alpha=0.5)


def creation(x, y):
    rows = x.shape[0]
    yield torch.arange(rows), torch.arange(1, rows, 2), torch.eye(rows), torch.linspace(0, 1, 4)
    yield torch.zeros(rows, 2), torch.ones(rows, dtype=torch.bool), torch.full((rows,), 3)
    yield (
        torch.zeros_like(x),
        torch.ones_like(x),
        torch.full_like(x, 2),
        torch.tensor([1, 2]) * rows,
    )
    yield x.new_zeros(rows), x.new_ones(2), x.new_full((rows,), 4), x.new_empty(rows).fill_(1)
    yield torch.empty(rows).zero_(), torch.empty_like(x).copy_(y), torch.scalar_tensor(2)


def writes(x, y):
    z = x.clone()
    row = z[0]
    z.mul_(y).add_(1).clamp_(max=1.5)
    z[:, 1] = 0
    z[1:, 2:] += y[1:, :2]
    z[y > 0.7] = -1
    z[:, torch.tensor([3])] = x[:, :1]
    mask = x > 0.3
    mask &= y > 0.3
    yield (
        z,
        row,
        mask,
        (x + y).unsqueeze_(0).transpose_(1, 2),
        (x * y).detach_(),
        F.relu(x - y, True),
    )
    with torch.no_grad():
        hidden = x * y
    yield hidden * x


def functional(x, y):
    z, labels, rows = 8 * x - 4, x.argmax(1), x.shape[0]
    yield from (getattr(F, name)(z) for name in ACTIVATIONS.split())
    yield F.silu(z), F.softplus(z, 2, 3), F.glu(z), F.gelu(z, approximate="tanh"), F.prelu(z, y[0])
    yield F.linear(x, y, y[:, 0]), F.embedding(labels, y.T, 1), F.cosine_similarity(x, y)
    yield F.layer_norm(z, (4,), x[0], y[0], 1e-3), F.rms_norm(z, (4,), y[0], 1e-3)
    yield F.batch_norm(z, None, None, x[0], y[0], True), F.dropout(z, 0.0)
    yield F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.huber_loss(z, y, delta=2)
    yield F.smooth_l1_loss(z, y, reduction="none"), F.kl_div(x, y, reduction="sum")
    yield F.cross_entropy(z, labels, label_smoothing=0.1), F.nll_loss(z, labels, ignore_index=9)
    yield F.binary_cross_entropy(x, y.detach()), F.binary_cross_entropy_with_logits(z, y.detach())
    yield F.scaled_dot_product_attention(x[None], y[None], z[None], is_causal=True, scale=0.3)
    image, weight = (
        (z[:, :, None] * x.new_ones(9).cumsum(0)).sin().view(rows, 4, 3, 3),
        y[:2, :, None],
    )
    line = image.flatten(2)
    yield F.conv1d(line, weight, stride=2), F.conv2d(image, weight[..., None], x[0, :2], padding=1)
    yield F.conv_transpose1d(line, weight.view(4, 2, 1), stride=2), F.pixel_shuffle(image, 2)
    yield F.conv_transpose2d(image, weight.view(4, 1, 2, 1)), F.group_norm(image, 2)
    yield F.max_pool1d(line, 2), F.max_pool2d(image, 2, 1), F.avg_pool1d(line, 3, 2, 1)
    yield F.avg_pool2d(image, 2, ceil_mode=True), F.instance_norm(image), F.dropout2d(image, 0.0)
    yield F.adaptive_avg_pool1d(line, 2), F.adaptive_avg_pool2d(image, 2)
    yield F.adaptive_max_pool1d(line, 3), F.adaptive_max_pool2d(image, 1)
    yield F.pad(line, (1, 2), value=3), F.pad(line, (2, 1), "reflect")
    for mode in "nearest", "nearest-exact":
        yield F.interpolate(line, 5, mode=mode), F.interpolate(image, scale_factor=1.5, mode=mode)
    yield F.interpolate(line, 4, mode="linear", align_corners=True)


class Cases(torch.nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def forward(self, x, y):
        return tensors_in(list(self.cases(x, y)))


@pytest.mark.parametrize("cases", [methods, shapes, creation, writes, functional])
def test_values_and_gradients(cases, rng):
    module = Cases(cases)
    model = rt.from_torch(module, (torch.rand(3, 4), torch.rand(3, 4)))
    arrays = tuple(rng.uniform(0.05, 0.95, (5, 4)).astype(np.float32) for _ in range(2))
    outputs, pullback = rt.vjp(lambda x, y: tuple(model(x, y)), *arrays)
    cotangents = tuple(normal(rng, *output.shape) for output in outputs)
    values, gradients = [], []
    for dtype in torch.float64, torch.float32:
        tensors = [tensor.requires_grad_() for tensor in to_torch(arrays, dtype)]
        values.append(module(*tensors))
        pairs = zip(values[-1], to_torch(cotangents, dtype), strict=True)
        # PyTorch has no gradient for floor_divide; it is zero.
        terms = [
            (y * g).sum() for y, g in pairs if y.requires_grad and "NotImpl" not in str(y.grad_fn)
        ]
        gradients.append(torch.autograd.grad(sum(terms), tensors, materialize_grads=True))
    for position, results in enumerate(zip(outputs, *values, strict=True)):
        assert_close(*results, f"output {position}")
    for results in zip(pullback(cotangents), *gradients, strict=True):
        assert_close(*results, "gradient")


def test_random_ops_draw_anew_from_their_distributions():
    def draws(x, y):
        yield torch.rand(x.shape), torch.rand_like(x), torch.empty_like(x).uniform_(-1, 2)
        yield torch.randn(x.shape) + 0.5, torch.randn_like(x) + 0.5, torch.normal(x, y)
        yield torch.empty_like(x).normal_(0.5, 0.1), torch.randint(2, x.shape), x.bernoulli()
        yield torch.empty_like(x).bernoulli_(0.5), torch.multinomial(x[:, :2], 100, True)
        yield torch.randperm(x.shape[0]) / 99, F.dropout1d(x[..., None], 0.3)

    x = np.full((100, 100), 0.5, np.float32)
    model = rt.from_torch(Cases(draws), (x, x))
    for first, second in zip(model(x, x), model(x, x), strict=True):
        assert first.mean() == pytest.approx(0.5, abs=0.04)
        assert (first != second).any()


def test_the_table_names_only_real_ops():
    assert [name for name in ops.ATEN if not hasattr(torch.ops.aten, name)] == []


def test_the_documented_table_is_current():
    page = (Path(__file__).parents[1] / "docs" / "from-pytorch.md").read_text("utf-8")
    documented = re.search(r"<!-- generated.*?-->\n(.*)\n<!-- end -->", page, re.DOTALL)[1]
    assert documented == supported_table(), "run: python -m trainrt.interop.from_torch.table"
