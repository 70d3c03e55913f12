"""Train a character-level language model, sample from it, then freeze its RNN.

python examples/vanilla_rnn.py              learns from Python's own language reference
python examples/vanilla_rnn.py book.txt     learns from your text
"""

import argparse
import statistics
import sys
import textwrap
import time
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

import trainrt as rt
from trainrt import nn, optim
from trainrt.nn import functional as F

BATCH, LENGTH = 32, 48  # a step sees this many streams of text, and this many characters of each
EMBEDDING, HIDDEN = 32, 192
LEARNING_RATE = 5e-3
SHORTEST_TEXT = 2000
MOST_HELD_OUT = 50_000


class CharModel(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(characters, EMBEDDING)
        self.rnn = nn.RNN(EMBEDDING, HIDDEN, batch_first=True)
        self.act = nn.PReLU(HIDDEN)
        self.head = nn.Linear(HIDDEN, characters)

    def forward(self, tokens: rt.Tensor, state: rt.Tensor) -> tuple[rt.Tensor, rt.Tensor]:
        """Logits for the character after each of `tokens`, one row each, and the RNN's state."""
        hidden, state = self.rnn(self.embedding(tokens), state)
        return self.head(self.act(hidden.flatten(0, 1))), state


def loss_and_state(
    output: tuple[rt.Tensor, rt.Tensor], targets: rt.Tensor
) -> tuple[rt.Tensor, rt.Tensor]:
    """Whatever a loss returns second comes back from `step`, as arrays."""
    logits, state = output
    return F.cross_entropy(logits, targets.flatten()), state


def blank_state(streams: int) -> np.ndarray:
    return np.zeros((1, streams, HIDDEN), np.float32)


def streams_of(tokens: np.ndarray) -> np.ndarray:
    return tokens[: len(tokens) // BATCH * BATCH].reshape(BATCH, -1)


def training_steps(trainer: rt.Trainer, tokens: np.ndarray) -> Iterator[float]:
    """Trains for as long as it is asked for losses. Each window starts in the last one's state."""
    streams = streams_of(tokens)
    while True:
        state = blank_state(BATCH)
        for start in range(0, streams.shape[1] - LENGTH, LENGTH):
            window = streams[:, start : start + LENGTH + 1]
            loss, state = trainer.step((window[:, :-1], state), window[:, 1:])
            yield loss


def held_out_loss(model: CharModel, tokens: np.ndarray) -> float:
    streams = streams_of(tokens)
    logits, _ = model(streams[:, :-1], blank_state(BATCH))
    return float(F.cross_entropy(logits, streams[:, 1:].ravel()))


def train(trainer: rt.Trainer, tokens: np.ndarray, held_out: np.ndarray, steps: int) -> None:
    losses, began = [], time.perf_counter()
    batches = training_steps(trainer, tokens)
    for step in tqdm(range(1, steps + 1), unit="step", leave=False, disable=None):
        trainer.optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2.05 - 2 * step / steps)
        losses.append(next(batches))
        if step % max(steps // 8, 1) == 0 or step == steps:
            loss, unseen = statistics.mean(losses), held_out_loss(trainer.model, held_out)
            seconds = time.perf_counter() - began
            tqdm.write(f"step {step:5}   loss {loss:.3f}   held-out {unseen:.3f} {seconds:6.1f} s")
            losses.clear()


def sample(model: CharModel, prompt: np.ndarray, length: int, temperature: float) -> list[int]:
    @rt.compile
    def next_token(tokens: rt.Tensor, state: rt.Tensor) -> tuple[rt.Tensor, rt.Tensor]:
        logits, state = model(tokens, state)
        return rt.multinomial(F.softmax(logits[-1:] / temperature, dim=1), 1), state

    tokens, state, written = prompt[None], blank_state(1), []
    for _ in range(length):
        tokens, state = next_token(tokens, state)
        written.append(tokens.item())
    return written


def profile(trainer: rt.Trainer, tokens: np.ndarray) -> tuple[float, float]:
    """Prints the step's plan, and returns its time in milliseconds and its arena in MiB."""
    window = streams_of(tokens)[:, :LENGTH]
    plan = trainer.explain((window, blank_state(BATCH)), window)
    print(plan)
    batches, times = training_steps(trainer, tokens), []
    for _ in range(31):
        began = time.perf_counter()
        next(batches)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times), plan.arena_bytes / 2**20


def language_reference() -> str:
    from pydoc_data.topics import topics

    # Topics repeat each other, and held-out text must be new to the model.
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))
    return "\n\n".join(paragraphs)


