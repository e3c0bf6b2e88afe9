"""The checks on learning: of the task, of the networks, and of the returns."""

from statistics import fmean

from repertory.diagnosis.case import Case, Finding, Sample

# Q must be this many times the largest possible return, for this many updates on end.
RUNAWAY_RATIO, RUNAWAY_UPDATES = 3, 1000
# A young policy is often saturated, and its score often dips. Either must last this long.
EVALUATIONS_ON_END, GROWN_UPDATES = 3, 10_000
TRAINED_UPDATES = 1000
SATURATED_SHARE, CLIPPED_SHARE = 0.95, 0.25
# At usual rates, the weights' relative change is over ten times this times the updates' root.
LEAST_DRIFT, ENOUGH_CHANGE = 0.002, 0.2
SHORTENED = 0.65
HIGHEST_SOUND_LR, LOWEST_SOUND_GAMMA = 0.01, 0.8


def diverged(case: Case) -> Finding | None:
    if "training diverged" not in str(case.reason):
        return None
    evidence = str(case.reason).partition("training diverged: ")[2].partition(". Try")[0]
    remedy = f"algo.lr={min(case['algo.lr'] / 10, 1e-3):.1g}, or algo.max_grad_norm=10"
    return Finding("diverged", "Training has diverged", evidence, "the steps are too large", remedy)


def still_inputs(case: Case) -> Finding | None:
    if case.now.get("obs_changes", 1):
        return None
    return Finding(
        "still_inputs",
        "The observation never changes",
        "in every transition sampled so far, the next observation is the same",
        "the environment's step does not update what it returns",
        "a look at its step, or another env.ignore if that drops the keys that do change",
    )


def no_reward(case: Case) -> Finding | None:
    history, recent = case.history, case.recent
    returns = [each["episode_return"] for each in history.episodes] + [s.mean for s in case.scores]
    is_level = len(set(returns)) == 1 and not any(
        r.get("episode_std_return") for r in history.episodes
    )
    is_flat = is_level and recent and not recent.success
    if not (case.has_had(GROWN_UPDATES) and (is_flat or case.now.get("largest_reward") == 0)):
        return None
    if any(returns) and not is_flat:
        return None
    seen = f"every episode has returned {returns[0]:,.4g}" if any(returns) else "every reward was 0"
    return Finding(
        "no_reward",
        "No reward has been found",
        f"in {case.now['env_steps']:,.0f} env steps, {seen}",
        "exploration never reaches what pays, or the environment pays nothing",
        "env.action_repeat=4, --demos, or an easier start through env.attributes",
    )


def still_weights(case: Case) -> Finding | None:
    changes = [each["weight_change"] for each in case.history.progress if "weight_change" in each]
    expected = min(LEAST_DRIFT * case.updates**0.5, ENOUGH_CHANGE)
    # Trained weights are larger, and have less far to go.
    expected /= 10 if case["run.init_from"] else 1
    if not changes or not case.has_had(2000) or max(changes) >= expected:
        return None
    if case.lately("clipped_mass") > CLIPPED_SHARE:  # All actions then look alike.
        return None
    if case.now.get("policy_grad_norm") == 0 and not case.lately("policy_grad_norm"):
        cause, remedy = "no gradient reaches the policy", "a look at algo.policy, or the default"
    elif (rate := case["algo.average_rate"]) * case.updates < 1:
        cause, remedy = f"an algo.average_rate of {rate:g} holds it back", "algo.average_rate=0.05"
    else:
        lr = case["algo.lr"]
        cause, remedy = f"an algo.lr of {lr:g} is too low", f"algo.lr={max(10 * lr, 1e-3):.1g}"
    evidence = f"in {case.updates:,.0f} updates, the policy's have changed by {max(changes):.2%}"
    return Finding("still_weights", "The weights do not move", evidence, cause, remedy)


