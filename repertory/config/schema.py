"""The whole config, and the defaults that follow from the algorithm."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SerializeAsAny,
    ValidationError,
    model_validator,
)

from repertory.actors.settings import REMOTE, EnvSettings, ExplorationSettings, Wrapper
from repertory.config import sections
from repertory.config.defaults import fitted_defaults, hindsight_goals
from repertory.learner.algorithms import ALGORITHMS, DEFAULTS, default_algorithm, find_entry
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sizes import frame_sharing, row_schema
from repertory.machine import Machine
from repertory.protos.rows import stride_of
from repertory.protos.spec import EnvSpec, Task
from repertory.protos.support.definitions import reference_to
from repertory.protos.support.errors import InputError
from repertory.protos.support.hints import nearest
from repertory.protos.support.settings import Section
from repertory.replay_server.storage import stored_row_bytes

Layer = dict[str, dict[str, Any]]

_NAME_CODE = ("env.id", "env.wrappers", "algo.name", "algo.policy", "algo.critic")
_NOISES_FOR_ACTIONS = {
    "continuous": ("gaussian", "ou", "pink", "epsilon", "none"),
    "mixed": ("gaussian", "ou", "pink", "epsilon", "none"),
    "discrete": ("epsilon", "none"),
}


class UnchosenAlgorithm(Section):
    """Holds `algo` settings until the action space has picked the algorithm."""

    model_config = ConfigDict(extra="allow")
    name: Literal["auto"] = "auto"


class Config(Section):
    """Each section is given as a mapping. Bad settings raise `InputError`.

    Config(env={"id": "Pendulum-v1"}, algo={"name": "td3"}, run={"env_steps": 50_000})
    """

    run: sections.RunSection = Field(default_factory=sections.RunSection)
    env: EnvSettings
    algo: SerializeAsAny[AlgorithmSettings | UnchosenAlgorithm] = Field(
        default_factory=UnchosenAlgorithm
    )
    exploration: ExplorationSettings = Field(default_factory=ExplorationSettings)
    actors: sections.ActorsSection = Field(default_factory=sections.ActorsSection)
    replay: sections.ReplaySection = Field(default_factory=sections.ReplaySection)
    learner: sections.LearnerSection = Field(default_factory=sections.LearnerSection)
    pacing: sections.PacingSection = Field(default_factory=sections.PacingSection)
    eval: sections.EvalSection = Field(default_factory=sections.EvalSection)
    checkpoint: sections.CheckpointSection = Field(default_factory=sections.CheckpointSection)
    cluster: sections.ClusterSection = Field(default_factory=sections.ClusterSection)
    metrics: sections.MetricsSection = Field(default_factory=sections.MetricsSection)

    _given: Layer = PrivateAttr()

    def __init__(self, /, **given: Any) -> None:
        own = as_layer(given)
        layer = _with_algorithm_defaults(own)
        if "id" not in layer.get("env", {}):
            raise InputError("no environment: give --env, env.id, or a preset")
        if str(layer["env"].get("one_per_process")).lower() == "true":
            layer |= {name: {"envs": 1} | layer.get(name, {}) for name in ("actors", "eval")}
        if layer["env"].get("pixels"):
            layer |= {"env": {"frame_stack": 3} | layer["env"]}
        try:
            super().__init__(**layer)
        except ValidationError as error:
            raise _explain(error) from None
        self._given = own

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.actors.count == "auto" and (self.run.inline or not self.pacing.samples_per_insert):
            raise ValueError(
                "actors.count auto needs Ray and a pacing.samples_per_insert to follow"
            )
        if self.run.inline and (self.cluster.address or self.replay.addresses):
            raise ValueError("an inline run cannot use cluster.address or replay.addresses")
        if self.is_remote and (self.run.inline or self.eval.video_every_s):
            cause = "--inline" if self.run.inline else "eval.video_every_s"
            raise ValueError(
                f"--env remote cannot go with {cause}, which needs an environment here"
            )
        if self.replay.demos and getattr(self.algo, "batch_size", None) == 1:
            raise ValueError("replay.demos needs an algo.batch_size of at least 2")
        if self.run.resume and self.run.dir is None:
            raise ValueError("--resume needs --run-dir")
        second_copies = {
            "--inline": self.run.inline,
            "actors.envs above 1": self.actors.envs > 1,
            "eval.envs above 1": self.eval.envs > 1,
            "eval.video_every_s": self.eval.video_every_s,
        }
        for cause in filter(second_copies.get, second_copies) if self.env.one_per_process else ():
            raise ValueError(
                f"env.one_per_process cannot go with {cause}, which needs a second copy"
            )
        return self

    @property
    def algorithm(self) -> AlgorithmSettings:
        assert isinstance(self.algo, AlgorithmSettings), "the environment has not been seen yet"
        return self.algo

    @property
    def is_remote(self) -> bool:
        """Whether only outside actors have environments."""
        return self.env.id == REMOTE

    @property
    def first_actors(self) -> int:
        """How many of its own the run starts with."""
        return 0 if self.is_remote else self.actors.first_count

    @property
    def references(self) -> list[str]:
        """Whatever may name the user's own code."""
        networks = (getattr(self.algo, key, None) for key in ("name", "policy", "critic"))
        return [self.env.id, *(each.id for each in self.env.wrappers), *filter(None, networks)]

    @property
    def rows_per_env_step(self) -> float:
        """On average, once the rows that wait for an episode's end have come."""
        if self.algorithm.has_memory:
            return 1 / stride_of(self.algorithm.sequence_length)
        return 1 + (self.replay.hindsight or 0)

    def stored_row_bytes(self, spec: EnvSpec) -> int:
        """An estimate of what one row takes in a shard."""
        algo = self.algorithm
        rows = row_schema(spec, algo).blank(0)
        return stored_row_bytes(rows, frame_sharing(spec, algo), self.replay.prioritized)

    @property
    def demo_batch_rows(self) -> int:
        """How many of a batch's rows are demonstrations."""
        size, replay = self.algorithm.batch_size, self.replay
        return min(max(round(size * replay.demo_share), 1), size - 1) if replay.demos else 0

    def given(self) -> Layer:
        """The settings as they were given, without any default."""
        return merge(self._given)

    def replace(self, **changes: Mapping[str, Any]) -> "Config":
        """A copy with some settings changed: `config.replace(run={"seed": 1})`."""
        return Config(**merge(self.given(), as_layer(changes)))

    def fitted_to(self, spec: Task | EnvSpec, machine: Machine | None = None) -> "Config":
        """With the algorithm, if none is named, and the defaults that suit a task and a machine."""
        config, task = self, spec if isinstance(spec, Task) else Task(spec)
        if isinstance(self.algo, UnchosenAlgorithm):
            config = self.replace(algo={"name": default_algorithm(task.spec)})
        config._require_fit(task.spec)
        config = config.replace(replay={"hindsight": hindsight_goals(config, task.goals)})
        return config.replace(**fitted_defaults(config, task, machine or Machine()))

    def _require_fit(self, spec: EnvSpec) -> None:
        kind = spec.actions.kind
        entries = ALGORITHMS | {self.algo.name: find_entry(self.algo.name)}
        fitting = [name for name, entry in entries.items() if entry.fits(spec)]
        if self.algo.name not in fitting and entries[self.algo.name].fits(spec.for_policy()):
            raise InputError(
                f"env.critic_only needs a critic apart from the policy, and {self.algo.name} has "
                f"none. These do: {', '.join(fitting)}"
            )
        if self.algorithm.has_memory and spec.critic_only.leaves:
            raise InputError(
                "algo.memory cannot go with env.critic_only: the critic trains the memory, and "
                "would have no need of it"
            )
        for key, value, choices in (
            ("algo.name", self.algo.name, fitting),
            ("exploration.kind", self.exploration.kind, _NOISES_FOR_ACTIONS[kind]),
        ):
            if value not in choices:
                raise InputError(
                    f"{key} {value} does not fit the {kind} actions of {self.env.id}. These do: "
                    + ", ".join(choices)
                )


