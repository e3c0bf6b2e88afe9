"""Algorithms and networks as users write them. `CASES` says why each runs eagerly, if it does."""

import collections
import functools
import itertools
import logging
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from repertory import algorithms as rl

FAST = None
CASES = {}
# The update at which a schedule first makes a difference.
LATE = 200
COUNT, GAIN, TOTAL = 0, 1.0, torch.zeros(())
logger = logging.getLogger(__name__)


def case(cause):
    def register(kind):
        CASES[kind.__name__] = cause
        return kind

    return register


class Shaped(rl.DQN):
    """Adds `bonus(batch)` to each reward, and reports it."""

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.build()

    def build(self):
        pass

    def update(self, batch, due):
        bonus = torch.zeros_like(batch.reward) + self.bonus(batch)
        errors, metrics = super().update(batch._replace(reward=batch.reward + bonus), due)
        return rl.Outcome(errors, metrics | {"bonus": bonus.mean()})


@case("CountsInAnAttribute.n changes")
class CountsInAnAttribute(Shaped):
    n = 0

    def bonus(self, batch):
        self.n += 1
        return float(self.n > LATE)


@case("CountsInTheClass.n changes")
class CountsInTheClass(Shaped):
    def build(self):
        type(self).n = 0

    def bonus(self, batch):
        type(self).n += 1
        return float(self.n > LATE)


@case("awkward.COUNT changes")
class CountsInAGlobal(Shaped):
    def build(self):
        globals()["COUNT"] = 0

    def bonus(self, batch):
        return float(next_count() > LATE)


def next_count():
    global COUNT
    COUNT += 1
    return COUNT


@case("n in CountsInAClosure.build.<locals>.bonus changes")
class CountsInAClosure(Shaped):
    def build(self):
        n = 0

        def bonus(batch):
            nonlocal n
            n += 1
            return float(n > LATE)

        self.bonus = bonus


@case("CountsInADefault.build.<locals>.bonus changes")
class CountsInADefault(Shaped):
    def build(self):
        def bonus(batch, calls=[0]):  # noqa: B006
            calls[0] += 1
            return float(calls[0] > LATE)

        self.bonus = bonus


@functools.cache
def shared_counter():
    return collections.Counter()


@case("shared_counter.*changes")
class CountsBehindACache(Shaped):
    def build(self):
        shared_counter.cache_clear()

    def bonus(self, batch):
        shared_counter()["updates"] += 1
        return float(shared_counter()["updates"] > LATE)


@case("steps is of the type count")
class CountsWithAnIterator(Shaped):
    def build(self):
        self.steps = itertools.count()

    def bonus(self, batch):
        return float(next(self.steps) > LATE)


@dataclass(slots=True)
class Schedule:
    n: int = 0


@case("parts.* changes")
class CountsDeepInside(Shaped):
    def build(self):
        self.parts = {"all": [({"schedule": [*range(99), Schedule()]},)]}

    def bonus(self, batch):
        (schedule := self.parts["all"][0][0]["schedule"][-1]).n += 1
        return float(schedule.n > LATE)


@case("counts changes")
class CountsInNumpy(Shaped):
    def build(self):
        self.counts = np.zeros(500)

    def bonus(self, batch):
        self.counts[-1] += 1
        return float(self.counts[-1] > LATE)


@case(FAST)
class CountsInATensor(Shaped):
    def build(self):
        self.n = torch.zeros(())

    def bonus(self, batch):
        return (self.n.add_(1) > LATE).float()


@case(FAST)
class CountsInAGlobalTensor(Shaped):
    def build(self):
        TOTAL.zero_()

    def bonus(self, batch):
        return TOTAL.add_(1) / LATE


@case("RebindsATensor.n is replaced")
class RebindsATensor(CountsInATensor):
    def bonus(self, batch):
        self.n = self.n + 1
        return self.n / LATE


@case("Swaps.(old|new) is replaced")
class Swaps(Shaped):
    def build(self):
        self.old, self.new = torch.zeros(()), torch.ones(())

    def bonus(self, batch):
        self.old, self.new = self.new, self.old
        return self.new


