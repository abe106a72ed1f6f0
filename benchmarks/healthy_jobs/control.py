"""Reinforcement learning on a cart-pole.

A rollback restores the networks, but not the carts or the replay memory, as is usual in practice.
"""

import copy
import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.lr_scheduler import LinearLR

from .job import Job, Metric, mlp

EPISODE = 200
RETURN = Metric(f"return out of {EPISODE}", higher_is_better=True, bar=150)


def new_states(count: int) -> Tensor:
    return 0.1 * torch.rand(count, 4) - 0.05


def push(states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """The states 20 ms later, and which have failed. A cart of 1 kg has a pole of 0.1 kg, 1 m."""
    _, speed, angle, spin = states.numpy().T
    sin, cos = np.sin(angle), np.cos(angle)
    drive = (20 * actions.numpy() - 10 + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * drive) / (2 / 3 - 0.05 * cos**2 / 1.1)
    rates = np.stack([speed, drive - 0.05 * turn * cos / 1.1, spin, turn], 1, dtype=np.float32)
    after = states + 0.02 * torch.from_numpy(rates)
    return after, (after[:, 0].abs() > 2.4) | (after[:, 2].abs() > math.radians(12))


def greedy_return(policy: nn.Module) -> float:
    states, alive, total = new_states(100), torch.ones(100, dtype=torch.bool), 0
    for _ in range(EPISODE):
        total += int(alive.sum())
        states, failed = push(states, policy(states).argmax(1))
        alive &= ~failed
    return total / len(states)


class Carts:
    """Episodes that run side by side. Each starts again when it ends."""

    def __init__(self, count: int) -> None:
        self.states, self.ages = new_states(count), torch.zeros(count)

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The states that the actions led to, which have failed, and which have ended at all."""
        after, failed = push(self.states, actions)
        ended = failed | (self.ages + 1 >= EPISODE)
        self.states = torch.where(ended[:, None], new_states(len(after)), after)
        self.ages = (self.ages + 1) * ~ended
        return after, failed, ended


class Dqn(Job):
    """Double DQN with the Huber loss, a replay memory, and a target network that is copied over."""

    batches = 4000
    metric = RETURN
    max_grad_norm = 10.0
    CARTS, COPY_EVERY = 8, 50

    def __init__(self) -> None:
        super().__init__()
        self.values = mlp(4, 64, 64, 2)
        self.target = copy.deepcopy(self.values).requires_grad_(False)
        self.period = nn.Buffer(torch.tensor(0))
        self.carts = Carts(self.CARTS)
        self.memory, self.stored = torch.zeros(40_000, 10), 0
        for _ in range(125):
            self.explore(1)
        optimizer = torch.optim.Adam(self.values.parameters(), lr=2e-3)
        self.optimizers, self.schedulers = [optimizer], [LinearLR(optimizer, 1, 0.05, self.batches)]

    @torch.no_grad()
    def explore(self, epsilon: float) -> None:
        states, at_random = self.carts.states, torch.rand(self.CARTS) < epsilon
        actions = torch.randint(2, (self.CARTS,)).where(at_random, self.values(states).argmax(1))
        after, failed, _ = self.carts.step(actions)
        place = self.stored % len(self.memory)
        self.memory[place : place + self.CARTS] = torch.column_stack(
            [states, after, actions, failed]
        )
        self.stored += self.CARTS

    def loss(self, batch: int) -> Tensor:
        # Not a test of the remainder: the first batch of a period may have been excluded.
        if self.period != batch // self.COPY_EVERY:
            self.period.fill_(batch // self.COPY_EVERY)
            self.target.load_state_dict(self.values.state_dict())
        self.explore(max(0.05, 1 - 4 * batch / self.batches))
        rows = self.memory[torch.randint(min(self.stored, len(self.memory)), (64,))]
        states, after, actions, failed = rows.split([4, 4, 1, 1], 1)
        with torch.no_grad():
            best = self.values(after).argmax(1, keepdim=True)
            targets = 1 + 0.99 * (1 - failed) * self.target(after).gather(1, best)
        return functional.huber_loss(self.values(states).gather(1, actions.long()), targets)

    def quality(self) -> float:
        return greedy_return(self.values)


class Ppo(Job):
    """Clipped PPO with GAE. Each rollout serves 8 epochs of 4 batches."""

    batches = 3200
    metric = RETURN
    max_grad_norm = 0.5
    CARTS, HORIZON, EPOCHS, PARTS = 16, 32, 8, 4
    DISCOUNT, TRACE = 0.98, 0.9

    def __init__(self) -> None:
        super().__init__()
        self.actor = mlp(4, 64, 64, 2, activation=nn.Tanh)
        self.critic = mlp(4, 64, 64, 1, activation=nn.Tanh)
        self.carts = Carts(self.CARTS)
        self.rollout, self.rollout_index, self.last_batch = torch.empty(0), -1, -1
        optimizer = torch.optim.Adam(self.parameters(), lr=1e-3, eps=1e-5)
        self.optimizers, self.schedulers = [optimizer], [LinearLR(optimizer, 1, 0, self.batches)]

    @torch.no_grad()
    def collect(self) -> Tensor:
        """The batches of all epochs. A row is a state, action, log-chance, advantage and return."""
        moves = []
        for _ in range(self.HORIZON):
            before = self.carts.states
            chosen = self.actor(before).softmax(1).multinomial(1)
            moves.append((before, chosen, *self.carts.step(chosen[:, 0])))
        states, actions, after, failed, ended = map(torch.stack, zip(*moves, strict=True))
        values = self.critic(states)
        advantages = 1 + self.DISCOUNT * ~failed[..., None] * self.critic(after) - values
        for time in reversed(range(self.HORIZON - 1)):
            advantages[time] += (
                self.DISCOUNT * self.TRACE * ~ended[time, :, None] * advantages[time + 1]
            )
        log_chances = self.actor(states).log_softmax(2).gather(2, actions)
        rows = torch.cat([states, actions, log_chances, advantages, advantages + values], 2)
        order = torch.cat([torch.randperm(self.CARTS * self.HORIZON) for _ in range(self.EPOCHS)])
        return rows.flatten(0, 1)[order.view(self.EPOCHS * self.PARTS, -1)]

    def loss(self, batch: int) -> Tensor:
        index, part = divmod(batch, self.EPOCHS * self.PARTS)
        # After a rollback, the rollout in hand is that of a policy which no longer exists.
        if index != self.rollout_index or batch <= self.last_batch:
            self.rollout = self.collect()
        self.rollout_index, self.last_batch = index, batch
        states, actions, before, advantages, returns = self.rollout[part].split([4, 1, 1, 1, 1], 1)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        log_chances = self.actor(states).log_softmax(1)
        ratio = (log_chances.gather(1, actions.long()) - before).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        entropy = -torch.sum(log_chances.exp() * log_chances, 1).mean()
        return 0.5 * functional.mse_loss(self.critic(states), returns) - gain - 0.01 * entropy

    def quality(self) -> float:
        return greedy_return(self.actor)
