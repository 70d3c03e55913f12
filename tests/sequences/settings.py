"""Reads and writes the flags, modes and Python attributes of a trainer or of its twin."""

from sequences.models import PYTHON_ATTRIBUTES


def get_settings(trainer):
    model = trainer.model
    return (
        {("trainer", name): getattr(trainer, name) for name in ("accumulate", "clip_grad_norm")}
        | {("attribute", name): getattr(model, name) for name in PYTHON_ATTRIBUTES}
        | {("training", name): module.training for name, module in model.named_modules()}
        | {("requires_grad", name): p.requires_grad for name, p in model.named_parameters()}
    )


def apply_settings(trainer, settings):
    model = trainer.model
    for (kind, name), value in settings.items():
        match kind:
            case "trainer":
                setattr(trainer, name, value)
            case "attribute":
                setattr(model, name, value)
            case "training":
                dict(model.named_modules())[name].training = value
            case "requires_grad":
                dict(model.named_parameters())[name].requires_grad_(value)


def call_module_method(trainer, module_name, method_name, argument):
    getattr(dict(trainer.model.named_modules())[module_name], method_name)(argument)


def anneal_temperature(trainer):
    trainer.model.temperature *= 0.98
