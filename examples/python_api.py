"""Trains from a script, stops from a callback, then plots, exports and uses the policy.

It needs the `plot` and `onnx` extras.
"""

import gymnasium as gym

import repertory
from repertory.settings import TD3, Env, Run


def good_enough(report: repertory.EvaluationReport) -> bool:
    print(f"{report.env_steps:>7,} env steps: {report.mean_return:7.1f}")
    return report.mean_return > -200


config = repertory.Config(
    env=Env(id="Pendulum-v1"),
    algo=TD3(hidden=(64, 64)),
    # Without `inline`, the same config runs on Ray.
    run=Run(env_steps=100_000, inline=True),
)
result = repertory.train(config, on_evaluation=good_enough, quiet=True)
print(f"{result.status}, with a best evaluation of {result.curves.evaluations.returns.max():.1f}")
repertory.plot(result.run_dir).savefig(result.run_dir / "returns.png")

policy = repertory.load_policy(result.run_dir)
repertory.export_onnx(policy, result.run_dir / "policy.onnx")
obs, _ = gym.make("Pendulum-v1").reset(seed=0)
print("first action:", policy.act(obs))