def read_text(path: Path, encoding: str) -> str:
    fix = "name its encoding, as in --encoding cp1252 or --encoding utf-16"
    try:
        text = unicodedata.normalize("NFC", path.read_text(encoding))  # an accent joins its letter
    except UnicodeError:
        sys.exit(f"{path} is not {encoding.removesuffix('-sig')} text; {fix}")
    except (OSError, LookupError) as error:
        sys.exit(f"cannot read {path}: {error}")
    if "\0" in text:
        sys.exit(f"{path} holds NUL characters; if it is text, {fix}")
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"{path} has {len(text)} characters; training needs at least {SHORTEST_TEXT}")
    return text


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", nargs="?", type=Path, help="a text file to learn from")
    parser.add_argument("--encoding", default="utf-8-sig", help="of that file (default: UTF-8)")
    parser.add_argument("--steps", type=int, default=1600, help="default: %(default)s")
    parser.add_argument("--prompt", help="how the sample starts (default: with held-out text)")
    parser.add_argument("--temperature", type=float, default=0.6, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.steps < 1 or not arguments.temperature > 0:
        parser.error("--steps and --temperature must be positive")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(errors="replace")  # the text may have characters that a console lacks
    text = read_text(arguments.text, arguments.encoding) if arguments.text else language_reference()
    alphabet = sorted(set(text))
    index = {character: position for position, character in enumerate(alphabet)}
    tokens = np.fromiter(map(index.get, text), np.int32, len(text))
    split = len(text) - min(len(text) // 10, MOST_HELD_OUT)
    training, held_out = tokens[:split], tokens[split:]
    prompt = arguments.prompt or text[text.find("\n", split, split + 100) + 1 or split :][:40]
    if unknown := set(prompt) - set(alphabet):
        sys.exit(f"--prompt has characters that the text lacks: {''.join(sorted(unknown))}")

    rt.manual_seed(arguments.seed)
    model = CharModel(len(alphabet))
    optimizer = optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    trainer = rt.Trainer(model, loss_and_state, optimizer, clip_grad_norm=1.0)

    source = arguments.text or "Python's language reference"
    print(f"Learning from {source}: {len(text):,} characters, {len(alphabet)} distinct.")
    print(f"{model}\n")
    train(trainer, training, held_out, arguments.steps)
    frequencies = np.bincount(tokens) / len(tokens)
    entropy = abs(frequencies @ np.log(frequencies))
    loss = held_out_loss(model, held_out)
    print(f"\nHeld-out loss {loss:.3f} nats a character; the unigram entropy is {entropy:.3f}.")

    written = sample(model, np.array([index[c] for c in prompt]), 500, arguments.temperature)
    story = prompt + "".join(alphabet[token] for token in written)
    print(f"\nA sample:\n\n{textwrap.indent(story, '  | ', lambda line: True)}")

    print("\nThe step, with everything training:\n")
    before = profile(trainer, training)
    model.embedding.requires_grad_(False)
    model.rnn.requires_grad_(False)
    print("\nWith the embedding and the RNN frozen, both run as inference and keep nothing:\n")
    after = profile(trainer, training)
    print(f"\n{'':12}{'training':>10}{'frozen':>10}")
    for label, old, new in zip(("step, ms", "arena, MiB"), before, after, strict=True):
        print(f"{label:12}{old:10.2f}{new:10.2f}   {new / old:.0%}")


if __name__ == "__main__":
    main()
