"""The trajectory task's settings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from qrl_fed.config import validators
from qrl_fed.config.fields import (
    Constraint,
    Count,
    Positive,
)
from qrl_fed.config.groups.run import ClientCountSettings, SplitSeedSettings
from qrl_fed.config.reading import PARSING_KEYS, TIMEZONE_KEYS, ReadSettings

DEFAULT_GRID_KM = 0.5
MIN_LOOKAHEAD = 2  # points; a cut is allowed only once this many have followed it
MAX_LOOKAHEAD = 32  # points; the time of a decision is proportional to the lookahead


class DataSettings(ReadSettings, ClientCountSettings):
    """Which GPS logs to load."""

    data: Annotated[Path | None, BeforeValidator(validators.validate_data_path)] = Field(
        default=None, description="path of the GPS logs; if unset, the synthetic fleet"
    )

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint(" ".join([*PARSING_KEYS, *TIMEZONE_KEYS, "column_rules"]), self.data is not None, "data")


class SplitSettings(SplitSeedSettings):
    """How taxis are split between the server's two sets and the clients."""

    reference_taxis: Count = Field(default=100, description="maximum number of taxis on which the server fits centres")
    validation_taxis: Count = Field(default=100, description="maximum number of taxis on which each round is evaluated")
    client_taxis: Count | None = Field(default=None, description="maximum number of taxis across all clients")
    reference_district: bool = Field(default=False, description="select all reference taxis from one district")


class PartitionSettings(SplitSeedSettings, ClientCountSettings):
    """How the clients' taxis are partitioned among them."""

    partition: Literal["iid", "district", "dirichlet", "skewed", "taxi"] = Field(
        default="iid", description="how taxis are assigned to clients; `taxi` makes each taxi a client"
    )
    districts: int = Field(default=10, ge=1, le=1000, description="number of districts in the Dirichlet partition")
    dirichlet_alpha: Positive = Field(
        default=0.5, description="Dirichlet concentration; a smaller one gives a client fewer districts"
    )
    skew: float = Field(default=1.0, ge=0, le=10, description="under `skewed`, client n's share of taxis is ∝ n^-skew")

    def iter_constraints(self) -> Iterator[Constraint]:
        yield Constraint("districts dirichlet_alpha", self.partition == "dirichlet", "partition = 'dirichlet'")
        yield Constraint("skew", self.partition == "skewed", "partition = 'skewed'")


class ObjectiveSettings(SplitSeedSettings):
    """The trajectory task's objective and reward."""

    objective: str = Field(default="tracking", description="cost function of a segmentation: tracking, routes or paper")
    centres: int = Field(
        default=32, ge=1, le=512, description="k, the number of centres, or the maximum number of routes"
    )
    reach: float | None = Field(
        default=None,
        ge=0.005,
        le=1000,
        description="distance in km within which a taxi follows a route; if unset, fitted to the data",
    )
    grid_km: float = Field(
        default=DEFAULT_GRID_KM,
        ge=0,
        le=100,
        description="cell size in km to which stops are rounded in published positions",
    )
    long_logs: Literal["whole", "capped"] = Field(
        default="whole",
        description="`capped` downsamples a trajectory to 500 points and allows it 50 segments, as RLSTC does",
    )
    # It is None in runs stored before format 4, whose threshold baseline does not try `cut_advantage`.
    lookahead: int | None = Field(
        default=MIN_LOOKAHEAD,
        ge=MIN_LOOKAHEAD,
        le=MAX_LOOKAHEAD,
        description="number of later points that `cut_advantage` reads, and by which a stream's cuts are delayed",
    )
    fit_centres: Literal["server", "fleet"] = Field(
        default="server", description="whose taxis the centres are fitted to"
    )
    price: float = Field(
        default=0.01, ge=1e-6, le=1, description="penalty for each cut, as a fraction of an uncut trajectory's cost"
    )
    reward: Literal["regret", "cost", "delta_od", "shaped"] = Field(default="regret", description="reward function")
    spikes: float = Field(
        default=0, ge=0, le=0.3, description="fraction of training points displaced by an injected GPS spike"
    )
    random_search: bool = Field(default=False, description="also evaluate a random search with the same episode budget")