def as_layer(given: Mapping[Any, Any]) -> Layer:
    """Checks the two levels, and forgives case and hyphens in keys, `algo: td3` and `env: ID`."""
    layer: Layer = {}
    for written, values in given.items():
        name = _key(written)
        if name not in Config.model_fields:
            raise InputError(f"unknown section {written!r}{_suggest(name, None, _all_keys())}")
        if isinstance(values, BaseModel):
            # The class of typed settings says which algorithm is meant.
            named = [n for n, e in ALGORITHMS.items() if e.Settings is type(values)]
            values = ({"name": named[0]} if named else {}) | values.model_dump(exclude_unset=True)
        elif name in ("algo", "env") and (isinstance(values, str) or callable(values)):
            values = {"name" if name == "algo" else "id": values}
        elif name == "env" and hasattr(values, "reset"):
            raise InputError(
                "env takes the environment's class, or a function that makes one, and not an "
                "instance: each worker builds its own copies"
            )
        elif not isinstance(values, Mapping | None):
            example = next(key for key in _all_keys() if key.startswith(f"{name}."))
            raise InputError(f"{name} is a section, so it holds settings such as {example}")
        section = layer.setdefault(name, {})
        for key, value in (values or {}).items():
            if _key(key) in section:
                raise InputError(f"{name}.{_key(key)} is given twice")
            is_code = f"{name}.{_key(key)}" in _NAME_CODE
            section[_key(key)] = _by_name(value) if is_code else value
    return layer