@case("last is replaced")
class ReadsWhatAnotherUpdateLeft(Shaped):
    def build(self):
        self.last = torch.zeros(())

    def update(self, batch, due):
        if due.targets:
            return super().update(batch, due)
        self.last = batch.reward.mean()
        return rl.DQN.update(self, batch, due)

    def bonus(self, batch):
        return self.last


@case(FAST)
class KeepsItsLastRewards(Shaped):
    def bonus(self, batch):
        self.last_rewards = batch.reward * 2
        return 0


@case("history changes")
class GrowsAList(Shaped):
    def build(self):
        self.history = []

    def bonus(self, batch):
        self.history.append(batch.reward.mean())
        return self.history[-LATE] if len(self.history) > LATE else 0


@case(r"random.random\(\)")
class DrawsFromRandom(Shaped):
    def bonus(self, batch):
        return 50.0 * (random.random() < 0.02)


@case("random.* changes")
class DrawsFromNumpy(Shaped):
    def bonus(self, batch):
        return 50.0 * (np.random.rand() < 0.02)  # noqa: NPY002


@case("rng changes")
class DrawsFromItsOwnNumpyGenerator(Shaped):
    def build(self):
        self.rng = np.random.default_rng(0)

    def bonus(self, batch):
        return 50.0 * (self.rng.random() < 0.02)


@case(FAST)
class DrawsFromTorch(Shaped):
    def build(self):
        self.generator = torch.Generator().manual_seed(0)

    def bonus(self, batch):
        return torch.randn((), generator=self.generator) + torch.rand_like(batch.reward)


@case(r"manual_seed\(\)")
class SeedsTorch(DrawsFromTorch):
    def bonus(self, batch):
        self.generator.manual_seed(1)
        return super().bonus(batch)


@case("not the same each time")
class MakesAGenerator(Shaped):
    def bonus(self, batch):
        return torch.randn((), generator=torch.Generator())


@case(r"time.time\(\)")
class ReadsTheClock(Shaped):
    def bonus(self, batch):
        return float(time.time() > 0)


@case(r"print\(\)")
class Prints(Shaped):
    def bonus(self, batch):
        print(end="")
        return 0


@case("waits for the values")
class BranchesOnATensor(CountsInATensor):
    def bonus(self, batch):
        return 1.0 if self.n.add_(1) > LATE else 0.0


@case(r"tolist\(\)")
class ListsATensor(CountsInATensor):
    def bonus(self, batch):
        return float(self.n.add_(1).tolist() > LATE)


@case(r"numpy\(\)")
class ComputesInNumpy(CountsInATensor):
    def bonus(self, batch):
        return float(np.greater(np.asarray(self.n.add_(1) + 0), LATE))


@case("seen shares its memory with a tensor")
class SharesMemoryWithNumpy(Shaped):
    def build(self):
        self.n, self.late = torch.zeros(()), torch.zeros(1)
        self.seen = self.late.numpy()

    def bonus(self, batch):
        self.late.copy_(self.n.add_(1) > LATE)
        return float(self.seen[0])


@case("shares its memory with NumPy")
class WritesIntoAnArray(CountsInATensor):
    def bonus(self, batch):
        torch.from_numpy(late := np.zeros(1)).copy_(self.n.add_(1) > LATE)
        return float(late[0])


@case(r"torch.tensor\(\) reads")
class BuildsALiteralFromTensors(CountsInATensor):
    def bonus(self, batch):
        return torch.tensor([(self.n.add_(1) > LATE).float()])


@case(FAST)
class SumsIntoALiteral(Shaped):
    def bonus(self, batch):
        total = torch.tensor(0.5)
        total += batch.reward.square().mean()
        return total


@case(FAST)
class UsesConstantsAndALogger(Shaped):
    def build(self):
        self.table = np.linspace(0, 1, 5, dtype=np.float32)

    def bonus(self, batch):
        logger.debug("an update")
        scale = float(os.environ.get("AWKWARD_SCALE", np.sqrt(2)))
        return batch.obs["vector"] @ torch.from_numpy(self.table) * scale * self.settings.lr


@case(FAST)
class Calibrates(Shaped):
    offset = 0.0

    def calibrate(self, reward, discount):
        self.offset = float(reward.mean())

    def bonus(self, batch):
        return -self.offset


