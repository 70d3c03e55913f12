"""What is timed. One step is forward, cross-entropy, backward and Adam, in float32."""

from dataclasses import dataclass, replace

import numpy as np

from suite.convolutional import Convolutional, cnn, dilated_stack, mobilenet_v2, resnet18
from suite.models import CLASSES, MLP, Model, Recurrent, Shape
from suite.transformers import Bert, Encoder

LEARNING_RATE = 1e-3

# Training on one batch drives the loss to zero and the gradients into denormals. These counts are
# coprime, so each input meets every set of labels, and no model can memorise them.
INPUT_BATCHES = 4
LABEL_BATCHES = 63

IMAGES = (16, 3, 128, 128)


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model
    input_shape: Shape
    target: float
    """The speed-up over the fastest peer that trainrt aims for."""
    loss_drift: float = 0
    """How far the engines' losses may part once they have updated. In a deep network Adam blows
    rounding errors up: PyTorch's own two layouts part by a quarter to a half of this."""
    checked_as: Model | None = None
    """The model without its dropout, which differs between engines, for comparing their losses."""

    def initial_weights(self) -> dict[str, np.ndarray]:
        return dict(self.model.initial_weights(np.random.default_rng(0)))

    def inputs(self) -> list[np.ndarray]:
        rng = np.random.default_rng(1)
        if isinstance(self.model, Bert):
            return [self.model.tokens(self.input_shape, rng) for _ in range(INPUT_BATCHES)]
        return [rng.standard_normal(self.input_shape, np.float32) for _ in range(INPUT_BATCHES)]

    def labels(self) -> list[np.ndarray]:
        rng = np.random.default_rng(2)
        classes = getattr(self.model, "classes", CLASSES)
        return [rng.integers(classes, size=self.input_shape[0]) for _ in range(LABEL_BATCHES)]


WHOLE_MINILM = Bert(trained_layers=6, trains_embeddings=True)

WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("rnn-small", Recurrent("RNN", 32, 64, 1), (32, 50, 32), target=3.5),
        Workload("rnn-large", Recurrent("RNN", 128, 256, 2), (64, 100, 128), target=2),
        Workload("mlp-small", MLP((64, 128, 128, CLASSES)), (64, 64), target=2.5),
        Workload("mlp-large", MLP((784, 1024, 1024, CLASSES)), (256, 784), target=1.3),
        Workload("lstm-small", Recurrent("LSTM", 8, 64, 1), (32, 50, 8), target=3),
        Workload("lstm-large", Recurrent("LSTM", 128, 256, 2), (64, 100, 128), target=1.4),
        Workload("gru", Recurrent("GRU", 32, 128, 1), (32, 50, 32), target=3),
        Workload("cnn", Convolutional(cnn), (32, 3, 32, 32), target=2),
        Workload("cnn-frozen", Convolutional(cnn, frozen_layers=3), (32, 3, 32, 32), target=1.3),
        Workload("resnet18", Convolutional(resnet18), IMAGES, target=1.5, loss_drift=1e-3),
        Workload(
            "resnet18-top",
            Convolutional(resnet18, frozen_layers=7),
            IMAGES,
            target=1.5,
            loss_drift=1e-3,
        ),
        Workload("mobilenet", Convolutional(mobilenet_v2), IMAGES, target=1.5, loss_drift=0.04),
        Workload("conv1d", Convolutional(dilated_stack), (16, 16, 1024), target=1.5),
        Workload("encoder", Encoder(128, 4, 512, 2), (16, 64, 128), target=1.7),
        Workload("minilm-top", Bert(), (16, 64), target=1.7, checked_as=Bert(dropout=0)),
        Workload(
            "minilm",
            WHOLE_MINILM,
            (16, 64),
            target=1.6,
            checked_as=replace(WHOLE_MINILM, dropout=0),
        ),
    ]
}

# These are timed on request. The others are the suite.
LARGER = ["resnet18", "resnet18-top", "mobilenet", "conv1d", "minilm"]
SUITE = [name for name in WORKLOADS if name not in LARGER]
