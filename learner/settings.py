"""The settings of the algorithms, apart from their code so that reading a config needs no torch."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from repertory.protos.support.settings import (
    AsKeyword,
    AsList,
    Count,
    Fixed,
    IdleWhen,
    Natural,
    NonNegative,
    NullIsNone,
    Options,
    Positive,
    Rate,
    Real,
    Reference,
    ReturnSettings,
    Section,
    ShapesNetworks,
    ShapesRows,
    Share,
    Trait,
)

Widths = Annotated[
    tuple[Annotated[Count, Field(le=16_384)], ...], Field(min_length=1, max_length=32), AsList
]
Activation = Literal["relu", "elu", "gelu", "silu", "tanh", "leaky_relu"]
Initializer = Literal["fan_in", "xavier", "he", "orthogonal"]
Optimizer = Literal["adam", "adamw", "adamax", "radam", "rmsprop", "adadelta", "sgd"]

NamesFactory = Fixed(ShapesNetworks.reason, "set in both")
StartsWeights = Fixed(
    "it only sets the first weights, which the stored ones replace", "same if given"
)
PlacesAtoms = Fixed("the stored networks put their atoms by it", "same if given")
StartsTemperature = Fixed(
    "a learned temperature goes on from the stored one. To hold it at a new value, also set "
    "algo.learn_temperature to false",
    "same if given",
    only_with="learn_temperature",
)

NeedsPriorities = IdleWhen("replay.prioritized is false", lambda plan: not plan.replay.prioritized)
NeedsMemory = IdleWhen("algo.memory is none", lambda plan: not plan.algo.has_memory)
NeedsStatistics = IdleWhen("algo.normalize_obs is false", lambda plan: not plan.algo.normalize_obs)
NeedsLearnedTemperature = IdleWhen(
    "algo.learn_temperature is false", lambda plan: not plan.algo.learn_temperature
)
OfScalarValues = IdleWhen("algo.atoms is set", lambda plan: getattr(plan.algo, "atoms", 0))
OfOurCritic = IdleWhen("algo.critic is your own", lambda plan: plan.algo.critic)
OfOurPolicy = IdleWhen("algo.policy is your own", lambda plan: plan.algo.has_whole_own_policy)
OfOurNetworks = IdleWhen(
    "all networks are your own", lambda plan: plan.algo.has_whole_own_policy and plan.algo.critic
)


class AlgorithmSettings(ReturnSettings):
    name: Annotated[str, Fixed(ShapesNetworks.reason), Trait.CODE] = "auto"
    """The algorithm, or the `module:Class` of your own. Unset: the one that suits the actions."""
    batch_size: Annotated[Count, Field(le=65_536)] = 256
    """Rows in one update."""
    hidden: Annotated[Widths, ShapesNetworks, OfOurNetworks] = (128, 128)
    """Widths of the hidden layers."""
    activation: Annotated[Activation, AsKeyword, ShapesNetworks, OfOurNetworks] = "relu"
    """Of the hidden layers."""
    initializer: Annotated[Initializer, AsKeyword, StartsWeights, OfOurNetworks] = "fan_in"
    """Of dense weights. `fan_in` is torch's own."""
    layer_norm: Annotated[bool, ShapesNetworks, OfOurPolicy] = False
    """LayerNorm on the hidden layers of the policy."""
    residual: Annotated[bool, ShapesNetworks, OfOurPolicy] = False
    """Make the policy's hidden layers residual. The first width is then that of the path, and each
    further one the inner width of a normalised block on it."""
    random_shift: Annotated[Natural, Field(le=64)] = 0
    """Move each image in a batch by up to this many pixels each way. It suits cameras, and would
    mislead on a board, a grid or a time window."""
    memory: Annotated[Literal["none", "gru"], AsKeyword, NullIsNone, ShapesNetworks] = "none"
    """Give the networks a recurrent state, for a task that one observation does not describe. A row
    of replay is then a sequence."""
    memory_size: Annotated[Count, Field(le=4096), ShapesNetworks, NeedsMemory] = 64
    """Units of that state."""
    sequence_length: Annotated[Count, Field(ge=2, le=256), ShapesRows, NeedsMemory] = 32
    """Steps of a sequence that are learned from: how far back a gradient reaches."""
    burn_in: Annotated[Natural, ShapesRows, NeedsMemory] = 8
    """Steps before them, which only bring the stored state up to date. More than half of
    `sequence_length` counts as half."""
    policy: Annotated[Reference | None, NamesFactory, Trait.CODE] = None
    """`module:factory` of your own policy network."""
    optimizer: Annotated[
        Optimizer, AsKeyword, Fixed("the stored optimiser state is of that kind")
    ] = "adam"
    """From `torch.optim`."""
    optimizer_kwargs: Options = Field(default_factory=dict)
    """Passed to it, such as `eps` or `momentum`."""
    lr: Positive = 1e-3
    """Learning rate."""
    final_lr: NonNegative | None = None
    """`lr` falls to this by the run's end, and the other rates in proportion. Unset: they stay."""
    max_grad_norm: Positive | None = None
    """Clip each network's gradient to this norm."""
    loss: Annotated[Literal["mse", "huber"], AsKeyword, OfScalarValues] = "mse"
    """Of a scalar critic."""
    tau: Rate = 0.02
    """How far targets move at each target update. 1 copies."""
    target_period: Count = 1
    """Policy updates between target updates."""
    average_rate: Rate = 0.05
    """How far the published Polyak average moves at each policy update. 1 publishes the online
    weights."""
    normalize_obs: Annotated[bool, ShapesNetworks] = True
    """Standardise real-valued observations by running statistics."""
    sparse_obs: Annotated[bool, ShapesNetworks, NeedsStatistics] = False
    """Scale an element that is often 0, such as a contact force, by its size when it is not."""
    center_images: Annotated[bool, ShapesNetworks, NeedsStatistics] = False
    """Take each channel's running mean off an image."""
    stretch_images: Annotated[bool, ShapesNetworks, NeedsStatistics] = True
    """Divide each channel of an image by its highest usual value, and not by the space's bound.
    It is off where your own network reads the images, which then lie in [0, 1]."""
    scale_rewards: Annotated[bool, ShapesNetworks] = True
    """Divide rewards by their running size, so that other settings suit any reward scale."""
    beta: Annotated[Share, NeedsPriorities] = 0.4
    """With prioritised replay, the first exponent on importance weights."""
    beta_updates: Annotated[Count, NeedsPriorities] = 100_000
    """Updates over which `beta` rises to 1."""

    @model_validator(mode="after")
    def _suits_memory(self) -> Self:
        for name in ("segments", "standardize_rewards") if self.has_memory else ():
            if getattr(self, name):
                raise ValueError(f"algo.memory cannot go with algo.{name}")
        return self

    @property
    def has_memory(self) -> bool:
        return self.memory != "none"

    @property
    def has_whole_own_policy(self) -> bool:
        """Whether `policy` leaves none of the built-in layers in the network that acts."""
        return False


