"""The algorithms again, as their papers give them, sharing no code with the learner.

Each network is a list of plain tensors with `backward()` and a stock Adam, in float64.
"""

import math

import torch
from torch.distributions import Normal, TanhTransform, TransformedDistribution


class Net:
    def __init__(self, state, prefix, member=None):
        self.names = sorted(n for n in state if n.startswith(prefix + ".") and ".layers." in n)
        self.member = member
        self.p = {n.split(".layers.")[1]: self.pick(state[n]).requires_grad_() for n in self.names}
        self.depth = sum(name.endswith(".weight") for name in self.p)
        self.noise, self.layer_norm = {}, False

    def pick(self, array):
        tensor = torch.tensor(array, dtype=torch.float64)
        return tensor if self.member is None else tensor[self.member].T.clone()

    def __call__(self, *inputs):
        x = torch.cat(inputs, 1)
        for i in range(self.depth):
            weight, bias = self.p[f"{i}.weight"], self.p[f"{i}.bias"].flatten()
            if self.noise:
                into, out_of = self.noise[i]
                weight = weight + self.p[f"{i}.weight_sigma"] * out_of[:, None] * into[None]
                bias = bias + self.p[f"{i}.bias_sigma"] * out_of
            x = x @ weight.T + bias
            if self.layer_norm and i < self.depth - 1:
                centred = x - x.mean(1, keepdim=True)
                x = centred / ((centred**2).mean(1, keepdim=True) + 1e-5).sqrt()
            x = x.clamp(min=0) if i < self.depth - 1 else x
        return x

    def track(self, source, tau):
        for name, tensor in self.p.items():
            tensor.data = (1 - tau) * tensor.data + tau * source.p[name].data

    def pairs(self, state):
        return [
            (n, self.pick(state[n]), self.p[n.split(".layers.")[1]].detach()) for n in self.names
        ]


class Adam:
    def __init__(self, tensors, lr, clip=None):
        self.tensors, self.clip = tensors, clip
        self.optimizer = torch.optim.Adam(tensors, lr)

    def descend(self, loss):
        self.optimizer.zero_grad()
        loss.backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.tensors, self.clip)
        self.optimizer.step()


def distance(error, kind):
    return (
        error**2 if kind == "mse" else torch.where(error.abs() < 1, error**2 / 2, error.abs() - 0.5)
    )


def categorical_target(probabilities, reward, discount, atoms):
    """Algorithm 1 of Bellemare et al., one atom at a time."""
    target, spacing = torch.zeros_like(probabilities), float(atoms[1] - atoms[0])
    for row in range(len(reward)):
        for j, atom in enumerate(atoms):
            value = min(max(reward[row] + discount[row] * atom, atoms[0]), atoms[-1])
            b = min(float(value - atoms[0]) / spacing, len(atoms) - 1)
            lower, upper = math.floor(b), math.ceil(b)
            target[row, lower] += probabilities[row, j] * (1 if lower == upper else upper - b)
            target[row, upper] += probabilities[row, j] * (b - lower)
    return target


class Reference:
    def __init__(self, state, settings, generator, members=0):
        self.s, self.generator, self.count = settings, generator, 0
        self.policy, self.target_policy = Net(state, "policy"), Net(state, "target_policy")
        self.critics = [Net(state, "critic", m) for m in range(members)]
        self.target_critics = [Net(state, "target_critic", m) for m in range(members)]
        for critic in self.critics + self.target_critics:
            critic.layer_norm = settings.critic_layer_norm
        self.nets = [self.policy, self.target_policy, *self.critics, *self.target_critics]
        self.policy_adam = Adam(list(self.policy.p.values()), settings.lr, settings.max_grad_norm)
        if members:
            tensors = [tensor for critic in self.critics for tensor in critic.p.values()]
            self.critic_adam = Adam(tensors, settings.critic_lr, settings.max_grad_norm)
        if getattr(settings, "atoms", 0):
            self.atoms = torch.linspace(settings.v_min, settings.v_max, settings.atoms).double()

    def normal(self, *shape):
        return torch.empty(shape).normal_(generator=self.generator).double()

    def move_targets(self):
        for target, net in zip(
            [self.target_policy, *self.target_critics], [self.policy, *self.critics], strict=True
        ):
            target.track(net, self.s.tau)

    def expectation(self, outputs):
        return (outputs.softmax(-1) * self.atoms).sum(-1) if self.s.atoms else outputs[..., 0]

    def lower_target(self, s2, a2):
        first, second = (q(s2, a2) for q in self.target_critics)
        is_first = self.expectation(first) <= self.expectation(second)
        return torch.stack(
            [x if pick else y for x, y, pick in zip(first, second, is_first, strict=True)]
        )

    def bellman_loss(self, outputs, next_outputs, r, d):
        if not self.s.atoms:
            return distance(outputs[:, 0] - (r + d * next_outputs[:, 0].detach()), self.s.loss)
        target = categorical_target(next_outputs.detach().softmax(1), r, d, self.atoms)
        return -(target * outputs.softmax(1).log()).sum(1)


