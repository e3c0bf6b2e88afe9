"""A Ray Tune sweep over the learning rate. It needs `pip install "ray[tune]"`.

Each trial is an inline run on one CPU, so that Tune alone decides what runs where.
"""

from pathlib import Path

from ray import tune

import repertory

RUNS = Path("runs").absolute()


def trial(choice):
    context = tune.get_context()
    folder = RUNS / context.get_experiment_name() / f"lr-{choice['lr']:g}"
    repertory.train(
        "pendulum-sac",
        algo={"lr": choice["lr"], "hidden": (64, 64)},
        run={"dir": folder, "inline": True, "env_steps": 30_000},
        learner={"device": "cpu"},  # With `auto`, every trial would take the first GPU.
        on_evaluation=lambda report: tune.report({"return": report.mean_return}),
        quiet=True,
    )


if __name__ == "__main__":
    results = tune.Tuner(
        trial,
        param_space={"lr": tune.grid_search([1e-5, 3e-3])},
        tune_config=tune.TuneConfig(metric="return", mode="max"),
        run_config=tune.RunConfig(storage_path=str(RUNS), verbose=0),
    ).fit()
    print("best:", results.get_best_result().config)
