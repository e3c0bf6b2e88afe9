"""How often `diagnose` names the true cause first in a broken run, and nothing in a sound one.

The runs are inline, two at a time.
"""

import argparse
import shlex
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import repertory
from benchmarks import runs
from benchmarks.report import report, scratch_run


def wrapped(name: str, kwargs: str = "") -> str:
    return (
        f"""--set 'env.wrappers=[{{id: "benchmarks.tasks.broken:{name}", kwargs: {{{kwargs}}}}}]'"""
    )


UNSTEADY = "--algo ddpg --set algo.critic_layer_norm=false --set algo.atoms=0 --set algo.tau=1"
BROKEN = [
    ("still_weights", "HalfCheetah-v5 --set algo.lr=1e-7"),
    ("still_weights", "CartPole-v1 --set algo.average_rate=1e-7"),
    ("still_inputs", f"Hopper-v5 {wrapped('Frozen')}"),
    ("no_reward", f"Reacher-v5 {wrapped('Paid', 'factor: 0')}"),
    ("no_reward", "MountainCar-v0 --set env.max_episode_steps=60"),
    ("ending_early", "Hopper-v5 --set env.kwargs.healthy_reward=-3"),
    ("ending_early", f"CartPole-v1 {wrapped('Paid', 'factor: -1')}"),
    ("runaway_values", f"Ant-v5 {UNSTEADY} --set algo.gamma=0.99 --set algo.n_step=1"),
    ("wrong_values", "Pendulum-v1 --algo d4pg --set algo.v_min=0 --set algo.v_max=10"),
    ("saturated", "Reacher-v5 --algo td3 --set algo.saturation_penalty=0 --set algo.lr=0.1"),
    ("long_warmup", "Hopper-v5 --env-steps 40000 --set replay.warmup_rows=36000"),
    ("costly_evaluation", "Pendulum-v1 --set eval.every_env_steps=500 --set eval.episodes=100"),
    ("wrong_bottleneck", f"Pendulum-v1 {wrapped('Slow')} --set eval.episodes=1"),
    ("no_better_than_random", f"LunarLander-v3 {wrapped('Scrambled')}"),
]
SOUND = [
    *("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5", "Swimmer-v5"),
    *("Reacher-v5", "Pusher-v5", "InvertedPendulum-v5", "InvertedDoublePendulum-v5"),
    *("Pendulum-v1", "CartPole-v1", "Acrobot-v1", "LunarLander-v3", "LunarLanderContinuous-v3"),
    *(f"dm_control/{task}" for task in ("cheetah-run", "walker-run", "cartpole-swingup")),
    *("dm_control/reacher-easy", "MinAtar/Breakout-v1"),
]


def measure(seconds: float, seed: int, numbered: tuple[int, tuple[str, str]]) -> dict[str, Any]:
    number, (cause, task) = numbered
    arguments = (
        f"--env {task} --inline --seed {seed} --time-limit {seconds} --set replay.save=false"
    )
    run_dir = scratch_run(f"diagnosis-{number}")
    with runs.LiveRun(shlex.split(arguments), run_dir, **runs.source_of()) as run:
        run.process.wait(seconds + 300)
    names = [each.name for each in repertory.diagnose(run_dir)]
    is_right = names[:1] == [cause] if cause else not names
    return {"task": task.split()[0], "cause": cause or "none", "found": names, "right": is_right}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=41)
    args = parser.parse_args()
    with ThreadPoolExecutor(2) as pool:
        cases = enumerate([*BROKEN, *(("", task) for task in SOUND)])
        report("diagnosis", list(pool.map(partial(measure, args.seconds, args.seed), cases)))