class TD3(Reference):
    def __init__(self, *args):
        super().__init__(*args, members=2)

    def update(self, s, a, r, d, s2, w):
        self.count += 1
        c = self.s.target_noise_clip
        noise = (self.s.target_noise * self.normal(*a.shape)).clamp(-c, c)
        a2 = (self.target_policy(s2).tanh() + noise).clamp(-1, 1)
        lower = self.lower_target(s2, a2)
        losses = sum(self.bellman_loss(q(s, a), lower, r, d) for q in self.critics)
        self.critic_adam.descend((w * losses).mean())
        if self.count % self.s.policy_period == 0:
            u = self.policy(s)
            penalty = self.s.saturation_penalty * (u**2).mean()
            self.policy_adam.descend(
                -self.expectation(self.critics[0](s, u.tanh())).mean() + penalty
            )
            self.move_targets()
        return losses


class DDPG(Reference):
    def __init__(self, *args):
        super().__init__(*args, members=1)

    def update(self, s, a, r, d, s2, w):
        (critic,), (target,) = self.critics, self.target_critics
        losses = self.bellman_loss(critic(s, a), target(s2, self.target_policy(s2).tanh()), r, d)
        self.critic_adam.descend((w * losses).mean())
        u = self.policy(s)
        penalty = self.s.saturation_penalty * (u**2).mean()
        self.policy_adam.descend(-self.expectation(critic(s, u.tanh())).mean() + penalty)
        self.move_targets()
        return losses


class SAC(Reference):
    def __init__(self, *args):
        super().__init__(*args, members=2)
        self.log_alpha = torch.tensor(
            math.log(self.s.temperature), dtype=torch.float64
        ).requires_grad_()
        self.alpha_adam = Adam([self.log_alpha], self.s.temperature_lr)

    def sample(self, policy, s):
        outputs = policy(s)
        mean, std = outputs[:, :3], outputs[:, 3:].clamp(-20, 2).exp()
        squash = TanhTransform(cache_size=1)
        action = squash(mean + std * self.normal(*mean.shape))
        return action, TransformedDistribution(Normal(mean, std), squash).log_prob(action).sum(1)

    def update(self, s, a, r, d, s2, w):
        alpha = self.log_alpha.exp().item()
        a2, log_p2 = self.sample(self.target_policy if self.s.target_policy else self.policy, s2)
        lower, soft_r = self.lower_target(s2, a2), r - d * alpha * log_p2.detach()
        losses = sum(self.bellman_loss(q(s, a), lower, soft_r, d) for q in self.critics)
        self.critic_adam.descend((w * losses).mean())
        self.count += 1
        if self.count % self.s.policy_period:
            return losses
        a1, log_p = self.sample(self.policy, s)
        judges = self.target_critics if self.s.policy_through_target else self.critics
        self.policy_adam.descend(
            (alpha * log_p - torch.min(*[self.expectation(q(s, a1)) for q in judges])).mean()
        )
        if self.s.learn_temperature:
            self.alpha_adam.descend(-(self.log_alpha * (log_p.detach() - 3)).mean())
        self.move_targets()
        return losses


class DQN(Reference):
    def q(self, net, s):
        outputs = net(s).reshape(len(s), -1, self.s.atoms or 1)
        if not self.s.dueling:
            return outputs
        return outputs[:, :1] + outputs[:, 1:] - outputs[:, 1:].mean(1, keepdim=True)

    def update(self, s, a, r, d, s2, w):
        self.count += 1
        for net in (self.policy, self.target_policy) if self.s.noisy else ():
            for i in range(net.depth):
                draws = [self.normal(size) for size in reversed(net.p[f"{i}.weight"].shape)]
                net.noise[i] = [x.sign() * x.abs().sqrt() for x in draws]
        rows = torch.arange(len(s))
        chooser = self.policy if self.s.double else self.target_policy
        a2 = self.expectation(self.q(chooser, s2)).argmax(1)
        outputs, next_outputs = self.q(self.policy, s), self.q(self.target_policy, s2)
        losses = self.bellman_loss(outputs[rows, a.long()], next_outputs[rows, a2], r, d)
        self.policy_adam.descend((w * losses).mean())
        if self.count % self.s.target_period == 0:
            self.move_targets()
        return losses


class MunchausenDQN(DQN):
    """Equation 2 of Vieillard et al."""

    def update(self, s, a, r, d, s2, w):
        self.count += 1
        rows, t = torch.arange(len(s)), self.s.munchausen_temperature
        q, q2 = (self.target_policy(x).detach() for x in (s, s2))
        log_pi, log_pi2 = (q / t).log_softmax(1), (q2 / t).log_softmax(1)
        bonus = self.s.munchausen * (t * log_pi[rows, a.long()]).clamp(-1, 0)
        y = r + bonus + d * (log_pi2.exp() * (q2 - t * log_pi2)).sum(1)
        losses = distance(self.policy(s)[rows, a.long()] - y, self.s.loss)
        self.policy_adam.descend((w * losses).mean())
        if self.count % self.s.target_period == 0:
            self.move_targets()
        return losses
