"""What a plan may be: which settings go together, fit the task, and may change on resume."""

from collections.abc import Callable, Iterator
from typing import Any

from repertory.actors.settings import REMOTE
from repertory.config.kinds import hindsight_obstacle
from repertory.config.layers import Layer
from repertory.config.plan import Plan
from repertory.config.sections import SECTIONS
from repertory.learner.algorithms import ALGORITHMS, find_entry
from repertory.protos.spec import Task
from repertory.protos.support.definitions import PREFIX
from repertory.protos.support.errors import InputError, nearest
from repertory.protos.support.settings import Fixed, IdleWhen, Section, Trait, marks
from repertory.store.changes import Change

# Whether a setting, by its section and key, is the user's.
IsGiven = Callable[[str, str], bool]

_NOISES_FOR_DISCRETE = ("epsilon", "none")


def check_together(s: Any) -> None:
    """`s` has the sections as attributes. Each has checked itself."""
    is_remote = s.env.id == REMOTE
    if s.actors.count == "auto" and (s.run.inline or not s.pacing.samples_per_insert):
        raise InputError("actors.count auto needs Ray and a pacing.samples_per_insert to follow")
    if s.run.inline and (s.cluster.address or s.replay.addresses):
        raise InputError("an inline run cannot use cluster.address or replay.addresses")
    _check_offline(s)
    steps_inline = s.run.inline and (s.run.has_live_limit or not s.offline.datasets)
    if is_remote and steps_inline and s.offline.datasets:
        raise InputError("--env-steps and --time-limit go live, which inline needs an --env")
    if is_remote and (steps_inline or s.eval.video_every_s):
        cause = "--inline" if steps_inline else "eval.video_every_s"
        raise InputError(f"--env remote cannot go with {cause}, which needs an environment here")
    if (s.replay.demos or s.offline.datasets) and getattr(s.algo, "batch_size", None) == 1:
        raise InputError("a data set needs an algo.batch_size of at least 2")
    if s.run.resume and s.run.dir is None:
        raise InputError("--resume needs --run-dir")
    second_copies = {
        "--inline": s.run.inline,
        "actors.envs above 1": s.actors.envs > 1 and not s.env.named_copies,
        "eval.envs above 1": s.eval.envs > 1,
        "eval.video_every_s": s.eval.video_every_s,
    }
    for cause in filter(second_copies.get, second_copies) if s.env.one_per_process else ():
        raise InputError(f"env.one_per_process cannot go with {cause}, which needs a second copy")


def _check_offline(s: Any) -> None:
    if s.offline.datasets and s.replay.demos:
        raise InputError("--dataset cannot go with --demos. Give all the data sets to --dataset")
    if s.algo.name == "bc" and (s.run.has_live_limit or not s.offline.datasets):
        raise InputError(
            "bc only copies logged actions, so it needs --dataset, and cannot go live with "
            "--env-steps or --time-limit"
        )
    if s.algo.name == "hybrid-sac" and s.offline.datasets:
        raise InputError(
            "--dataset cannot go with hybrid-sac, which nothing keeps near the logged actions. "
            "Use --algo bc, or train live with --demos"
        )


def check_centring(algo: Any) -> None:
    """It comes after the checks of a resume, which name the setting that was changed."""
    if getattr(algo, "center_rewards", False) is not True:
        return
    if getattr(algo, "scale_rewards", True) is False:
        raise InputError("algo.center_rewards needs algo.scale_rewards")
    if getattr(algo, "has_own_support", False):
        raise InputError("algo.center_rewards moves values, so it cannot go with v_min or v_max")


def check_task(plan: Plan, task: Task) -> None:
    spec, name = plan.spec, plan.algo.name
    entries = ALGORITHMS | {name: find_entry(name)}
    fitting = [each for each, entry in entries.items() if entry.fits(spec)]
    fitting = [each for each in fitting if each != "bc" or plan.offline.datasets]
    if name not in fitting and entries[name].fits(spec.for_policy()):
        raise InputError(
            f"env.critic_only needs a critic apart from the policy, and {name} has none. These "
            f"do: {', '.join(fitting)}"
        )
    if plan.algo.has_memory and spec.critic_only.leaves:
        raise InputError(
            "algo.memory cannot go with env.critic_only: the critic trains the memory, and would "
            "have no need of it"
        )
    misfit = f"does not fit the {spec.actions.kind} actions of {plan.env.id}. These do:"
    if name not in fitting:
        raise InputError(f"algo.name {name} {misfit} {', '.join(fitting)}")
    if spec.actions.kind == "discrete" and plan.exploration.kind not in _NOISES_FOR_DISCRETE:
        kinds = ", ".join(_NOISES_FOR_DISCRETE)
        raise InputError(f"exploration.kind {plan.exploration.kind} {misfit} {kinds}")
    if plan.replay.hindsight and (obstacle := task.goals.obstacle or hindsight_obstacle(plan)):
        raise InputError(f"replay.hindsight is {plan.replay.hindsight}, but {obstacle}")


