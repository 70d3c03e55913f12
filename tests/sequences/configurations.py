"""The optimizers, schedulers and other arguments that a trainer and its twin are built from."""

from dataclasses import dataclass

from sequences.models import ARCHITECTURES

# An adaptive update amplifies the rounding error of a gradient near 0 by lr / eps, so eps >= lr.
OPTIMIZERS = {
    "sgd": ("SGD", {"lr": 0.1}),
    "momentum": ("SGD", {"lr": 0.05, "momentum": 0.5, "dampening": 0.25, "weight_decay": 0.05}),
    "nesterov": ("SGD", {"lr": 0.05, "momentum": 0.5, "nesterov": True}),
    "adam": ("Adam", {"lr": 0.03, "eps": 0.05, "weight_decay": 0.05}),
    "adamw": ("AdamW", {"lr": 0.03, "eps": 0.05, "betas": (0.75, 0.9), "amsgrad": True}),
    "rmsprop": ("RMSprop", {"lr": 0.01, "eps": 0.05, "alpha": 0.75, "momentum": 0.5}),
    "adagrad": ("Adagrad", {"lr": 0.05, "eps": 0.05, "lr_decay": 0.05}),
}
SCHEDULERS = {
    "StepLR": {"step_size": 2, "gamma": 0.875},
    "ExponentialLR": {"gamma": 0.95},
    "LinearLR": {"start_factor": 0.5, "total_iters": 6},
    "CosineAnnealingLR": {"T_max": 200},
    "LambdaLR": {"lr_lambda": lambda step: 0.5 + 0.5 / (1 + step)},
    "OneCycleLR": {"max_lr": 0.03, "total_steps": 200, "div_factor": 2, "cycle_momentum": False},
    # With this threshold only the first loss is an improvement, so no comparison is a near tie.
    "ReduceLROnPlateau": {"factor": 0.75, "patience": 1, "threshold": 99, "threshold_mode": "abs"},
}
CLIP_NORMS = (None, None, 0.25, 1.0)
ACCUMULATE_COUNTS = (1, 1, 2, 3)


@dataclass(frozen=True)
class Configuration:
    architecture: str
    has_frozen_encoder: bool  # which lets `fit` cache the encoder's output
    optimizer: str
    scheduler: str | None
    interval: str
    clip_grad_norm: float | None
    accumulate: int
    kernels: str


def draw_configuration(random):
    scheduler = random.choice([None, None, *SCHEDULERS])
    return Configuration(
        architecture=random.choice(list(ARCHITECTURES)),
        has_frozen_encoder=random.random() < 0.25,
        optimizer=random.choice(list(OPTIMIZERS)),
        scheduler=scheduler,
        interval=random.choice(["batch", "batch", "epoch"]),
        clip_grad_norm=random.choice(CLIP_NORMS),
        accumulate=random.choice(ACCUMULATE_COUNTS),
        kernels="onednn" if random.random() < 0.1 else "auto",
    )


def make_optimizer(lib, configuration, model):
    name, options = OPTIMIZERS[configuration.optimizer]
    body = [p for key, p in model.named_parameters() if not key.startswith("head.")]
    head_group = {"params": list(model.head.parameters()), "lr": options["lr"] / 2}
    return getattr(lib.optim, name)([{"params": body}, head_group], **options)


def make_scheduler(lib, configuration, optimizer, **options):
    name = configuration.scheduler
    if name is None:
        return None
    if name == "ReduceLROnPlateau":  # which has no `interval`
        options = {}
    return getattr(lib.optim.lr_scheduler, name)(optimizer, **SCHEDULERS[name], **options)
