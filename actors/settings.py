"""The `env`, `exploration` and `eval` sections of the config."""

from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from repertory.protos.support.arguments import code_named_in
from repertory.protos.support.settings import (
    AsKeyword,
    AsList,
    Count,
    IdleWhen,
    Kwargs,
    NonNegative,
    NullIsNone,
    Positive,
    Rate,
    Real,
    Reference,
    Section,
    ShapesNetworks,
    ShapesRows,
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

OfOneScale = IdleWhen("exploration.scale_range is set", lambda plan: plan.exploration.scale_range)


class EnvSettings(Section):
    id: Annotated[str, Field(min_length=1), ShapesRows, Trait.CODE]
    """A Gymnasium id, `module:Id`, `module:factory`, `dm_control/DOMAIN-TASK` or `bsuite/ID`. With
    `remote`, only outside actors have environments."""
    kwargs: Annotated[Kwargs, Trait.SHAPES_RETURNS, Trait.SECRET] = Field(default_factory=dict)
    """Passed to the environment or factory."""
    wrappers: Annotated[
        tuple[Wrapper, ...], AsList, Trait.CODE, Trait.SHAPES_RETURNS, Trait.SECRET
    ] = ()
    """Applied in order: each is `module:Class`, or a mapping with `id` and `kwargs`."""
    frame_stack: Annotated[Count, Field(le=64), ShapesNetworks] = 1
    """Consecutive observations that the networks see together."""
    max_episode_steps: Annotated[Count | None, Trait.SHAPES_RETURNS] = None
    """Truncate episodes after this many of the simulator's steps, not at a registered limit."""
    action_repeat: Annotated[Count, Field(le=1000), ShapesRows] = 1
    """Hold each action for this many of the simulator's steps, and sum their rewards. Together they
    count as one env step."""
    pixels: Annotated[Annotated[Count, Field(ge=8, le=1024)] | None, ShapesNetworks] = None
    """Observe the environment's picture alone, as a square with this side. `frame_stack` is then 3
    unless it is given."""
    critic_only: Annotated[Keys, ShapesNetworks] = ()
    """Keys of the observation that only critics see. Dots reach nested ones, as in `arm.force`."""
    ignore: Annotated[Keys, ShapesNetworks] = ()
    """Keys of the observation that nothing sees. They may be of any space."""
    read_as: Annotated[dict[str, Reading] | Reading | None, ShapesNetworks] = None
    """`vector`, `channels_first` or `channels_last`, for arrays of two or more axes: for all, or by
    key. Unset: by shape and bounds."""
    action_bounds: Annotated[Annotated[tuple[Bound, Bound], AsList] | None, ShapesRows] = None
    """`low,high`, for where a Box of actions has no bound. Each is a number, or a list with one
    for each element."""
    action_masks: Annotated[bool, ShapesRows] = True
    """Apply the environment's action mask, if it has one."""
    info_keys: Annotated[Keys, Field(max_length=32)] = ()
    """Numbers in the `info` of an episode's last step to report. Dots reach nested ones."""
    one_per_process: bool = False
    """The simulator allows only one copy in a process. `actors.envs` and `eval.envs` are then 1."""
    autoreset_mode: Annotated[Autoreset | None, AsKeyword] = None
    """When a `VectorEnv` that does not say so resets: `next_step`, `same_step` or `disabled`."""

    @property
    def references(self) -> list[str]:
        """Whatever may name the user's own code."""
        kwargs = [self.kwargs, *(wrapper.kwargs for wrapper in self.wrappers)]
        return [self.id, *(wrapper.id for wrapper in self.wrappers), *code_named_in(kwargs)]


class ExplorationSettings(Section):
    kind: Annotated[Literal["gaussian", "ou", "pink", "epsilon", "none"], AsKeyword, NullIsNone] = (
        "gaussian"
    )
    """Noise on the policy's actions. `epsilon` swaps them for random ones."""
    scale: Annotated[NonNegative, OfOneScale] = 0.3
    """σ, in half-ranges of each action element, or ε."""
    final_scale: Annotated[NonNegative | None, OfOneScale] = None
    """Move the scale linearly to this over `decay_env_steps`."""
    decay_env_steps: Annotated[
        Count,
        IdleWhen(
            "exploration.final_scale is unset", lambda plan: plan.exploration.final_scale is None
        ),
    ] = 50_000
    """Length of that schedule, in env steps of the whole run."""
    scale_range: Annotated[tuple[Positive, Positive], AsList] | None = None
    """In place of the above, draw a scale log-uniformly for each environment and episode."""
    ou_theta: Annotated[
        Rate, IdleWhen("exploration.kind is not ou", lambda plan: plan.exploration.kind != "ou")
    ] = 0.15
    """Pull of Ornstein-Uhlenbeck noise towards 0, per step."""
    hold_steps: Annotated[Count, Field(le=1000)] = 1
    """Keep each draw of Gaussian noise, a policy's own included, for k steps. k runs from 1 to
    this, with a chance in proportion to 1/k²."""
    blend_env_steps: Count | None = None
    """Act by `p·policy + (1−p)·noise`, with p rising from 0 to 1 over this many env steps."""
    random_warmup: bool = True
    """Act uniformly at random until the first update."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        low, high = self.scale_range or (0.0, 0.0)
        if low > high:
            raise ValueError("exploration.scale_range goes from low to high")
        if self.kind == "epsilon" and max(self.scale, self.final_scale or 0, high) > 1:
            raise ValueError("with exploration.kind epsilon, scales are chances: at most 1")
        for name in ("scale", "final_scale", "scale_range") if self.kind == "none" else ():
            if name in self.model_fields_set and getattr(self, name):
                raise ValueError(
                    f"exploration.{name} has no effect while exploration.kind is none. Choose a "
                    f"kind, or set it to {0 if name == 'scale' else 'null'}"
                )
        if self.blend_env_steps and self.kind in ("epsilon", "none"):
            raise ValueError("exploration.blend_env_steps needs kind gaussian, ou or pink")
        return self


class EvalSettings(Section):
    episodes: Annotated[Count, Field(le=100_000)] = 10
    """Episodes in one evaluation. Where copies may differ, each plays as many, and at least one."""
    envs: Annotated[Count, Field(le=1024)] = 10
    """Environments that the evaluator steps side by side."""
    every_env_steps: Count | None = None
    """Training steps between evaluations. Unset: four times what the last evaluation took, rising
    to ten times as the run grows, and down to twice near `run.stop_return`. At least 2,000."""
    max_episode_steps: Annotated[Count | None, Trait.SHAPES_RETURNS] = None
    """An evaluation episode is cut here, with a warning. Unset: at 10,000, unless the environment
    declares a longer limit."""
    video_every_s: Positive | None = None
    """Film one episode into `videos/` at the first evaluation, and then about this often."""
    video_steps: Annotated[
        Count,
        Field(le=10_000),
        IdleWhen("eval.video_every_s is unset", lambda plan: not plan.eval.video_every_s),
    ] = 1000
    """A filmed episode is cut here."""


class Training(NamedTuple):
    """How a run's environments were numbered. A factory may choose its task by these numbers."""

    actors: int = 1
    envs_each: int = 1
