"""The Gymnasium task's settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue

from qrl_fed.config import validators
from qrl_fed.config.fields import (
    Count,
    NameOrObject,
    Positive,
    SettingsGroup,
)


class EnvSettings(SettingsGroup):
    """The Gymnasium task's environment."""

    env: NameOrObject = Field(default=None, description="a Gymnasium id, or a function that makes an environment")
    client_envs: tuple[dict[str, JsonValue], ...] = Field(
        default=(), description="`env`'s keyword arguments for each client; the entries repeat"
    )
    eval_envs: tuple[dict[str, JsonValue], ...] = Field(
        default=(), description="`env`'s keyword arguments for evaluation; if unset, those of `client_envs`"
    )
    eval_episodes: Count = Field(
        default=100, description="evaluation episodes in round 0 and the last round; other rounds use a tenth"
    )
    max_episode_steps: Count | None = Field(
        default=None, description="steps after which an episode is truncated; if unset, `env`'s limit, or 1,000"
    )
    action_masks: bool = Field(default=True, description="take only the actions that `env`'s `action_mask` info allows")
    seed_bits: Annotated[Literal[32, 64], BeforeValidator(validators.parse_integer)] = Field(
        default=32, description="`env`'s seeds fit in a signed integer of this width"
    )
    value_rms: Positive | None = Field(
        default=None, description="scale rewards by the root mean square of a random policy's returns, to this"
    )
    reward_scale: Positive | None = Field(
        default=None, description="factor on `env`'s rewards; if unset, estimated from a random policy"
    )
