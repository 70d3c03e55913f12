"""Whole models, written as users write them, and trained beside PyTorch."""

import numpy as np
import pytest

import trainrt as rt
from oracle import (
    PRECISIONS,
    TORCH,
    TRAINRT,
    assert_close,
    check_training,
    normal,
    to_torch,
    twin_models,
)
from trainrt import optim


def assert_same_training(models, losses):
    assert_close(*losses, "losses")
    for name, array in models[0].state_dict().items():
        assert_close(array, *(twin.state_dict()[name] for twin in models[1:]), name)


def torch_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def language_model(lib):
    class LanguageModel(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = lib.nn.Embedding(13, 10)
            self.rnn = lib.nn.LSTM(10, 10, num_layers=2)
            self.decoder = lib.nn.Linear(10, 13)
            self.decoder.weight = self.embedding.weight

        def forward(self, tokens, state):
            out, state = self.rnn(self.embedding(tokens), state)
            return self.decoder(out), state

    return LanguageModel()


def test_time_major_language_model_with_tied_weights_and_carried_state(threads, rng):
    def loss_fn(output, targets, lib=TRAINRT):
        logits, state = output
        return lib.F.cross_entropy(logits.flatten(0, 1), targets.flatten()), state

    text = rng.integers(0, 13, (34, 7))
    pieces = tuple((text[:-1][t : t + 6], text[1:][t : t + 6]) for t in range(0, 33, 6))
    ours, *twins = models = twin_models(language_model)
    losses = [[], [], []]

    trainer = rt.Trainer(ours, loss_fn, optim.SGD(ours.parameters(), 1.0), clip_grad_norm=0.25)
    state = None
    for tokens, targets in pieces:
        loss, state = trainer.step((tokens, state), targets)
        losses[0].append(loss)

    for model, history in zip(twins, losses[1:], strict=True):
        optimizer, state = TORCH.optim.SGD(model.parameters(), 1.0), None
        for tokens, targets in to_torch(pieces):
            loss, state = loss_fn(model(tokens, state), targets, TORCH)
            state = tuple(part.detach() for part in state)
            optimizer.zero_grad()
            loss.backward()
            TORCH.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
            optimizer.step()
            history.append(loss.item())
    assert_same_training(models, losses)


def vae(lib):
    nn = lib.nn

    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 6))
            self.decoder = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 12))

        def forward(self, x, noise=None):
            mean, log_variance = self.encoder(x).chunk(2, dim=1)
            noise = lib.rt.randn_like(mean) if noise is None else noise
            return self.decoder(mean + noise * (log_variance / 2).exp()), mean, log_variance

    return Autoencoder()


def vae_loss(lib, output, x):
    logits, mean, log_variance = output
    misfit = lib.F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
    divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
    return (misfit + divergence) / x.shape[0]


def patterns(rng, count):
    return (rng.random((2, 12)) < 0.5).astype(np.float32)[rng.integers(0, 2, count)]


def test_vae_with_given_noise(threads, rng):
    batches = [((x, normal(rng, 11, 3)), x) for x in np.split(patterns(rng, 88), 8)]
    check_training(vae, vae_loss, lambda lib, p: lib.optim.Adam(p, 0.01), batches)


def test_vae_that_samples_inside_the_step(rng):
    model, x = vae(TRAINRT), patterns(rng, 256)
    optimizer = optim.Adam(model.parameters(), 0.01)
    trainer = rt.Trainer(model, lambda output, x: vae_loss(TRAINRT, output, x), optimizer)
    losses = trainer.fit(x, x, epochs=60)["loss"]
    # Two equally likely patterns need log 2; a model that ignores its code pays that for each bit.
    assert np.log(2) < np.mean(losses[-10:]) < 3 * np.log(2)
    assert trainer.evaluate(x, x) != trainer.evaluate(x, x)


def gan(lib):
    nn = lib.nn

    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = nn.Sequential(nn.Linear(3, 9), nn.ReLU(), nn.Linear(9, 2))
            self.critic = nn.Sequential(nn.Linear(2, 9), nn.LeakyReLU(0.2), nn.Linear(9, 1))

        def judge(self, real, noise):
            return self.critic(real), self.critic(self.generator(noise).detach())

        def critic_loss(self, scores, _):
            return lib.F.softplus(-scores[0]).mean() + lib.F.softplus(scores[1]).mean()

        def generator_loss(self, fake, _):
            return lib.F.softplus(-self.critic(fake)).mean()

    return Pair()


def test_gan_with_two_trainers(threads, rng):
    def optimizers(lib, pair):
        parts = pair.critic, pair.generator
        return [lib.optim.Adam(part.parameters(), 0.01, (0.5, 0.999)) for part in parts]

    batches = tuple((2 + normal(rng, 11, 2), normal(rng, 11, 3)) for _ in range(8))
    pair, *twins = models = twin_models(gan)
    losses = [[], [], []]

    for_critic, for_generator = optimizers(TRAINRT, pair)
    critic = rt.Trainer(pair.judge, pair.critic_loss, for_critic)
    generator = rt.Trainer(pair.generator, pair.generator_loss, for_generator)
    for real, noise in batches:
        losses[0] += [critic.step((real, noise)), generator.step(noise)]

    for pair, dtype, history in zip(twins, PRECISIONS, losses[1:], strict=True):
        for_critic, for_generator = optimizers(TORCH, pair)
        for real, noise in to_torch(batches, dtype):
            history += [
                torch_step(for_critic, pair.critic_loss(pair.judge(real, noise), None)),
                torch_step(for_generator, pair.generator_loss(pair.generator(noise), None)),
            ]
    assert_same_training(models, losses)


def actor_critic(lib):
    class ActorCritic(lib.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = lib.nn.Sequential(lib.nn.Linear(4, 16), lib.nn.Tanh())
            self.policy = lib.nn.Linear(16, 3)
            self.value = lib.nn.Linear(16, 1)

        def forward(self, observations):
            features = self.body(observations)
            return self.policy(features), self.value(features).squeeze(-1)

        def act(self, observations):
            policy = lib.rt.distributions.Categorical(logits=self(observations)[0])
            actions = policy.sample()
            return actions, policy.log_prob(actions)

    return ActorCritic()


def ppo_loss(lib, output, rollout):
    logits, values = output
    policy = lib.rt.distributions.Categorical(logits=logits)
    advantages = rollout["advantages"]
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    ratio = (policy.log_prob(rollout["actions"]) - rollout["log_probs"]).exp()
    gain = lib.rt.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    return -gain + 0.5 * lib.F.mse_loss(values, rollout["returns"]) - 0.01 * policy.entropy().mean()


def test_ppo_update(threads, rng):
    observations = normal(rng, 23, 4)
    actions, log_probs = rt.compile(actor_critic(TRAINRT).act)(observations)
    assert set(actions) == {0, 1, 2}
    rollout = {"actions": actions, "log_probs": log_probs}
    rollout |= {"advantages": normal(rng, 23), "returns": normal(rng, 23)}
    trainer = check_training(
        actor_critic,
        ppo_loss,
        lambda lib, p: lib.optim.Adam(p, 0.01, eps=1e-5),
        [(observations, rollout)] * 8,
    )
    whole = trainer.evaluate(observations, rollout)["loss"]
    assert trainer.fit(observations, rollout)["loss"] == pytest.approx([whole], abs=1e-5)