@case(FAST)
class ClipsWeightsThroughData(rl.DQN):
    def update(self, batch, due):
        for parameter in self.policy.module.parameters():
            parameter.data = parameter.data.clamp(-0.3, 0.3)
        return super().update(batch, due)


@case("ResetsItsNetwork.n changes")
class ResetsItsNetwork(rl.DQN):
    n = 0

    def update(self, batch, due):
        self.n += 1
        if self.n == LATE:
            super().__init__(self.settings, self.context)
        return super().update(batch, due)


@case("waits for the values")
class HasItsOwnOptimizer(Shaped):
    def build(self):
        self.model = nn.Linear(5, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters())

    def bonus(self, batch):
        loss = self.model(batch.obs["vector"]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()


class Network(nn.Module):
    def __init__(self, shapes, outputs):
        super().__init__()
        self.layer = nn.Linear(*shapes["vector"], outputs)
        self.build(outputs)

    def build(self, width):
        pass

    def forward(self, obs):
        return self.finish(self.layer(obs["vector"]))

    def finish(self, x):
        return x.tanh()


@case(FAST)
class Ordinary(Network):
    def build(self, width):
        self.rest = nn.Sequential(nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1))
        self.norm, self.gru = nn.BatchNorm1d(width), nn.GRU(width, width)
        self.attention = nn.TransformerEncoderLayer(width, 2, 8, 0.0, batch_first=True)
        nn.utils.parametrizations.spectral_norm(self.layer)

    def finish(self, x):
        x = self.gru(self.norm(self.rest(x))[None])[0][0]
        return self.attention(x[:, None])[:, 0]


@case(FAST)
class KeepsItsFeatures(Network):
    def finish(self, x):
        self.features = x.tanh()
        return self.features


@case(FAST)
class HasALargeConstant(Network):
    def build(self, width):
        self.table = torch.linspace(0, 1, 2**19)

    def finish(self, x):
        return x + self.table[-x.shape[1] :]


@case(FAST)
class FillsACache(Network):
    def build(self, width):
        self.ramps = {}

    def finish(self, x):
        if len(x) not in self.ramps:
            self.ramps[len(x)] = torch.linspace(0, 1, len(x))[:, None]
        return x + self.ramps[len(x)]


@case(FAST)
class MovesABufferInPlace(Network):
    def build(self, width):
        self.register_buffer("centre", torch.zeros(width), persistent=False)

    def finish(self, x):
        return x - self.centre.lerp_(x.detach().mean(0), 0.01)


@case("RebindsABuffer.centre is replaced")
class RebindsABuffer(Network):
    def build(self, width):
        self.register_buffer("centre", torch.zeros(()))

    def finish(self, x):
        if self.training:
            self.centre = 0.99 * self.centre + 0.01 * x.detach().mean(0)
        return x - self.centre


@case("RebindsAnAttribute.(centre is replaced|gain changes)")
class RebindsAnAttribute(RebindsABuffer):
    def build(self, width):
        self.centre, self.gain = torch.zeros(width), 1.0

    def finish(self, x):
        self.gain *= 0.999 if self.training else 1
        return super().finish(x) * self.gain


@case(FAST)
class HasSteadyHooks(Network):
    def build(self, width):
        self.layer.register_forward_hook(lambda module, args, output: output * 2)
        self.layer.weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))


@case("calls.* changes")
class CountsInAForwardHook(Network):
    def build(self, width):
        calls = []
        self.layer.register_forward_hook(lambda m, a, y: calls.append(0) or y + (len(calls) > LATE))


@case("calls.* changes")
class CountsInAGradientHook(Network):
    def build(self, width):
        calls = []
        self.layer.bias.register_hook(lambda grad: calls.append(0) or grad * (len(calls) < LATE))


class Fading(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(context, x):
        return F.relu(x)

    @staticmethod
    def backward(context, grad):
        Fading.calls += 1
        return grad * (Fading.calls < LATE)


@case("Fading.calls changes")
class CountsInABackwardPass(Network):
    def build(self, width):
        Fading.calls = 0

    def finish(self, x):
        return Fading.apply(x)


@case(FAST)
class FollowsAGlobal(Network):
    """The test changes it from outside."""

    def finish(self, x):
        return x * GAIN
