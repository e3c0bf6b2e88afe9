"""The `env`, `exploration` and `eval` sections of the config."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from repertory.protos.support.arguments import code_named_in
from repertory.protos.support.settings import (
    AsKeyword,
    AsList,
    Count,
    IdleWhen,
    Kwargs,
    Natural,
    NonNegative,
    NullIsNone,
    Positive,
    Rate,
    Real,
    Reference,
    Section,
    ShapesNetworks,
    ShapesRows,
    Share,
    Trait,
)


class Wrapper(Section):
    id: Reference
    kwargs: Kwargs = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"id": value} if isinstance(value, str) else value


Keys = Annotated[tuple[Annotated[str, Field(min_length=1), BeforeValidator(str)], ...], AsList]
Reading = Annotated[Literal["vector", "channels_first", "channels_last"], AsKeyword]
Autoreset = Literal["next_step", "same_step", "disabled"]
Bound = Real | tuple[Real, ...]

# The `env.id` of a run that leaves its environments to outside actors.
REMOTE = "remote"

NeedsGame = IdleWhen("the environment is no game", lambda plan: not plan.spec.game)
OfOneScale = IdleWhen("exploration.scale_range is set", lambda plan: plan.exploration.scale_range)


class BatchedSuite(NamedTuple):
    """A library of batched simulators whose tasks are named `SUITE/TASK`."""

    package: str
    # Within `envs.batched`, as `module:function`.
    maker: str
    # For each actor, unless `actors.envs` is given. More would make episodes slow to come round.
    copies: int


BATCHED_SUITES = {
    "envpool": BatchedSuite("envpool", "pool:Pool", 64),
    "gymnax": BatchedSuite("gymnax", "functional:gymnax_by_name", 64),
    "playground": BatchedSuite("mujoco_playground", "functional:playground_by_name", 1024),
}
ATARI_COPIES = 32
# With the module that registers it, if that is named.
ATARI_ID = r"(ale_py:)?ALE/.+|ale_py:\w+NoFrameskip-v[04]"


def batched_suite(env_id: str) -> BatchedSuite | None:
    suite, slash, _ = env_id.partition("/")
    return BATCHED_SUITES.get(suite) if slash else None


class EnvSettings(Section):
    id: Annotated[str, Field(min_length=1), ShapesRows, Trait.CODE]
    """The environment: a Gymnasium id, `module:Id`, `module:factory`, or `SUITE/ID` for
    `dm_control`, `bsuite`, `envpool`, `gymnax` and `playground`. With `remote`, only outside actors
    have environments."""
    kwargs: Annotated[Kwargs, Trait.SHAPES_RETURNS, Trait.SECRET] = Field(default_factory=dict)
    """Keyword arguments for the environment or its factory."""
    attributes: Annotated[Kwargs, Trait.SHAPES_RETURNS, Trait.LIVE] = Field(default_factory=dict)
    """Attributes to set on every copy of the environment, as by Gymnasium's `set_wrapper_attr`."""
    wrappers: Annotated[
        tuple[Wrapper, ...], AsList, Trait.CODE, Trait.SHAPES_RETURNS, Trait.SECRET
    ] = ()
    """Wrappers to apply, in order. Each is `module:Class`, or a mapping with `id` and `kwargs`."""
    frame_stack: Annotated[Count, Field(le=64), ShapesNetworks] = 1
    """The number of consecutive observations that the networks see together."""
    max_episode_steps: Annotated[Count | None, Trait.SHAPES_RETURNS] = None
    """Truncate episodes after this many simulator steps, in place of the registered limit."""
    action_repeat: Annotated[Count, Field(le=1000), ShapesRows] = 1
    """Hold each action for this many of the simulator's steps, and sum their rewards. Together they
    count as one env step."""
    pixels: Annotated[Annotated[Count, Field(ge=8, le=1024)] | None, ShapesNetworks] = None
    """Observe only the environment's rendered image, as a square of this many pixels a side.
    `frame_stack` is then 3 unless it is given."""
    atari: Annotated[bool, ShapesNetworks] = False
    """Preprocess an Atari game as usual: grey 84×84 frames, 4 to a step, and learning from clipped
    rewards and single lives. Unset: on for an Atari id with no wrappers. `frame_stack` is then 4
    unless it is given."""
    critic_only: Annotated[Keys, ShapesNetworks] = ()
    """Keys of the observation that only critics see. Dots reach nested ones, as in `arm.force`."""
    ignore: Annotated[Keys, ShapesNetworks] = ()
    """Keys of the observation that are dropped. They may be of any space."""
    read_as: Annotated[dict[str, Reading] | Reading | None, ShapesNetworks] = None
    """How to read observations with two or more axes: `vector`, `channels_first` or
    `channels_last`, for all of them or by key. Unset: judged by shape and bounds."""
    action_bounds: Annotated[Annotated[tuple[Bound, Bound], AsList] | None, ShapesRows] = None
    """Bounds `low,high` for continuous actions whose Box is unbounded. Each is a number, or a list
    with one for each action dimension. Unset: `-1,1` for a batched simulator."""
    action_masks: Annotated[bool, ShapesRows] = True
    """Apply the environment's action mask, if it has one."""
    info_keys: Annotated[Keys, Field(max_length=32)] = ()
    """Keys of `info` that are reported from each episode's last step. Dots reach nested ones."""
    info_sums: Annotated[Keys, Field(max_length=32)] = ()
    """Keys of `info` whose numbers are summed over each episode, and reported likewise."""
    task_key: Annotated[Annotated[str, Field(min_length=1)] | None, ShapesNetworks] = None
    """The key of `info` that names an episode's task. Each task then has its own scores and reward
    scale, and the overall score is the mean of theirs."""
    one_per_process: bool = False
    """Set this if the simulator allows only one copy in a process. `actors.envs` and `eval.envs`
    are then 1."""
    autoreset_mode: Annotated[Autoreset | None, AsKeyword] = None
    """When a `VectorEnv` resets, if it does not declare that itself: `next_step`, `same_step` or
    `disabled`."""

    @property
    def named_copies(self) -> int | None:
        """For a batched simulator that is named by its id: how many an actor usually has."""
        suite = batched_suite(self.id)
        return suite.copies if suite else ATARI_COPIES if self.atari else None

    @model_validator(mode="after")
    def _is_a_game(self) -> Self:
        if self.atari and self.id != REMOTE and not re.fullmatch(ATARI_ID, self.id):
            raise ValueError("env.atari needs an id such as ALE/Pong-v5")
        return self

    @model_validator(mode="after")
    def _reports_each_key_once(self) -> Self:
        for key in set(self.info_keys) & set(self.info_sums):
            raise ValueError(f"{key} cannot be in both env.info_keys and env.info_sums")
        return self

    @property
    def reported_keys(self) -> tuple[str, ...]:
        return *self.info_keys, *self.info_sums

    def for_evaluation(self, settings: "EvalSettings") -> Self:
        return self.model_copy(update={"attributes": self.attributes | settings.attributes})

    @property
    def references(self) -> list[str]:
        """Whatever may name the user's own code."""
        kwargs = [self.kwargs, self.attributes, *(wrapper.kwargs for wrapper in self.wrappers)]
        return [self.id, *(wrapper.id for wrapper in self.wrappers), *code_named_in(kwargs)]


