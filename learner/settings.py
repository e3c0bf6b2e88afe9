"""The algorithms' hyperparameters, apart from their code so that reading a config needs no
torch."""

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
Encoder = Literal["nature", "small", "board"]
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
    """The number of transitions in the batch of one update (of sequences, with `memory`)."""
    hidden: Annotated[Widths, ShapesNetworks, OfOurNetworks] = (128, 128)
    """The widths of the hidden layers."""
    activation: Annotated[Activation, AsKeyword, ShapesNetworks, OfOurNetworks] = "relu"
    """The activation function of the hidden layers."""
    initializer: Annotated[Initializer, AsKeyword, StartsWeights, OfOurNetworks] = "fan_in"
    """How the weights of dense layers are initialised. `fan_in` is torch's default."""
    layer_norm: Annotated[bool, ShapesNetworks, OfOurPolicy] = False
    """Apply LayerNorm to the policy's hidden layers."""
    residual: Annotated[bool, ShapesNetworks, OfOurPolicy] = False
    """Make the policy's hidden layers residual blocks. The first width is then that of the residual
    path, and each further one the inner width of a normalised block."""
    encoder: Annotated[Encoder, AsKeyword, ShapesNetworks, OfOurNetworks] = "nature"
    """The convolutions for images. `nature` is the DQN paper's network. `small` has two layers and
    a thirteenth of its arithmetic, and in a Q-network amplifies what moves between stacked frames.
    Under 36 pixels a side, both are one smaller network. `board` has 48 filters of 4×4 cells."""
    random_shift: Annotated[Natural, Field(le=64)] = 0
    """Augment each image in a batch by shifting it up to this many pixels each way. It suits
    cameras, and would mislead on a board, a grid or a time window."""
    memory: Annotated[Literal["none", "gru"], AsKeyword, NullIsNone, ShapesNetworks] = "none"
    """Give the networks a recurrent state, for a partially observable task. The replay buffer then
    holds sequences, and each counts as one transition wherever transitions are counted."""
    memory_size: Annotated[Count, Field(le=4096), ShapesNetworks, NeedsMemory] = 64
    """The number of units in the recurrent state."""
    sequence_length: Annotated[Count, Field(ge=2, le=256), ShapesRows, NeedsMemory] = 32
    """The steps of each sequence that are learned from: how far back a gradient reaches."""
    burn_in: Annotated[Natural, ShapesRows, NeedsMemory] = 8
    """Steps at the start of each sequence that only bring its stored recurrent state up to date.
    More than half of `sequence_length` counts as half."""
    policy: Annotated[Reference | None, NamesFactory, Trait.CODE] = None
    """The `module:factory` of your own policy network."""
    optimizer: Annotated[
        Optimizer, AsKeyword, Fixed("the stored optimiser state is of that kind")
    ] = "adam"
    """The optimiser, from `torch.optim`."""
    optimizer_kwargs: Options = Field(default_factory=dict)
    """Keyword arguments for the optimiser, such as `eps` or `momentum`."""
    lr: Annotated[Positive, Trait.LIVE] = 1e-3
    """The learning rate."""
    final_lr: Annotated[NonNegative | None, Trait.LIVE] = None
    """`lr` falls to this by the run's end, and the other learning rates in proportion. Unset: they
    stay constant."""
    max_grad_norm: Positive | None = None
    """Clip each network's gradient to this norm."""
    loss: Annotated[Literal["mse", "huber"], AsKeyword, OfScalarValues] = "mse"
    """The loss of a critic that learns a scalar value, with no atoms."""
    tau: Annotated[Rate, Trait.LIVE] = 0.02
    """The Polyak coefficient: how far the target networks move at each target update. 1 is a hard
    copy."""
    target_period: Count = 1
    """The number of policy updates between updates of the target networks."""
    average_rate: Annotated[Rate, Trait.LIVE] = 0.05
    """The published policy is a Polyak average of the learner's, and moves this far at each policy
    update. 1 publishes the online weights."""
    average_share: Annotated[Share, Trait.LIVE] = 0
    """Lengthen that average as the run goes on, so that it spans this share of all updates so
    far. In a run that has gone live from logs, the share fades as `conservatism` does."""
    normalize_obs: Annotated[bool, ShapesNetworks] = True
    """Standardise real-valued observations by running statistics."""
    sparse_obs: Annotated[bool, ShapesNetworks, NeedsStatistics] = False
    """Scale an observation that is often 0, such as a contact force, by its size when it is not."""
    center_images: Annotated[bool, ShapesNetworks, NeedsStatistics] = False
    """Subtract each channel's running mean from images."""
    stretch_images: Annotated[bool, ShapesNetworks, NeedsStatistics] = True
    """Divide each channel of an image by its highest usual value, and not by the space's bound.
    It is off where your own network reads the images, which then lie in [0, 1]."""
    scale_rewards: Annotated[bool, ShapesNetworks] = True
    """Divide rewards by their running size, so that the other hyperparameters suit any reward
    scale."""
    center_rewards: Annotated[bool, ShapesNetworks] = False
    """Take the mean off rewards before they are scaled, in a way that leaves the best policy as it
    is. Where episodes terminate, a constant reward has meaning, and stays."""
    beta: Annotated[Share, NeedsPriorities] = 0.4
    """The initial importance-sampling exponent of prioritised replay."""
    beta_updates: Annotated[Count, NeedsPriorities] = 100_000
    """The number of updates over which `beta` rises to 1."""

    @model_validator(mode="after")
    def _suits_memory(self) -> Self:
        for name in ("segments", "standardize_rewards") if self.has_memory else ():
            if getattr(self, name):
                raise ValueError(f"algo.memory cannot go with algo.{name}")
        return self

    @property
    def has_own_support(self) -> bool:
        """Whether the user has placed the atoms: in the environment's units, and for a discount
        that they know."""
        return False

    @property
    def has_memory(self) -> bool:
        return self.memory != "none"

    @property
    def has_whole_own_policy(self) -> bool:
        """Whether `policy` leaves none of the built-in layers in the network that acts."""
        return False


