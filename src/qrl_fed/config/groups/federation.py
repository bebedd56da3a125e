"""The settings of the server's rounds, and of the simulated fleet."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from qrl_fed.config.fields import (
    Constraint,
    Count,
    Fraction,
    NameOrObject,
    Positive,
)
from qrl_fed.config.groups.run import RoundSettings, SeedSettings

MIN_SECAGG_CLIENTS = 3  # the summed sines and cosines of two clients would reveal both angles
MIN_REFIT_CLIENTS = 5  # in a secure sum of positions, which are more sensitive than parameters
_PER_CLIENT_KEYS = "score_clients personalise_episodes"


class FederationSettings(RoundSettings):
    """How the server samples clients and aggregates their replies."""

    mode: Literal["federated", "centralised", "local"] = Field(
        default="federated", description="federated training, one model on pooled data, or one model for each client"
    )
    episodes: Count = Field(default=80, description="total episodes in a round; each client runs at least one")
    steps: Count | None = Field(
        default=None, description="with `env`, total steps in a round, to which `episodes` adapts after the first"
    )
    per_round: Count | None = Field(default=None, description="clients sampled in each round; if unset, all")
    quorum: float = Field(
        default=1.0, gt=0, le=1, description="a round ends once this fraction of its clients has replied"
    )
    deadline: Positive = Field(default=300.0, description="timeout of a round, in real or simulated seconds")
    max_weight: Positive = Field(default=10_000.0, description="maximum aggregation weight of a reply, in trajectories")
    aggregator: str = Field(
        default="mean", description="mean, median, trimmed, plain, fedadam, fedyogi, krum, multikrum or bulyan"
    )
    strategy: NameOrObject = Field(
        default=None, description="from Python, a Flower Strategy or a FedAvg subclass instead of `aggregator`"
    )
    trim: float = Field(
        default=0.2, ge=0, lt=0.5, description="fraction of replies that a robust aggregator treats as outliers"
    )
    server_rate: Positive | None = Field(
        default=None, description="η of fedadam and fedyogi; if unset, Flower's default"
    )
    server_momentum: float = Field(default=0, ge=0, lt=1, description="momentum of the server's updates")
    buffer: Count | None = Field(default=None, description="train asynchronously, aggregating after this many replies")
    staleness: float = Field(
        default=0.5, ge=0, le=10, description="a reply that is s rounds old has weight (1 + s)^-staleness"
    )
    secure: bool = Field(default=False, description="secure aggregation: the server sees only the sum of the replies")
    score_clients: bool = Field(default=False, description="record each client's score in each round")
    personalise_episodes: int = Field(
        default=0, ge=0, le=1_000_000, description="episodes for which each client fine-tunes the final model"
    )

    def count_round_replies(self, client_count: int) -> int:
        """Return the number of replies in a round in which every reply arrives."""
        return self.buffer or min(self.per_round or client_count, client_count)

    def count_episode_shares(self, client_count: int) -> int:
        """Return the number of shares into which a round's episodes are divided before the results are averaged."""
        if self.mode != "federated":
            return 1
        return min(self.count_round_replies(client_count), self.episodes)

    def compute_episode_budget(self, client_count: int) -> int:
        """Return the number of episodes in a whole run in which every reply arrives."""
        return self.rounds * max(self.episodes, self.count_round_replies(client_count))

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint(
            "aggregator strategy server_momentum buffer secure", self.mode == "federated", "mode = 'federated'"
        )
        yield Constraint("aggregator strategy buffer", not self.secure, "secure = false: it reads each client's reply")
        yield Constraint("aggregator server_momentum buffer", self.strategy is None, "strategy unset")
        is_robust = self.aggregator in ("trimmed", "krum", "multikrum", "bulyan")
        yield Constraint("trim", is_robust, "aggregator = 'trimmed', 'krum', 'multikrum' or 'bulyan'")
        yield Constraint(
            "server_rate", self.aggregator in ("fedadam", "fedyogi"), "aggregator = 'fedadam' or 'fedyogi'"
        )
        yield Constraint("score_clients", self.mode != "centralised", "mode = 'federated' or 'local'")
        yield Constraint("personalise_episodes", self.mode == "federated", "mode = 'federated'")
        yield Constraint(_PER_CLIENT_KEYS, not self.secure, "secure = false: it gives results for each client")
        yield Constraint("staleness", self.buffer is not None, "buffer")
        yield Constraint("quorum", self.buffer is None, "buffer unset")


class PrivacySettings(FederationSettings):
    """Client-level differential privacy."""

    privacy_epsilon: Positive | None = Field(default=None, description="ε of client-level differential privacy")
    privacy_delta: float = Field(default=1e-5, gt=0, lt=1, description="δ of client-level differential privacy")
    privacy_clip: Positive = Field(
        default=0.3, description="maximum norm of a client's update under differential privacy"
    )

    def iter_constraints(self) -> Iterator[Constraint]:
        is_private = self.privacy_epsilon is not None
        yield Constraint("privacy_epsilon", self.mode == "federated", "mode = 'federated'")
        yield Constraint("aggregator buffer quorum max_weight", not is_private, "privacy_epsilon unset")
        yield Constraint(
            "strategy", not is_private, "privacy_epsilon unset: it reads each reply, which voids the guarantee"
        )
        yield Constraint(
            "secure", not is_private, "privacy_epsilon unset: one client can abort a sum, voiding the guarantee"
        )
        yield Constraint(_PER_CLIENT_KEYS, not is_private, "privacy_epsilon unset: it gives results for each client")
        yield Constraint("privacy_clip privacy_delta", is_private, "privacy_epsilon")


class EdgeSettings(SeedSettings):
    """The simulated devices, links and faults."""

    devices: dict[str, Positive] = Field(
        default={}, description="device classes and their shares; if unset, computation takes no time"
    )
    links: dict[str, Positive] = Field(
        default={}, description="network links and their shares; if unset, transfers take no time"
    )
    charge_shots_and_noise: bool = Field(
        default=True, description="whether a device's computing time includes shots and noise, or only ideal gates"
    )
    interval: float = Field(
        default=0, ge=0, le=1e9, description="minimum simulated seconds between the starts of two rounds"
    )
    dropout: Fraction = Field(default=0, description="probability that a sampled client never replies")
    availability: Literal["always", "log"] = Field(
        default="always", description="under `log`, a client is online only while its taxis were logging"
    )
    hostile: Fraction = Field(default=0, description="fraction of clients that are Byzantine")
    attack: Literal["random", "flipped", "colluding"] = Field(
        default="flipped", description="the update that Byzantine clients send"
    )

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint("charge_shots_and_noise", bool(self.devices), "devices")
        yield Constraint("attack", self.hostile > 0, "hostile above 0")