class ExplorationSettings(Section):
    kind: Annotated[
        Literal["gaussian", "ou", "pink", "epsilon", "none"], AsKeyword, NullIsNone, Trait.LIVE
    ] = "gaussian"
    """The exploration noise on the policy's actions. `ou` is Ornstein-Uhlenbeck noise, and
    `epsilon` is ε-greedy."""
    scale: Annotated[NonNegative, OfOneScale, Trait.LIVE] = 0.3
    """The noise's σ, in half-ranges of each action dimension, or the ε of ε-greedy."""
    final_scale: Annotated[NonNegative | None, OfOneScale, Trait.LIVE] = None
    """Move `scale` linearly to this value over `decay_env_steps`. Unset: it stays constant."""
    decay_env_steps: Annotated[
        Count,
        IdleWhen(
            "exploration.final_scale is unset", lambda plan: plan.exploration.final_scale is None
        ),
        Trait.LIVE,
    ] = 50_000
    """The env steps, over all actors, in which `scale` moves to `final_scale`."""
    scale_range: Annotated[Annotated[tuple[Positive, Positive], AsList] | None, Trait.LIVE] = None
    """A range `low,high` from which each environment draws its noise scale for each episode,
    log-uniformly. It replaces `scale` and `final_scale`."""
    ou_theta: Annotated[
        Rate,
        IdleWhen("exploration.kind is not ou", lambda plan: plan.exploration.kind != "ou"),
        Trait.LIVE,
    ] = 0.15
    """The pull of Ornstein-Uhlenbeck noise towards 0, per step."""
    hold_steps: Annotated[Count, Field(le=1000), Trait.LIVE] = 1
    """Hold each sample of Gaussian noise, a stochastic policy's own included, for k steps. k runs
    from 1 to this, with a probability in proportion to 1/k²."""
    restart_updates: Annotated[Natural, Trait.LIVE] = 0
    """Until the policy has had this many updates, seven in eight of an actor's environments cut
    their episodes, unscored, after 30 steps or more, and 60 on average, unless the reward stands
    still. It ends sooner at a fifth of `run.env_steps`, or once an episode has terminated. It does
    nothing where copies cannot be reset one by one, or have several agents."""
    blend_env_steps: Annotated[Count | None, Trait.LIVE] = None
    """Act by `p·policy + (1−p)·noise`, with p rising from 0 to 1 over this many env steps."""
    multiplier: Annotated[NonNegative, Field(le=100), Trait.LIVE] = 1
    """A factor on all exploration noise, a stochastic policy's own included. `repertory noise` sets
    it."""
    random_warmup: bool = True
    """Act uniformly at random until the first update."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        low, high = self.scale_range or (0.0, 0.0)
        if low > high:
            raise ValueError("exploration.scale_range goes from low to high")
        if self.kind == "epsilon" and max(self.scale, self.final_scale or 0, high) > 1:
            raise ValueError("with exploration.kind epsilon, scales are probabilities: at most 1")
        for name in ("scale", "final_scale", "scale_range") if self.kind == "none" else ():
            if name in self.model_fields_set and getattr(self, name):
                raise ValueError(
                    f"exploration.{name} has no effect while exploration.kind is none. Choose a "
                    f"kind, or set it to {0 if name == 'scale' else 'null'}"
                )
        if self.blend_env_steps and self.kind in ("epsilon", "none"):
            raise ValueError("exploration.blend_env_steps needs kind gaussian, ou or pink")
        return self


class SelfPlaySettings(Section):
    enabled: Annotated[bool, ShapesRows] = False
    """Treat the agents of a `ParallelEnv` as rivals, and train by self-play. An `AECEnv` always
    is."""
    pool_size: Annotated[Count, Field(ge=2, le=256), NeedsGame] = 16
    """The most past policies that are kept as opponents."""
    past_share: Annotated[Share, NeedsGame] = 0.3
    """The share of training games that are against a past policy, the more likely the better it
    does against the present one. The rest are against the present one itself."""
    opponent_noise: Annotated[Share, NeedsGame] = 0.1
    """In each training game, the opponent makes random moves with a probability that is drawn
    log-uniformly, from a hundredth of this up to this."""
    opening_moves: Annotated[Natural, Field(le=1000), NeedsGame] = 4
    """Games in training, and those against past policies, open with up to this many random
    moves."""


class EvalSettings(Section):
    episodes: Annotated[Count, Field(le=100_000), Trait.LIVE] = 10
    """The number of episodes in one evaluation. Where copies of the environment may differ, each
    plays equally many, and at least one."""
    envs: Annotated[Count, Field(le=1024)] = 10
    """The number of environments that the evaluator steps side by side."""
    every_env_steps: Annotated[Count | None, Trait.LIVE] = None
    """Env steps of training between evaluations. Unset: four times the steps that the last
    evaluation took, rising to ten times as the run grows, and down to twice near `run.stop_return`,
    but at least 2,000."""
    max_episode_steps: Annotated[Count | None, Trait.SHAPES_RETURNS] = None
    """Cut an evaluation episode after this many steps, with a warning. Unset: 10,000, unless the
    environment declares a longer limit."""
    attributes: Annotated[Kwargs, Trait.SHAPES_RETURNS, Trait.LIVE] = Field(default_factory=dict)
    """Attributes that evaluation has in place of those in `env.attributes`. They hold it at the
    final task while a curriculum changes that of training."""
    opponents: Annotated[
        tuple[Annotated[Literal["random", "past"], AsKeyword] | Reference, ...],
        Field(min_length=1, max_length=8),
        AsList,
        NeedsGame,
        Trait.CODE,
        Trait.SHAPES_RETURNS,
    ] = ("random", "past")
    """In a game, whom the policy plays `episodes` games against: `random`, its `past` selves, or
    your own `module:function`."""
    opening_moves: Annotated[Natural, Field(le=1000), NeedsGame, Trait.SHAPES_RETURNS] = 0
    """Games against `random` or your own opponent open with up to this many random moves."""
    video_every_s: Positive | None = None
    """Record a video of one episode in `videos/` at the first evaluation, and then at about this
    interval in seconds."""
    video_steps: Annotated[
        Count,
        Field(le=10_000),
        IdleWhen("eval.video_every_s is unset", lambda plan: not plan.eval.video_every_s),
    ] = 1000
    """Cut a video's episode after this many steps."""


class Training(NamedTuple):
    """How a run's environments were numbered. A factory may choose its task by these numbers."""

    actors: int = 1
    envs_each: int = 1
    # Those that `env.task_key` has named.
    tasks: tuple[str, ...] = ()