class CriticSettings(AlgorithmSettings):
    """Hyperparameters of algorithms with a critic beside the policy."""

    critic_hidden: Annotated[
        Widths | None, Fixed(ShapesNetworks.reason, "same", unset_means="hidden"), OfOurCritic
    ] = None
    """The widths of the critic's hidden layers. Unset: `hidden`."""
    critic_layer_norm: Annotated[bool, ShapesNetworks, OfOurCritic] = False
    """Apply LayerNorm to the critic's hidden layers."""
    critic_residual: Annotated[bool, ShapesNetworks, OfOurCritic] = False
    """Make the critic's hidden layers residual blocks, as `residual` does the policy's."""
    shared_encoder: Annotated[bool, ShapesNetworks] = False
    """Pass images through one shared encoder, which the critic trains and the policy only reads."""
    critic_lr: Annotated[Positive | None, Trait.LIVE] = None
    """The critic's learning rate. Unset: `lr`."""
    critic: Annotated[Reference | None, NamesFactory, Trait.CODE] = None
    """The `module:factory` of your own critic network."""
    policy_period: Count = 1
    """The policy delay: critic updates for each update of the policy and the target networks."""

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


class OfflineSettings(Section):
    """Hyperparameters of algorithms that can learn from logged data alone."""

    conservatism: NonNegative = 0
    """How firmly the policy is kept near the actions in its data. It is 1 with `offline.datasets`,
    and fades as live transitions come."""


class ActorCriticSettings(OfflineSettings, CriticSettings):
    """Hyperparameters of algorithms for continuous actions alone."""


class DeterministicSettings(ActorCriticSettings):
    """Hyperparameters of algorithms whose policy is a plain tanh."""

    saturation_penalty: NonNegative = 1e-3
    """The weight of the squared pre-tanh output in the policy loss. A saturated tanh stops
    learning."""


class CategoricalSettings(Section):
    """Hyperparameters of algorithms whose values may be distributions."""

    atoms: Annotated[Natural, Field(le=1001), ShapesNetworks] = 0
    """The number of atoms of a categorical value distribution, as in C51. 0 learns the mean
    alone."""
    v_min: Annotated[Real | None, PlacesAtoms] = None
    """The value of the lowest atom, in the environment's units. Unset: found from the data, and
    widened."""
    v_max: Annotated[Real | None, PlacesAtoms] = None
    """The value of the highest atom, in the environment's units. Unset: found from the data, and
    widened."""

    @property
    def has_own_support(self) -> bool:
        return (self.v_min, self.v_max) != (None, None)

    @model_validator(mode="after")
    def _has_a_support(self) -> Self:
        if self.atoms == 1:
            raise ValueError("algo.atoms is 0 for a scalar value, or at least 2")
        if not self.atoms and self.has_own_support:
            raise ValueError("algo.v_min and algo.v_max need algo.atoms")
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise ValueError("algo.v_min must be below algo.v_max")
        return self