def warnings(plan: Plan, task: Task, is_chosen: IsGiven) -> Iterator[str]:
    obstacle = task.goals.obstacle or hindsight_obstacle(plan)
    if task.goals.exist and obstacle and not is_chosen("replay", "hindsight"):
        yield f"Hindsight replay is off: {obstacle}"
    for name in SECTIONS:
        for key, idle in marks(getattr(plan, name).__class__, IdleWhen).items():
            if is_chosen(name, key) and idle.holds(plan):
                yield f"{name}.{key} has no effect, since {idle.condition}"


def check_resume(replaced: Layer, built: dict[str, Any]) -> None:
    """`replaced` has the run's own values of the settings that may differ."""
    for name, section in built.items():
        for key, fixed, old, new in _fixed_differences(replaced[name], section):
            check_unchanged(f"{name}.{key}", old, new, fixed)


def check_unchanged(key: str, old: Any, new: Any, fixed: Fixed) -> None:
    # Code from a script or notebook is not stored, so whatever is given in its place counts.
    if old != new and not str(old).startswith(PREFIX):
        remedy = ", with --init-from if the networks still fit" * (fixed.warm_start == "free")
        raise InputError(
            f"{key} cannot change on resume: the run has {old}, not {new}, and {fixed.reason}. "
            f"Start a new run{remedy}"
        )


def check_warm_start(source: Layer, built: dict[str, Any], is_given: IsGiven) -> None:
    def refuse(key: str, old: Any, new: Any, reason: str) -> InputError:
        return InputError(
            f"--init-from: the stored networks do not fit these settings. {key} is {old} in "
            f"{built['run'].init_from}, not {new}, and {reason}"
        )

    before, now = source["algo"]["name"], built["algo"].name
    if find_entry(before).Settings is not type(built["algo"]):
        raise refuse("algo.name", before, now, "they have other networks")
    for name, values in source.items():
        for key, fixed, old, new in _fixed_differences(values, built[name]):
            is_bound = {
                "free": False,
                "same": True,
                "same if given": is_given(name, key) and new is not None,
                "set in both": None in (old, new),
            }
            if is_bound[fixed.warm_start]:
                raise refuse(f"{name}.{key}", old, new, fixed.reason)


def check_attributes(plan: Plan, task: Task, before: Layer) -> None:
    """For a live change, which must fail in the caller and not in an actor."""
    if (kinds := task.attributes) is None:
        return
    for name in "env", "eval":
        for key, value in getattr(plan, name).attributes.items():
            if key in before[name]["attributes"] and before[name]["attributes"][key] == value:
                continue
            if key not in kinds:
                hint = f". Did you mean {near}?" if (near := nearest(key, kinds)) else ""
                raise InputError(f"{name}.attributes: the environment has no {key}{hint}")
            if isinstance(value, str) and kinds[key] in ("number", "list"):
                raise InputError(
                    f"{name}.attributes.{key} is a {kinds[key]}, and {value!r} is text"
                )


def changes(replaced: Layer, built: dict[str, Any], is_live: bool = False) -> dict[str, Change]:
    """How a resume, or a plan that is changed while live, differs from its run."""
    found = {}
    for name, section in built.items():
        for key, new in section.model_dump(mode="json", include=set(replaced[name])).items():
            traits = type(section).model_fields[key].metadata
            if (old := replaced[name][key]) != new and (
                is_live or Trait.ONE_INVOCATION not in traits
            ):
                shapes = Trait.SHAPES_RETURNS in traits
                shapes &= key != "attributes" or _changes_scored_task(replaced, built)
                found[f"{name}.{key}"] = Change(old, new, shapes, Trait.SECRET in traits)
    return found


def _changes_scored_task(replaced: Layer, built: dict[str, Any]) -> bool:
    """`eval.attributes` may hold it still. With outside actors alone, training may be scored."""
    now = [built[name].attributes for name in ("env", "eval")]
    old = [replaced[name].get("attributes", built[name].attributes) for name in ("env", "eval")]
    return bool(built["env"].id == REMOTE or old[0] | old[1] != now[0] | now[1])


def _fixed_differences(
    written: dict[str, Any], section: Section
) -> Iterator[tuple[str, Fixed, Any, Any]]:
    """Each fixed setting that differs: its key, its mark, and both values."""
    kind, new = type(section), section.model_dump(mode="json")
    old = new | written
    for key, fixed in marks(kind, Fixed).items():
        before, now = old[key], new[key]
        if fixed.unset_means:
            before, now = before or old[fixed.unset_means], now or new[fixed.unset_means]
        if before != now and (fixed.only_with is None or new[fixed.only_with]):
            yield key, fixed, before, now