def runaway_values(case: Case) -> Finding | None:
    since = case.updates - RUNAWAY_UPDATES
    records = [each for each in case.history.progress if each["updates"] >= since and "q" in each]
    is_far_out = (abs(r["q"]) > RUNAWAY_RATIO * r.get("q_bound", abs(r["q"])) for r in records)
    if since < 0 or not records or not all(is_far_out):
        return None
    q, bound = records[-1]["q"], records[-1]["q_bound"]
    evidence = f"Q is {q:,.4g}, and the rewards so far allow at most ±{bound:,.4g}"
    return Finding("runaway_values", "Values have run away", evidence, *_against_wrong_values(case))


def wrong_values(case: Case) -> Finding | None:
    """Q is of the replay buffer's states, and so differs somewhat in any run."""
    records = [each for each in case.history.progress if each.keys() >= {"realized_q", "q_bound"}]
    is_unlike = case["replay.hindsight"] or case["algo.standardize_rewards"]
    if is_unlike or not (records and case.has_had(GROWN_UPDATES)) or runaway_values(case):
        return None
    if case.has_learned and case.lately("clipped_mass") < CLIPPED_SHARE:
        return None
    records = records[-max(1, len(records) // 3) :]
    q, real = (fmean(each[key] for each in records) for key in ("q", "realized_q"))
    gap = abs(q - real) - records[-1]["q_bonus"]
    if gap < max(0.75 * max(abs(q), abs(real)), 0.1 * records[-1]["q_bound"]):
        return None
    evidence = f"Q is {q:,.4g}, and the discounted returns that followed were {real:,.4g}"
    title = "Values are far from the returns"
    return Finding("wrong_values", title, evidence, *_against_wrong_values(case))


def ending_early(case: Case) -> Finding | None:
    """Where random play seldom ends an episode, that is more likely the goal than a crash."""
    first, recent = case.first, case.recent
    if not (first and recent) or recent.mean >= 0 or recent.terminated < 0.8:
        return None
    is_failure = first.terminated >= 0.5 if recent.success is None else recent.success < 0.05
    is_cheaper = recent.mean > first.mean
    # A policy that has learned to pay less for each step is not merely cutting its losses.
    is_no_better = recent.mean / recent.length < 0.6 * first.mean / first.length
    if not (
        is_failure and is_cheaper and is_no_better and recent.length < SHORTENED * first.length
    ):
        return None
    return Finding(
        "ending_early",
        "Ending early pays",
        f"episodes have shrunk from {first.length:,.0f} steps to {recent.length:,.0f}, and "
        f"that has raised the return from {first.mean:,.4g} to {recent.mean:,.4g}",
        "each step costs something, and termination is free",
        "a reward for staying alive or a penalty for failing, through env.kwargs or env.wrappers. "
        "If ending is the goal, report is_success",
    )


def saturated(case: Case) -> Finding | None:
    shares = [each.get("eval_saturation", 0) for each in case.history.evaluations]
    shares = shares[-EVALUATIONS_ON_END:]
    if len(shares) < 2 or min(shares) < SATURATED_SHARE or not case.has_had(GROWN_UPDATES):
        return None
    if case.has_learned:
        return None
    if suspect := _suspect(case):
        cause, remedy = suspect
    elif (penalty := case["algo.saturation_penalty"]) is not None:
        cause = "its tanh passes no gradient there"
        remedy = f"algo.saturation_penalty={max(10 * penalty, 1e-3):.1g}"
    else:
        cause, remedy = "it has too little entropy", "algo.target_entropy=0"
    evidence = f"{shares[-1]:.0%} of its actions are at a bound, and its return has not risen"
    return Finding("saturated", "The policy is saturated", evidence, cause, remedy)


def collapsed(case: Case) -> Finding | None:
    """At the end one fall is enough, since that policy is the run's result."""
    if len(scores := case.scores) < 2:
        return None
    records = case.history.evaluations
    # Untrained weights may score well by standing still, and have nothing to forget.
    since = 0 if case["run.init_from"] else TRAINED_UPDATES
    trained = [each for each, r in zip(scores, records, strict=True) if r["updates"] >= since]
    best = max(trained or scores[-1:], key=lambda each: each.mean)
    is_lasting = len(scores) > EVALUATIONS_ON_END
    is_lasting = is_lasting and records[-EVALUATIONS_ON_END]["updates"] >= GROWN_UPDATES
    is_last = case.has_spent_budget and records[-1]["updates"] == case.updates
    judged = scores[-1:] if is_last else scores[-EVALUATIONS_ON_END:] * is_lasting
    if not judged or not all(_has_fallen(case, best, each) for each in judged):
        return None
    lr, rate = case["algo.lr"], case["algo.average_rate"]
    usual = "its steps are too large", f"algo.lr={lr / 3:.1g}, or algo.average_rate={rate / 5:.1g}"
    evidence = f"its return is {scores[-1].mean:,.4g}, from {best.mean:,.4g} at best"
    evidence += ". Give --best to eval and export for that one"
    return Finding("collapsed", "The policy has collapsed", evidence, *_suspect(case) or usual)


def no_better_than_random(case: Case) -> Finding | None:
    first, recent = case.first, case.recent
    began_trained = case["run.init_from"] or case.history.has_changed_task
    if not (first and recent and case.has_had(2 * GROWN_UPDATES)) or began_trained:
        return None
    # A rise that is likely, though not yet sure, is no ground for this claim.
    if case.has_learned or recent.is_clearly_above(first, 2) or (recent.success or 0) > 0.9:
        return None
    usual = (
        "the task needs more exploration or more time, or its observation lacks part of the state",
        "a larger budget, env.frame_stack=4 or env.action_repeat=2",
    )
    return Finding(
        "no_better_than_random",
        "Returns are no better than random play",
        f"training returned {first.mean:,.4g} ± {first.std:,.3g} at first, and {recent.mean:,.4g} "
        f"after {case.updates:,.0f} updates",
        *_suspect(case) or usual,
    )


def _has_fallen(case: Case, best: Sample, score: Sample) -> bool:
    """Whether it has lost over half of the best one's gain over the start of the run, or where
    there was no gain, over half of its size."""
    starts = [case.scores[0], *filter(None, [case.first])]
    gains = [best.mean - each.mean for each in starts if best.is_clearly_above(each)]
    # Among policies that all play no better than at random, the luckiest has nothing to lose.
    if case.first and not best.is_clearly_above(case.first) and not case["run.init_from"]:
        return False
    loss = best.mean - score.mean
    return loss > max(gains, default=abs(best.mean)) / 2 and best.is_clearly_above(score)


def _against_wrong_values(case: Case) -> tuple[str, str]:
    if (case["algo.v_min"], case["algo.v_max"]) != (None, None):
        return "the returns lie outside the atoms", "a new run without algo.v_min and algo.v_max"
    if suspect := _suspect(case):
        return suspect
    norm = "algo.critic_layer_norm" if "algo.critic_hidden" in case.settings else "algo.layer_norm"
    cause = "errors feed on themselves through the target network"
    return cause, f"algo.tau={case['algo.tau'] / 4:.1g}" if case[norm] else f"{norm}=true"


def _suspect(case: Case) -> tuple[str, str] | None:
    """A setting that is far from any that works, with its remedy."""
    if (lr := case["algo.lr"]) > HIGHEST_SOUND_LR and case["algo.optimizer"] != "sgd":
        return f"an algo.lr of {lr:g} is too high", "algo.lr=0.001"
    if (gamma := case["algo.gamma"]) != "auto" and gamma < LOWEST_SOUND_GAMMA:
        return f"an algo.gamma of {gamma:g} hides later rewards", "algo.gamma=0.99"
    if case["algo.normalize_obs"] is False:
        return "the observations are not standardised", "algo.normalize_obs=true"
    if case["algo.scale_rewards"] is False:
        return "the rewards are not scaled", "algo.scale_rewards=true"
    if case["exploration.multiplier"] == 0:
        return "it does not explore", "exploration.multiplier=1"
    return None