class TD3Settings(CategoricalSettings, DeterministicSettings):
    target_noise: NonNegative = 0.2
    """The σ of the smoothing noise on the target policy's action."""
    target_noise_clip: NonNegative = 0.5
    """Clip the smoothing noise on the target policy's action to ± this."""
    policy_period: Count = 2
    """The policy delay: critic updates for each update of the policy and the target networks."""


class EntropySettings(CriticSettings):
    """Hyperparameters of algorithms whose policy has an entropy bonus."""

    temperature: Annotated[Positive, StartsTemperature] = 0.05
    """The entropy coefficient α, against scaled rewards. With `learn_temperature`, this is its
    initial value."""
    learn_temperature: bool = True
    """Tune the temperature automatically, to hold the policy at `target_entropy`."""
    temperature_lr: Annotated[Positive | None, NeedsLearnedTemperature, Trait.LIVE] = None
    """The temperature's learning rate. Unset: `lr`."""
    max_temperature: Annotated[Positive | None, NeedsLearnedTemperature, Trait.LIVE] = None
    """A learned temperature stays below this, so that entropy yields where it costs too much
    return. Unset: no limit."""
    target_entropy: Annotated[Real | None, NeedsLearnedTemperature, Trait.LIVE] = None
    """The target entropy of the continuous actions. Unset: minus the number of their dimensions."""


class SACSettings(CategoricalSettings, EntropySettings, ActorCriticSettings):
    critics: Annotated[Count, Field(le=2), ShapesNetworks] = 2
    """The number of critics. With 2, the lower value counts (clipped double Q-learning)."""
    pessimism: Annotated[
        Share | Literal["auto"], IdleWhen("algo.critics is 1", lambda plan: plan.algo.critics == 1)
    ] = 1.0
    """How far the lower of two critics counts: at 0, their mean does. `auto` lowers it from 1 while
    Q is below the returns that follow, which is not known offline or with `env.task_key`."""
    min_temperature: Annotated[Share, NeedsLearnedTemperature, Trait.LIVE] = 0
    """A learned temperature stays above this, so that the policy still explores where rewards are
    flat."""
    target_policy: Annotated[bool, ShapesNetworks] = False
    """Sample next actions from a target copy of the policy."""
    policy_through_target: bool = False
    """Compute the policy loss with the target critics."""


class HybridSACSettings(EntropySettings):
    choice_entropy: Annotated[Rate, Field(lt=1), NeedsLearnedTemperature] = 0.3
    """The target entropy of the discrete actions while exploring, as a share of the entropy of
    uniformly random legal actions."""

    @property
    def has_whole_own_policy(self) -> bool:
        return False


class DDPGSettings(CategoricalSettings, DeterministicSettings):
    pass


class CloningSettings(AlgorithmSettings):
    @property
    def has_whole_own_policy(self) -> bool:
        return self.policy is not None


class DQNSettings(CategoricalSettings, OfflineSettings, AlgorithmSettings):
    double: bool = False
    """Double DQN: choose the next action with the online network, and value it with the target
    network."""
    dueling: Annotated[bool, ShapesNetworks] = False
    """Use a dueling network, which learns a state value and advantages."""
    noisy: Annotated[bool, ShapesNetworks] = False
    """Explore with noisy layers, in place of ε-greedy."""
    munchausen: Share = 0
    """Munchausen DQN: add this share of the action's scaled log-probability to its reward, and
    value the next state softly. It widens the gaps between actions."""
    munchausen_temperature: Annotated[
        Positive, IdleWhen("algo.munchausen is 0", lambda plan: not plan.algo.munchausen)
    ] = 0.03
    """The temperature of Munchausen DQN's softmax over Q-values, in scaled rewards."""
    softmax_temperature: NonNegative = 0
    """Draw each action from the softmax of its Q-value over this, in scaled rewards, even in
    evaluation and export: a mixed strategy. 0 takes the best action."""
    noisy_sigma: Annotated[
        Positive, StartsWeights, IdleWhen("algo.noisy is false", lambda plan: not plan.algo.noisy)
    ] = 0.5
    """The noisy layers' initial σ, before it is divided by the square root of a layer's number of
    inputs."""

    @model_validator(mode="after")
    def _mixes_by_plain_values(self) -> Self:
        if self.softmax_temperature and self.atoms:
            raise ValueError(
                "algo.softmax_temperature, which a simultaneous game needs, cannot go with "
                "algo.atoms. Use --algo dqn"
            )
        return self
