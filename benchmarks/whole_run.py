"""Updates per second of a whole SAC run on HalfCheetah-v5 (2×256, batch 256, 16 environments),
against the same learner alone and against RLlib, where that is installed."""

import os
import signal
import statistics
import time
from functools import partial
from importlib.util import find_spec

import torch

from benchmarks.report import report, scratch_run
from benchmarks.runs import LiveRun
from repertory.learner.tuning.trials import Trial, make_learner, train

ARGUMENTS = (
    "--env HalfCheetah-v5 --algo sac --actors 1 --time-limit 600 --set actors.envs=16 "
    "--set algo.hidden=256,256 --set pacing.samples_per_insert=16 --set replay.save=false "
    "--set run.defaults=plain"
)
ROUNDS, ROUND_S, ALONE_UPDATES, RLLIB_S = 7, 5.0, 200, 20.0


def our_rates() -> tuple[float, float]:
    """They take turns, so that drift hits both alike. A stopped driver gives no orders."""
    alone, rounds = partial(train, make_learner(Trial(), "cpu")), []
    alone(ALONE_UPDATES)
    with LiveRun(ARGUMENTS.split(), scratch_run("whole-run")) as run:
        run.until_learning()
        for _ in range(ROUNDS):
            time.sleep(1)
            before = run.status()
            time.sleep(ROUND_S)
            after = run.status()
            os.kill(run.process.pid, signal.SIGSTOP)
            time.sleep(0.6)
            started = time.perf_counter()
            alone(ALONE_UPDATES)
            alone_rate = ALONE_UPDATES / (time.perf_counter() - started)
            os.kill(run.process.pid, signal.SIGCONT)
            updates, seconds = (after[key] - before[key] for key in ("updates", "wall_s"))
            rounds.append((updates / seconds, alone_rate))
        run.stop()
    whole, by_itself = map(statistics.median, zip(*rounds, strict=True))
    return whole, by_itself


def rllib_rate(threads: int) -> float:
    """Uniform replay and a local learner, which are its quickest, at our ratio of 16."""
    from ray.rllib.algorithms.sac import SACConfig

    algorithm = (
        SACConfig()
        .environment("HalfCheetah-v5")
        .env_runners(num_env_runners=1, num_envs_per_env_runner=16, rollout_fragment_length=16)
        .training(
            train_batch_size_per_learner=256,
            training_intensity=16,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 1_000_000},
            num_steps_sampled_before_learning_starts=1000,
        )
        .build_algo()
    )
    torch.set_num_threads(threads)
    update, times = algorithm.learner_group.update, []

    def counted(*args: object, **kwargs: object) -> object:
        times.append(time.monotonic())
        return update(*args, **kwargs)

    algorithm.learner_group.update = counted
    try:
        while not times or times[-1] - times[0] < RLLIB_S:
            algorithm.train()
    finally:
        algorithm.stop()
    return (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    whole, alone = our_rates()
    row = {"whole run": whole, "learner alone": alone, "whole / alone": whole / alone}
    if find_spec("lz4"):  # RLlib's code comes with Ray, but its dependencies do not.
        import ray

        ray.init(address="local", include_dashboard=False, log_to_driver=False)
        peer = max(rllib_rate(threads) for threads in (1, 2))
        ray.shutdown()
        row |= {"RLlib": peer, "whole / RLlib": whole / peer}
    report("whole-run", [row])


if __name__ == "__main__":
    main()
