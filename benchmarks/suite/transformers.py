"""The benchmarked transformers, each written once for PyTorch and trainrt."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from suite.models import CLASSES, NamedArrays, Shape, linear_weights, product_flops, uniform


@dataclass(frozen=True)
class Encoder:
    """Encoder layers with GELU and no dropout, then the mean over positions and Linear."""

    width: int
    heads: int
    hidden: int
    layers: int

    def build(self, nn: ModuleType) -> Any:
        layer = nn.TransformerEncoderLayer(
            self.width, self.heads, self.hidden, 0.0, "gelu", batch_first=True
        )
        encoder, head = nn.TransformerEncoder(layer, self.layers), nn.Linear(self.width, CLASSES)

        class Classifier(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.encoder = encoder
                self.head = head

            def forward(self, x: Any) -> Any:
                return self.head(self.encoder(x).mean(1))

        return Classifier()

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        E = self.width
        for layer in range(self.layers):
            name = f"encoder.layers.{layer}"
            yield f"{name}.self_attn.in_proj_weight", uniform((3 * E, E), E, rng)
            yield f"{name}.self_attn.in_proj_bias", np.zeros(3 * E, np.float32)
            yield from linear_weights(f"{name}.self_attn.out_proj", E, E, rng)
            yield from linear_weights(f"{name}.linear1", E, self.hidden, rng)
            yield from linear_weights(f"{name}.linear2", self.hidden, E, rng)
            yield from norm_weights(f"{name}.norm1", E)
            yield from norm_weights(f"{name}.norm2", E)
        yield from linear_weights("head", E, CLASSES, rng)

    def step_flops(self, input_shape: Shape) -> int:
        N, L, E = input_shape
        return trained_layers_flops(N, L, E, self.hidden, self.layers) + product_flops(
            N, E, CLASSES
        )


@dataclass(frozen=True)
class Bert:
    """A BERT classifier whose last layers, pooler and head train. Token 0 is padding.

    The sizes default to those of all-MiniLM-L6-v2, and the names are those in its checkpoint.
    """

    vocabulary: int = 30522
    positions: int = 512
    width: int = 384
    heads: int = 12
    hidden: int = 1536
    layers: int = 6
    trained_layers: int = 2
    trains_embeddings: bool = False
    classes: int = 4
    dropout: float = 0.1
    optimizer: str = "AdamW"

    def build(self, nn: ModuleType) -> Any:
        E, F, sizes = self.width, nn.functional, self

        def group(**members: Any) -> Any:
            return nn.ModuleDict(members)

        class Residual(nn.Module):
            def __init__(self, inputs: int) -> None:
                super().__init__()
                self.dense = nn.Linear(inputs, E)
                self.dropout = nn.Dropout(sizes.dropout)
                self.LayerNorm = nn.LayerNorm(E, eps=1e-12)

            def forward(self, change: Any, x: Any) -> Any:
                return self.LayerNorm(self.dropout(self.dense(change)) + x)

        class Layer(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                projections = {name: nn.Linear(E, E) for name in ("query", "key", "value")}
                self.attention = group(self=group(**projections), output=Residual(E))
                self.intermediate = group(dense=nn.Linear(E, sizes.hidden))
                self.output = Residual(sizes.hidden)

            def forward(self, x: Any, mask: Any) -> Any:
                q, k, v = (
                    project(x).unflatten(-1, (sizes.heads, -1)).transpose(1, 2)
                    for project in self.attention["self"].values()
                )
                dropout = sizes.dropout if self.training else 0.0
                mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
                x = self.attention["output"](mixed.transpose(1, 2).flatten(2), x)
                return self.output(F.gelu(self.intermediate["dense"](x)), x)

        class Classifier(nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.embeddings = group(
                    word_embeddings=nn.Embedding(sizes.vocabulary, E, padding_idx=0),
                    position_embeddings=nn.Embedding(sizes.positions, E),
                    token_type_embeddings=nn.Embedding(2, E),
                    LayerNorm=nn.LayerNorm(E, eps=1e-12),
                )
                self.encoder = group(layer=nn.ModuleList([Layer() for _ in range(sizes.layers)]))
                self.pooler = group(dense=nn.Linear(E, E))
                self.dropout = nn.Dropout(sizes.dropout)
                self.classifier = nn.Linear(E, sizes.classes)

            def forward(self, ids: Any) -> Any:
                words, positions, types, norm = self.embeddings.values()
                x = words(ids) + types.weight[0] + positions.weight[: ids.shape[1]]
                x, mask = self.dropout(norm(x)), (ids != 0)[:, None, None]
                for layer in self.encoder["layer"]:
                    x = layer(x, mask)
                return self.classifier(self.dropout(self.pooler["dense"](x[:, 0]).tanh()))

        model = Classifier()
        model.embeddings.requires_grad_(self.trains_embeddings)
        model.encoder["layer"][: self.layers - self.trained_layers].requires_grad_(False)
        return model

    def tokens(self, shape: Shape, rng: np.random.Generator) -> np.ndarray:
        """Sequences that fill between half and all of their length."""
        N, L = shape
        lengths = rng.integers(L // 2, L, (N, 1), endpoint=True)
        return rng.integers(1, self.vocabulary, shape) * (np.arange(L) < lengths)

    def initial_weights(self, rng: np.random.Generator) -> NamedArrays:
        E = self.width
        tables = {"word": self.vocabulary, "position": self.positions, "token_type": 2}
        for name, rows in tables.items():
            yield f"embeddings.{name}_embeddings.weight", uniform((rows, E), E, rng)
        yield from norm_weights("embeddings.LayerNorm", E)
        for layer in range(self.layers):
            name = f"encoder.layer.{layer}"
            for part in "self.query", "self.key", "self.value", "output.dense":
                yield from linear_weights(f"{name}.attention.{part}", E, E, rng)
            yield from norm_weights(f"{name}.attention.output.LayerNorm", E)
            yield from linear_weights(f"{name}.intermediate.dense", E, self.hidden, rng)
            yield from linear_weights(f"{name}.output.dense", self.hidden, E, rng)
            yield from norm_weights(f"{name}.output.LayerNorm", E)
        yield from linear_weights("pooler.dense", E, E, rng)
        yield from linear_weights("classifier", E, self.classes, rng)

    def step_flops(self, input_shape: Shape) -> int:
        (N, L), E = input_shape, self.width
        return (
            forward_flops(N, L, E, self.hidden) * (self.layers - self.trained_layers)
            + trained_layers_flops(N, L, E, self.hidden, self.trained_layers)
            + 2 * N * L * E * 3 * E * self.trains_embeddings
            + product_flops(N, E, E + self.classes)
            # After the last attention, only the first position matters.
            - product_flops(N * (L - 1), E, E + 2 * self.hidden)
        )


def forward_flops(N: int, L: int, E: int, hidden: int) -> int:
    """One layer's four projections, feed-forward network, and two products of attention."""
    return 2 * N * L * E * (4 * E + 2 * hidden + 2 * L)


def trained_layers_flops(N: int, L: int, E: int, hidden: int, layers: int) -> int:
    """The first layer's input needs no gradient."""
    return 3 * layers * forward_flops(N, L, E, hidden) - 2 * N * L * E * 3 * E


def norm_weights(name: str, width: int) -> NamedArrays:
    yield f"{name}.weight", np.ones(width, np.float32)
    yield f"{name}.bias", np.zeros(width, np.float32)