class CriticSettings(AlgorithmSettings):
    """For algorithms with a critic beside the policy."""

    critic_hidden: Annotated[
        Widths | None, Fixed(ShapesNetworks.reason, "same", unset_means="hidden"), OfOurCritic
    ] = None
    """The critic's widths. Unset: `hidden`."""
    critic_layer_norm: Annotated[bool, ShapesNetworks, OfOurCritic] = False
    """LayerNorm on the hidden layers of the critic."""
    critic_residual: Annotated[bool, ShapesNetworks, OfOurCritic] = False
    """Make the critic's hidden layers residual, likewise."""
    shared_encoder: Annotated[bool, ShapesNetworks] = False
    """Images go through one encoder, which the critic trains and the policy only reads."""
    critic_lr: Positive | None = None
    """The critic's learning rate. Unset: `lr`."""
    critic: Annotated[Reference | None, NamesFactory, Trait.CODE] = None
    """`module:factory` of your own critic network."""
    policy_period: Count = 1
    """Critic updates for each update of the policy and the targets."""

    @model_validator(mode="after")
    def _has_one_encoder(self) -> Self:
        if self.shared_encoder and (self.policy or self.critic):
            raise ValueError(
                "algo.shared_encoder cannot go with algo.policy or algo.critic, which read the "
                "images themselves"
            )
        return self

    @property
    def has_whole_own_policy(self) -> bool:
        return self.policy is not None


