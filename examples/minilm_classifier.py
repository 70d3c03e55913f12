"""Fine-tunes all-MiniLM-L6-v2 to tell which package of the standard library a docstring is from.

The text is that of the Python that runs this script. The model is downloaded from Hugging Face.

    pip install 'trainrt[torch]' transformers
    python examples/minilm_classifier.py [--layers 2] [--save FOLDER]
"""

import argparse
import ast
import sysconfig
from pathlib import Path

import numpy as np
from transformers import AutoModel, AutoTokenizer

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest"]
MAX_TOKENS = 32


class Classifier(nn.Module):
    """A linear head on the mean of the tokens' vectors."""

    def __init__(self, encoder, width, classes):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(width, classes)

    def forward(self, input_ids, attention_mask):
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask.unsqueeze(-1)
        return self.head((tokens * mask).sum(1) / mask.sum(1))


def docstrings(package):
    """The first paragraph of each, if it has a few words."""
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
                if len(words) >= 5:
                    yield " ".join(words)


def labelled_texts(limit):
    """Shuffled, and without repeats, so that no validation text is also trained on."""
    labels = {text: i for i, package in enumerate(PACKAGES) for text in docstrings(package)}
    texts = np.random.default_rng(0).permutation(list(labels))[:limit].tolist()
    return texts, np.array([labels[text] for text in texts])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--layers", type=int, choices=range(7), help="train only the top N of six")
    parser.add_argument("--texts", type=int, help="use only this many texts")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the tuned model here")
    options = parser.parse_args(arguments)
    rt.manual_seed(0)

    texts, labels = labelled_texts(options.texts)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(
        texts, padding=True, truncation=True, max_length=MAX_TOKENS, return_tensors="np"
    )
    x, held = (tokens["input_ids"], tokens["attention_mask"]), len(texts) // 5
    training = tuple(part[held:] for part in x), labels[held:]
    validation = tuple(part[:held] for part in x), labels[:held]

    pretrained = AutoModel.from_pretrained(MODEL)
    encoder = rt.from_torch(pretrained, tuple(part[:2] for part in x))
    if options.layers is not None:
        encoder.requires_grad_(False)
        layers = encoder.encoder.layer
        layers[len(layers) - options.layers :].requires_grad_(True)
    # Hugging Face loads models in eval mode, and the import keeps that.
    model = Classifier(encoder, pretrained.config.hidden_size, len(PACKAGES)).train()

    groups = [{"params": encoder.parameters()}, {"params": model.head.parameters(), "lr": 3e-3}]
    trainer = rt.Trainer(model, F.cross_entropy, optim.AdamW(groups, lr=1e-4), clip_grad_norm=1.0)
    trainer.fit(*training, epochs=options.epochs, validation_data=validation, metrics=["accuracy"])

    accuracy = (trainer.predict(validation[0]).argmax(1) == validation[1]).mean()
    commonest = (validation[1] == np.bincount(training[1]).argmax()).mean()
    print(
        f"accuracy on {held} unseen texts: {accuracy:.1%} (the commonest package: {commonest:.1%})"
    )

    if options.save:
        rt.copy_to_torch(encoder, pretrained)
        pretrained.save_pretrained(options.save)
        tokenizer.save_pretrained(options.save)
        rt.save_weights(model.head, options.save / "head.safetensors")
    return accuracy, commonest


if __name__ == "__main__":
    main()