def _by_name(value: Any) -> Any:
    """With a reference in place of each class or function."""
    if isinstance(value, list | tuple):
        return [_by_name(item) for item in value]
    if isinstance(value, Mapping) and "id" in value:
        return {**value, "id": _by_name(value["id"])}
    return reference_to(value) if callable(value) else value


def merge(*layers: Layer) -> Layer:
    """Later layers win, setting by setting, and item by item in a setting that is a mapping."""
    merged: Layer = {}
    for layer in layers:
        for name, values in layer.items():
            section = merged.setdefault(name, {})
            for key, value in values.items():
                adds = value and isinstance(value, dict) and isinstance(section.get(key), dict)
                section[key] = section[key] | value if adds else value
    return merged


def algorithm_name(written: Any) -> str:
    if ":" in str(written):
        return str(written).strip()
    name = str(written).strip().lower()
    return name if name in ALGORITHMS else name.replace("_", "-")


def read_algorithm(given: Mapping[str, Any]) -> AlgorithmSettings:
    name = algorithm_name(given.get("name"))
    if name not in ALGORITHMS and ":" not in name:
        raise InputError(
            f"unknown algorithm {given.get('name')!r}. Choose from: {', '.join(ALGORITHMS)}, or "
            "give your own as module:Class"
        )
    entry = find_entry(name)
    try:
        return entry.Settings(**{**entry.defaults.get("algo", {}), **given, "name": name})
    except ValidationError as error:
        raise _explain(error, algorithm=name) from None


def _with_algorithm_defaults(layer: Layer) -> dict[str, Any]:
    given = layer.get("algo", {})
    if str(given.get("name") or "auto").strip().lower() == "auto":
        problems = []
        for name in DEFAULTS:
            try:
                read_algorithm(given | {"name": name})
            except InputError as error:
                problems.append(error)
        if len(problems) == len(DEFAULTS):
            raise problems[0]
        return layer | {"algo": UnchosenAlgorithm(**given | {"name": "auto"})}
    algo = read_algorithm(given)
    defaults = merge(find_entry(algo.name).defaults, algo.companion_defaults())
    kind = layer.get("exploration", {}).get("kind", "")
    if str(kind).strip().lower() == "none":  # The default noise's sizes go with the noise.
        defaults.pop("exploration", None)
    return merge(defaults, layer) | {"algo": algo}


def _key(written: Any) -> str:
    return str(written).strip().lower().replace("-", "_")


def section_types() -> dict[str, Any]:
    types = {name: field.annotation for name, field in Config.model_fields.items()}
    return types | {"algo": AlgorithmSettings}


def _all_keys(algorithm: str | None = None) -> list[str]:
    types = section_types()
    if algorithm:
        types["algo"] = find_entry(algorithm).Settings
    return [f"{name}.{key}" for name, kind in types.items() for key in kind.model_fields]


def _suggest(word: str, section: str | None, keys: Iterable[str]) -> str:
    keys = list(keys)
    if same := [key for key in keys if key.partition(".")[2] == word]:
        return f". Did you mean {same[0]}?"
    if section is None:
        near = nearest(word, [*Config.model_fields, *keys])
        return f". The nearest is {near}" if near else f". Use {', '.join(Config.model_fields)}"
    own = [key.partition(".")[2] for key in keys if key.startswith(f"{section}.")]
    initials = "".join(part[:1] for part in word.split("_"))
    near = initials if initials in own else nearest(word, own)
    return f". The nearest is {section}.{near}" if near else f". {section} has: {', '.join(own)}"


def _explain(error: ValidationError, algorithm: str | None = None) -> InputError:
    """One line about the first bad setting."""
    problem = error.errors()[0]
    place = [str(part) for part in (("algo",) if algorithm else ()) + problem["loc"]]
    message = problem["msg"].removeprefix("Value error, ")
    if len(place) < 2:
        return InputError(message)
    key = ".".join(place[:2])
    if problem["type"] == "extra_forbidden" and len(place) > 2:
        return InputError(
            f"{key}: unknown key {place[-1]!r}. Use {' and '.join(Wrapper.model_fields)}"
        )
    if problem["type"] == "extra_forbidden":
        owners = [name for name in ALGORITHMS if key in _all_keys(name)]
        if owners:
            return InputError(f"{key} is not a setting of {algorithm}, only of {', '.join(owners)}")
        return InputError(
            f"unknown setting {key}{_suggest(place[1], place[0], _all_keys(algorithm))}"
        )
    value = repr(problem["input"])[:80]
    return InputError(f"{key}: {message[0].lower()}{message[1:]} (got {value})")
