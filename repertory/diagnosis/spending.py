"""The checks on where a run's budget goes."""

from repertory.diagnosis.case import Case, Finding
from repertory.diagnosis.history import OFFLINE_UPDATE_STEPS
from repertory.store.journal import OFFLINE_UPDATES

# Shares of time are judged once a run has settled.
SETTLED_S = 15


def long_warmup(case: Case) -> Finding | None:
    steps = case.now["env_steps"] if case.has_spent_budget else case["run.env_steps"]
    rows = case["replay.warmup_rows"]
    if not steps or rows is None:
        return None
    # A run may have cut its warm-up short, or have been given transitions.
    began = [each for each in case.history.progress if each["updates"]]
    is_long = rows > steps / 2 and not (began and began[0]["env_steps"] < min(rows, steps / 2))
    if not is_long or case.has_reached_mark:
        return None
    if case.has_spent_budget and not case.updates:
        title = "No update was made"
        evidence = f"the replay buffer held {case.now['replay_size']:,.0f} transitions"
    else:
        title, evidence = "The warm-up eats the budget", f"the run has {steps:,.0f} env steps"
    evidence += f", and replay.warmup_rows is {rows:,}"
    remedy = f"a larger budget, or replay.warmup_rows={max(1, int(steps) // 10)}"
    return Finding("long_warmup", title, evidence, "nothing is learned until then", remedy)


def few_updates(case: Case) -> Finding | None:
    steps, band = case.now["env_steps"], case["pacing.samples_per_insert"]
    earning = steps - (case["replay.warmup_rows"] or 0)
    is_due = case.has_spent_budget or (case.now["wall_s"] > SETTLED_S and earning > steps / 2)
    sampled = case.updates * (case["algo.batch_size"] or 0)
    if not is_due or case.has_learned or sampled >= earning / 2 or long_warmup(case):
        return None
    ratio = ",".join(f"{each:g}" for each in band) if band else "null"
    return Finding(
        "few_updates",
        "There are too few updates" if case.updates else "No update was made",
        f"{case.updates:,.0f} updates have sampled {sampled:,.0f} of {steps:,.0f} transitions",
        f"a pacing.samples_per_insert of {ratio} leaves too few for an algo.batch_size of "
        f"{case['algo.batch_size']:,}",
        "pacing.samples_per_insert=16,256",
    )


def costly_evaluation(case: Case) -> Finding | None:
    own, training = case.history.evaluation_steps, case.now["env_steps"]
    training += OFFLINE_UPDATE_STEPS * case.now.get(
        OFFLINE_UPDATES, 0 if training else case.updates
    )
    has_a_cost = case["run.inline"] or case.lately("wait_share_learner_cpu") > 0.1
    if not has_a_cost or own < 2 * training or case.now["wall_s"] < SETTLED_S / 3:
        return None
    if len(case.scores) < 3 and own < 10 * training:  # The first and the last are always made.
        return None
    every = case["eval.every_env_steps"]
    return Finding(
        "costly_evaluation",
        "Evaluation eats the budget",
        f"it has taken {own:,.0f} env steps, and training {training:,.0f}",
        "it is too frequent, or has too many episodes",
        "eval.every_env_steps=null"
        if every
        else f"eval.episodes={-(-case['eval.episodes'] // 10)}",
    )


def wrong_bottleneck(case: Case) -> Finding | None:
    """In a sound run the learner is busy, and a few actors may wait for it."""
    if case.now["wall_s"] < SETTLED_S or not case.updates:
        return None
    actors = round(case.lately("actors"))
    roles = "actor", "learner"
    waits = {
        "shards": max(case.lately(f"wait_share_{role}_replay") for role in roles),
        "cores": case.lately("wait_share_learner_cpu"),
        "actors": case.lately("wait_share_learner_pacing"),
    }
    # An inline run takes turns, so there the learner waits in any case, and evaluations come on
    # top.
    if case["run.inline"]:
        waits["actors"] /= max(waits["actors"] + case.lately("wait_share_actor_pacing"), 1e-9)
    least = {"shards": 0.5, "cores": 0.5, "actors": 0.9 if case["run.inline"] else 0.75}
    if not (what := next((key for key, share in waits.items() if share > least[key]), None)):
        return None
    is_fixed = case["actors.count"] != "auto" and case["env.id"] != "remote"
    more = "--actors auto" + " without --inline" * bool(case["run.inline"])
    cause, remedy = {
        "shards": (
            "they cannot pass the transitions",
            f"replay.shards={2 * case['replay.shards']}",
        ),
        "cores": (f"it shares them with {actors} actors, or with other programs", "fewer actors"),
        "actors": (
            "the environment is slow for so few actors" if actors else "there is no actor",
            more if is_fixed else "more cores, or a higher pacing.samples_per_insert",
        ),
    }[what]
    evidence = f"it has lately waited for the {what} {waits[what]:.0%} of the time"
    return Finding("wrong_bottleneck", "The learner is held up", evidence, cause, remedy)
