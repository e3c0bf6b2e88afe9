"""What the manual promises to someone who adds an algorithm, in the registry or as their own."""

import logging
import re

import numpy as np
import onnxruntime
import pytest
import torch

import repertory
from repertory import algorithms as rl
from repertory.learner.algorithm import Algorithm, Outcome
from repertory.learner.algorithms import ALGORITHMS, Entry
from repertory.learner.networks import DeterministicPolicy
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.trainable import Trainable
from repertory.protos.support.settings import Share
from repertory.store.checkpoints import latest_checkpoint
from repertory.store.journal import read_journal
from tests.plans import plan_for
from tests.system.support import ROOT, train_inline


class HoldSettings(AlgorithmSettings):
    level: Share = 0.0


class Hold(Algorithm):
    """Learns to give one action, whatever it sees."""

    Settings = HoldSettings
    Policy = DeterministicPolicy
    actions = "continuous"

    def __init__(self, settings, context):
        self.level = settings.level
        network = DeterministicPolicy(context.spec, settings)
        self.policy = Trainable(network, settings, settings.lr, context.device)

    def update(self, batch, due):
        errors = (self.policy(batch.obs).tanh() - self.level).square().sum(1)
        self.policy.minimize(errors.mean())
        return Outcome(errors, {"policy_loss": errors.mean()})


def test_one_class_and_one_registry_line_train_resume_and_load(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(ALGORITHMS, "hold", Entry(Hold, {"algo": {"lr": 0.02}}))
    sections = {"env": {"id": "Pendulum-v1"}, "algo": {"name": "hold", "level": 0.5}}
    first = train_inline(tmp_path, pacing={"samples_per_insert": 8}, **sections)
    resumed = repertory.train(run={"dir": tmp_path, "resume": True, "env_steps": 2048}, quiet=True)
    assert resumed.updates > first.updates > 0
    assert "eagerly" not in caplog.text
    torque = repertory.load_policy(tmp_path).act(np.float32([0.6, 0.8, 1]))
    assert torque == pytest.approx([1], abs=0.1)


def test_a_class_named_by_reference_trains_resumes_values_and_exports(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    algo = {"name": "examples.tqc:TQC", "quantiles": 5, "dropped": 1}
    first = train_inline(tmp_path, env={"id": "Pendulum-v1"}, algo=algo)
    assert "Updates run as kernels compiled" in caplog.text
    resume = {"dir": tmp_path, "resume": True, "env_steps": 2048}
    with pytest.raises(repertory.InputError, match=r"algo\.quantiles cannot change on resume"):
        repertory.train(run=resume, algo={"quantiles": 7})
    assert repertory.train(run=resume, quiet=True).updates > first.updates > 0
    policy, obs = repertory.load_policy(tmp_path), np.float32([0.6, 0.8, 1])
    assert np.isfinite(policy.q(obs, policy.act(obs)))
    repertory.export_onnx(policy, tmp_path / "tqc.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "tqc.onnx").run(None, {"obs": obs[None]})
    assert exported[0] == pytest.approx(policy.act(obs), abs=1e-5)


def test_the_example_is_short_and_uses_only_public_names():
    text = (ROOT / "examples/tqc.py").read_text()
    assert len(text.splitlines()) < 100
    assert set(re.findall(r"^(?:from|import) (\w+)", text, re.M)) == {
        "typing",
        "torch",
        "repertory",
    }
    assert set(re.findall(r"\brl\.(\w+)", text)) <= set(rl.__all__)


class CountingSettings(rl.SACSettings):
    batch_size: rl.Count = 48


class Counting(rl.SAC):
    """SAC, with state of its own in a bare tensor, and a network inside a list."""

    Settings = CountingSettings

    def __init__(self, settings, context):
        super().__init__(settings, context)
        self.count = torch.zeros((), device=context.device)
        self.ceiling = torch.full((), torch.inf, device=context.device)
        self.slow = [rl.Follower(self.critic, 0.001)]

    def update(self, batch, due):
        self.count += 1
        self.slow[0].follow()
        errors, metrics = super().update(batch, due)
        return rl.Outcome(errors, metrics | {"count": self.count.clone()})


def test_a_subclass_gets_its_parents_defaults_except_those_that_it_declares():
    own, parent = (plan_for(env="Pendulum-v1", algo=a) for a in (Counting, "sac"))
    assert own.algo.name == "tests.product.test_extending:Counting"
    assert own.algo.batch_size == 48 != parent.algo.batch_size
    # Its own code may read the discount, or place values in the task's units.
    assert (own.algo.gamma, own.algo.center_rewards) == (0.99, False)
    rest = {"exclude": {"name", "batch_size", "gamma", "center_rewards"}}
    assert own.algo.model_dump(**rest) == parent.algo.model_dump(**rest)


def test_all_of_an_algorithms_state_survives_a_resume_and_its_figures_are_logged(tmp_path):
    train_inline(tmp_path, algo={"name": Counting})
    result = repertory.train(run={"dir": tmp_path, "resume": True, "env_steps": 2048}, quiet=True)
    assert read_journal(tmp_path / "metrics.jsonl")[-1]["count"] == result.updates
    assert any(
        name.startswith("slow.0.") for name in latest_checkpoint(tmp_path / "checkpoints").learner
    )


class Shapeless(Hold):
    actions = "both"


class Unfinished(Algorithm):
    def __init__(self, settings, context):
        pass


@pytest.mark.parametrize(
    ("algo", "words"),
    [
        ("nowhere:TQC", "cannot import 'nowhere'"),
        ("examples.tqc:TQCSettings", "not a subclass of repertory.algorithms.Algorithm"),
        (Shapeless, "needs a class attribute actions"),
        (Unfinished, "lacks the method update"),
        ({"name": "examples.tqc:TQC", "quantile": 3}, "The nearest is algo.quantiles"),
    ],
)
def test_what_cannot_be_an_algorithm_is_refused_by_name(algo, words):
    with pytest.raises(repertory.InputError, match=words):
        repertory.Config(env="Pendulum-v1", algo=algo)