class DeterministicSettings(CriticSettings):
    """For algorithms whose policy is a plain tanh."""

    saturation_penalty: NonNegative = 1e-3
    """Weight of the squared pre-tanh output in the policy loss. A saturated tanh stops learning."""


class CategoricalSettings(Section):
    """For algorithms whose values may be distributions."""

    atoms: Annotated[Natural, Field(le=1001), ShapesNetworks] = 0
    """Atoms of a categorical value distribution. 0 learns the mean alone."""
    v_min: Annotated[Real | None, PlacesAtoms] = None
    """Lowest atom, in the environment's units. Unset: found from the data, and widened."""
    v_max: Annotated[Real | None, PlacesAtoms] = None
    """Highest atom, likewise."""

    @model_validator(mode="after")
    def _has_a_support(self) -> Self:
        if self.atoms == 1:
            raise ValueError("algo.atoms is 0 for a scalar value, or at least 2")
        if not self.atoms and (self.v_min, self.v_max) != (None, None):
            raise ValueError("algo.v_min and algo.v_max need algo.atoms")
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError("algo.v_min must be below algo.v_max")
        return self


class TD3Settings(CategoricalSettings, DeterministicSettings):
    target_noise: NonNegative = 0.2
    """σ of the noise on the target action."""
    target_noise_clip: NonNegative = 0.5
    """That noise is clipped to ± this."""
    policy_period: Count = 2
    """Critic updates for each update of the policy and the targets."""


class EntropySettings(CriticSettings):
    """For algorithms whose policy is paid for its entropy."""

    temperature: Annotated[Positive, StartsTemperature] = 0.05
    """The entropy's weight against scaled rewards: its first value, or its only one."""
    learn_temperature: bool = True
    """Adjust it to hold the policy at `target_entropy`."""
    temperature_lr: Annotated[Positive | None, NeedsLearnedTemperature] = None
    """Its learning rate. Unset: `lr`."""
    target_entropy: Annotated[Real | None, NeedsLearnedTemperature] = None
    """Of the amounts. Unset: minus their number."""


class SACSettings(CategoricalSettings, EntropySettings):
    critics: Annotated[Count, Field(le=2), ShapesNetworks] = 2
    """With 2, the lower value counts."""
    min_temperature: Annotated[Share, NeedsLearnedTemperature] = 0
    """A learned temperature stays above this, so that it still explores where rewards are flat."""
    target_policy: Annotated[bool, ShapesNetworks] = False
    """Draw next actions from a target policy."""
    policy_through_target: bool = False
    """Take the policy loss through the target critics."""


class HybridSACSettings(EntropySettings):
    choice_entropy: Annotated[Rate, Field(lt=1), NeedsLearnedTemperature] = 0.3
    """The choices' target entropy while exploring, as a share of that of random legal ones."""

    @property
    def has_whole_own_policy(self) -> bool:
        return False


class DDPGSettings(CategoricalSettings, DeterministicSettings):
    pass


class DQNSettings(CategoricalSettings, AlgorithmSettings):
    double: bool = False
    """Choose the next action with the online network, and value it with the target."""
    dueling: Annotated[bool, ShapesNetworks] = False
    """Learn a state value and advantages."""
    noisy: Annotated[bool, ShapesNetworks] = False
    """Explore with noisy layers, in place of ε-greedy."""
    munchausen: Share = 0
    """Add this share of the action's scaled log-probability to its reward, and value the next
    state softly. It widens the gaps between actions."""
    munchausen_temperature: Annotated[
        Positive, IdleWhen("algo.munchausen is 0", lambda plan: not plan.algo.munchausen)
    ] = 0.03
    """Of that softmax over values, in scaled rewards."""
    noisy_sigma: Annotated[
        Positive, StartsWeights, IdleWhen("algo.noisy is false", lambda plan: not plan.algo.noisy)
    ] = 0.5
    """Their first deviation, before it is divided by the root of the layer's inputs."""
