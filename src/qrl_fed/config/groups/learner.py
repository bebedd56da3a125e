"""The settings of a client's training."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PlainValidator

from qrl_fed.config.fields import (
    SERIALISE_AS_NAME,
    Constraint,
    Count,
    Fraction,
    Positive,
    format_arguments,
    make_reference,
)
from qrl_fed.config.groups.run import RoundSettings


def _validate_learner(value: object) -> str:
    """Name an object as a call of its constructor. The parentheses distinguish it from a registered name."""
    if isinstance(value, str):
        return value
    if isinstance(value, type) or not callable(getattr(value, "train", None)):
        raise ValueError("it should be a learner's name, or from Python an instance with a `train` method")
    return make_reference(value, f"{type(value).__name__}({format_arguments(value)})")


LearnerSetting = Annotated[Any, PlainValidator(_validate_learner), *SERIALISE_AS_NAME]


class LearnerSettings(RoundSettings):
    """How a client trains."""

    learner: LearnerSetting = Field(
        default="duelling",
        description="`duelling` for a duelling DQN, `dqn`, `sac`, `policy-search`, or from Python a `qrl_fed.Learner`",
    )
    optimiser: Literal["spsa", "adam"] = Field(default="spsa", description="optimiser of the model's parameters")
    learning_rate: Positive = Field(default=0.1, description="size of a normalised step, which decays over the rounds")
    halving_rounds: Positive | None = Field(
        default=3, description="`learning_rate` is divided by 1 + round / this, besides its linear decay"
    )
    step_size: Positive | None = Field(
        default=None, description="an unnormalised learning rate, instead of `learning_rate`"
    )
    reference_clients: Count | None = Field(
        default=10, description="when n > this many clients share a round, `learning_rate` is multiplied by √(n / this)"
    )
    proximal: float = Field(
        default=0, ge=0, le=1e6, description="FedProx's μ, which keeps a client near the global parameters"
    )
    perturbation: Positive = Field(default=0.08, description="size of SPSA's perturbation of each parameter")
    momentum: float = Field(default=0.9, ge=0, lt=1, description="SPSA's momentum")
    clip: Positive = Field(default=1.0, description="maximum gradient norm")
    discount: float = Field(default=0.96, ge=0, lt=1, description="discount factor γ")
    batch: int = Field(default=32, ge=1, le=1024, description="batch size, in transitions")
    memory: Count = Field(default=5000, description="capacity of a client's replay buffer, in transitions")
    update_every: Count = Field(default=2, description="environment steps between gradient updates")
    target_every: Count | None = Field(
        default=None, description="episodes between target network updates; if unset, once a round"
    )
    epsilon_decay: Fraction = Field(
        default=0.95**8, description="factor on ε, the exploration probability, in each round"
    )
    epsilon_episode_decay: Fraction = Field(default=1.0, description="factor on ε in each episode of a round")
    epsilon_min: Fraction = Field(default=0.5, description="minimum of ε")
    explore_steps: Count = Field(
        default=1, description="maximum number of steps for which an exploratory action repeats"
    )
    explore_cut: Fraction | None = Field(default=0.08, description="probability that an exploratory action is CUT")
    advantage_weight: Positive = Field(
        default=0.3, description="the duelling DQN's factor from a difference of outputs to a difference of Q-values"
    )
    advantage_margin: Positive | Literal["auto"] | None = Field(
        default=None,
        description="how far below the best one an output is trained; `auto` is 0.6 for Discrete observations",
    )
    critic_widths: tuple[Annotated[int, Field(ge=1, le=1024)], ...] = Field(
        default=(16,), max_length=8, description="width of each hidden layer of a client's value network"
    )
    entropy: Positive = Field(default=0.2, description="entropy coefficient of soft actor-critic")

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint("perturbation momentum", self.optimiser == "spsa", "optimiser = 'spsa'")
        yield Constraint("learning_rate halving_rounds reference_clients", self.step_size is None, "step_size unset")
        yield Constraint("batch", self.batch <= self.memory, f"memory ≥ batch, not {self.memory}", always=True)
