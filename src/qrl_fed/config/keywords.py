"""The settings as keyword arguments, for editors and type checkers.

Generated from `Config` by `python -m qrl_fed.config.generate_keywords`. Do not edit it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict


class Settings(TypedDict, total=False):
    task: str
    init_from: Any
    clients: int
    taxis: int | None
    skip_taxis: int
    id_column: str | int | None
    time_column: str | int | None
    lat_column: str | int | None
    lon_column: str | int | None
    trip_column: str | int | None
    valid_column: str | int | None
    date_format: str | None
    coordinate_unit: Literal["degrees", "ddmm", "semicircles", "e5", "e6", "e7"] | None
    source_timezone: str | None
    timezone: str | None
    max_gap_minutes: float
    max_speed_kmh: float
    column_rules: Literal["current", "legacy"]
    data: Any
    split_seed: int
    reference_taxis: int
    validation_taxis: int
    client_taxis: int | None
    reference_district: bool
    partition: Literal["iid", "district", "dirichlet", "skewed", "taxi"]
    districts: int
    dirichlet_alpha: float
    skew: float
    objective: str
    centres: int
    reach: float | None
    grid_km: float
    long_logs: Literal["whole", "capped"]
    lookahead: int | None
    fit_centres: Literal["server", "fleet"]
    price: float
    reward: Literal["regret", "cost", "delta_od", "shaped"]
    spikes: float
    random_search: bool
    env: Any
    client_envs: Sequence[Mapping[str, Any]]
    eval_envs: Sequence[Mapping[str, Any]]
    eval_episodes: int
    max_episode_steps: int | None
    action_masks: bool
    seed_bits: Literal[32, 64]
    value_rms: float | None
    reward_scale: float | None
    version: str
    model: str
    hidden_widths: Sequence[int]
    circuit: Any
    observables: Any
    features: str | Sequence[str]
    scales: Mapping[str, float] | None
    layers: int | None
    head: bool
    entanglement: Literal["linear", "ring", "none"]
    encoding: Literal["arctan", "linear", "sigmoid", "reciprocal", "none"]
    skip: bool
    drop: bool
    shadow: bool
    init_range: float
    backend: Any
    shots: int
    eval_shots: int
    adaptive_shots: bool
    noise: Any
    mitigation: bool
    bits: Literal[8, 16, 32]
    client_settings: Sequence[Any]
    seed: int
    rounds: int
    learner: Any
    optimiser: Literal["spsa", "adam"]
    learning_rate: float
    halving_rounds: float | None
    step_size: float | None
    reference_clients: int | None
    proximal: float
    perturbation: float
    momentum: float
    clip: float
    discount: float
    batch: int
    memory: int
    update_every: int
    target_every: int | None
    epsilon_decay: float
    epsilon_episode_decay: float
    epsilon_min: float
    explore_steps: int
    explore_cut: float | None
    advantage_weight: float
    advantage_margin: float | str | None
    critic_widths: Sequence[int]
    entropy: float
    mode: Literal["federated", "centralised", "local"]
    episodes: int
    steps: int | None
    per_round: int | None
    quorum: float
    deadline: float
    max_weight: float
    aggregator: str
    strategy: Any
    trim: float
    server_rate: float | None
    server_momentum: float
    buffer: int | None
    staleness: float
    secure: bool
    score_clients: bool
    personalise_episodes: int
    privacy_epsilon: float | None
    privacy_delta: float
    privacy_clip: float
    devices: Mapping[str, float]
    links: Mapping[str, float]
    charge_shots_and_noise: bool
    interval: float
    dropout: float
    availability: Literal["always", "log"]
    hostile: float
    attack: Literal["random", "flipped", "colluding"]
    engine: Literal["local", "ray"]
    workers: int | None
    ray_address: str | None
    max_jobs: int | None
    show_trajectories: bool
