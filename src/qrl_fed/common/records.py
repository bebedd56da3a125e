"""The schemas of result.json and experiment.json. docs/formats.md describes each key.

Stored files are validated against these types, so a key that an earlier format lacks must not be required.
"""

from typing import Any, Literal, NotRequired, Required, TypedDict

# The mean and the minimum return over an environment's variants. `return` is a keyword, hence the functional syntax.
_Returns = TypedDict("_Returns", {"return": float, "worst_return": float}, total=False)


class Score(_Returns, total=False):
    """The evaluation metrics of a policy or a baseline. Only `cost` is common to all tasks."""

    cost: Required[float]  # lower is better
    gap_closed: float | None
    coverage: float  # under the objective `routes`
    val_cr: float
    od: float
    sse: float
    cut_pct: float
    longest_share: float
    segments: float  # under mode = "local", a mean over the clients' policies
    q_margin: float
    drop_pct: float
    skip_pct: float
    rule: str  # of a baseline
    client_cost: float  # this and the following keys are the mean and the worst of the clients' own scores
    worst_client_cost: float
    client_return: float
    worst_client_return: float


class SearchScore(Score):
    """The score of the best candidate of a random search."""

    candidates: int
    episodes: int


class DropScore(Score):
    """A score on logs with injected spikes, and how well the DROP action detected them."""

    spikes: int
    drops: int
    precision: float | None
    recall: float | None


class RoundMetrics(TypedDict, total=False):
    """A round's training metrics. Round 0 has none, and differential privacy may redact them."""

    sampled: int
    clients: list[int]
    late: list[int]
    why_late: list[list[str]]  # on a simulated clock: the device, link and reason of each late client
    refused: dict[str, int]
    kept_model: bool
    episodes: int
    steps: int
    updates: int
    circuits: int
    shots: int
    episode_return: float  # this and `loss` are means over the clients
    loss: float
    clock_seconds: float  # this, `bytes` and `joules` exist only on a simulated clock
    bytes: int
    joules: float


class RoundRecord(Score, RoundMetrics):
    round: int
    client_scores: NotRequired[list[float | None]]  # the task's metric, by client; None if it is undefined


class PersonalisedClient(TypedDict):
    """One client's value of the task's metric before and after personalisation, and its resulting parameters."""

    before: float | None
    after: float | None
    rounds: int  # the rounds of personalisation in which its reply was accepted
    parameters: list[float]


class Personalisation(TypedDict):
    """The outcome of `personalise_episodes`."""

    before: Score  # of the final global policy
    after: Score  # a mean over the clients' policies, as under mode = "local"
    clients: list[PersonalisedClient]
    rounds: list[RoundMetrics]


class ReadSummary(TypedDict):
    """What was read from the GPS logs, and what was dropped. docs/data.md describes each key."""

    found: list[str]
    taxis_read: int
    taxis: int
    trajectories: int
    points_read: int
    points_kept: int
    dropped: dict[str, int]
    taxis_dropped: dict[str, int]
    taxis_merged: int
    examples: dict[str, str]
    skipped: dict[str, int]
    unread: list[str]


class SplitSummary(TypedDict):
    """Counts of the reference, validation or client taxis, inside and outside the centres' area and dates."""

    taxis: int
    points: int
    taxis_outside: int
    points_outside: int
    points_thinned: NotRequired[int]  # absent before format 3
    trajectories_split: NotRequired[int]


class LoadSummary(TypedDict):
    reading: NotRequired[ReadSummary]  # omitted under differential privacy if it covers the clients' logs
    parts: dict[str, SplitSummary]


class DataSummary(TypedDict, total=False):
    source: Required[str]
    reference: int
    validation: int
    clients: int
    server_digest: str
    account: LoadSummary
    digest: str  # of all the logs, in an experiment


class Participation(TypedDict):
    """Client participation in the secure sums that refit the centres."""

    asked: int  # clients that were queried
    clients: int  # clients in a sum or, if no sum completed, clients that consented
    passes: int  # passes that moved a vertex; if 0, the server's centres are unchanged


class RefitSummary(Participation):
    """Scores of the `optimum` and the `policy` under each set of centres.

    Both are normalised so that never cutting costs 1 under the server's centres.
    """

    server: dict[str, Score]
    fleet: dict[str, Score]


class ReturnComparison(TypedDict):
    """The trained policy's return minus a baseline's, on the same evaluation seeds."""

    episodes: int  # the number of paired episodes
    difference: float  # the mean
    p: float  # of a two-sided paired permutation test


class Truncation(TypedDict):
    """The server's episodes that the step limit ended. The keys are "policy", "untrained" and "random"."""

    step_limit: int
    episodes: dict[str, int]
    truncated: dict[str, int]


class TaskResults(TypedDict):
    """The task's part of result.json."""

    data: DataSummary
    baselines: dict[str, Score]
    spiked: NotRequired[DropScore]
    refit: NotRequired[RefitSummary]
    returns: NotRequired[list[float]]  # on each variant of an environment
    comparisons: NotRequired[dict[str, ReturnComparison]]  # on an environment, with "untrained" and "random"
    truncation: NotRequired[Truncation]


class RoutingSummary(TypedDict):
    """How the circuit was transpiled for a device."""

    device: str
    layout: list[int]  # the physical qubits that are used
    read: list[int]  # the physical qubit on which each logical qubit is measured
    gates: dict[str, int]  # counts of the device's native gates
    added: int  # two-qubit gates that routing added


class ModelSummary(TypedDict):
    parameters: int
    live_parameters: int
    value_network_parameters: NotRequired[int]  # classical, on each client; unknown only for some earlier runs
    payload_bytes: int
    reply_bits_per_episode: NotRequired[int]  # if a client replies with these instead of parameters
    setup_bytes: int
    angles: int
    live: list[int]
    features: list[str]
    live_features: list[str]
    routing: NotRequired[RoutingSummary]


class Timing(TypedDict):
    updates: int
    train_seconds: float
    total_seconds: float


class Result(TaskResults):
    """The contents of result.json."""

    format: int
    config: dict[str, Any]  # every setting
    env: dict[str, Any]
    deployed: bool
    server_folder: NotRequired[str]
    parameters: list[float]
    model: ModelSummary
    rounds: list[RoundRecord]
    best_round: int
    client_angles: list[list[float]]
    timing: Timing
    privacy: NotRequired[dict[str, float]]
    personalisation: NotRequired[Personalisation]


Cell = str | bool | float | None
Row = dict[str, Cell]  # a row of a CSV file or a DataFrame
ScoreValues = dict[str, float | None]  # the numeric fields of a score
ClientMetric = Literal["client_cost", "worst_client_cost", "client_return", "worst_client_return"]
# The metrics of a paired test.
Metric = Literal["cost", "return", "worst_return", ClientMetric, "clock_seconds", "bytes", "joules"]
RETURN_METRICS = ("return", "worst_return", "client_return", "worst_client_return")  # for which higher is better
TestFamilyName = Literal["headline", "other", "baseline"]
Verdict = Literal["lower", "higher", "equal", "unclear", "too few seeds"]


class MeanStd(TypedDict):
    """The mean and standard deviation over seeds. Each is None if there are too few values."""

    mean: float | None
    std: float | None


ScoreStatistics = dict[str, MeanStd]


class PairedDifference(TypedDict):
    """An arm's metric minus that of its `rival`, paired by seed."""

    seeds: int
    wins: int
    difference: float
    low: float | None  # of the 95% interval; None under six seeds, or where it would have no width
    high: float | None
    p: float | None


class PairedTest(PairedDifference):
    arm: str
    rival: str  # an arm's name, "threshold", "blind" or "random"
    along: str  # the axis on which the two differ: a key of the grid, "arms" or "baseline"
    metric: Metric
    family: TestFamilyName  # the tests that `p_holm` is corrected for
    p_holm: float | None
    verdict: Verdict


class UnpairedTest(TypedDict):
    """The Mann-Whitney U test, with a bootstrap interval and Cohen's d."""

    seeds: int
    wins: int
    difference: float
    interval: list[float] | None  # None where the samples have too few distinct values to resample
    u: float
    p: float
    d: float | None
    effect: str | None


class RunSummary(TypedDict, total=False):
    """One run of an experiment. A failed run has only the required keys."""

    seed: Required[int]
    error: Required[str | None]
    columns: Required[Row]  # each setting that varies in the experiment
    folder: str
    untrained: ScoreValues
    last: ScoreValues  # after personalisation, if the run had it
    before_personalisation: ScoreValues
    best: ScoreValues
    blind_cost: float  # this and `threshold_cost` exist only if the task has those baselines
    threshold_cost: float
    best_round: int
    episodes_to_best: int
    actions_to_best: int
    updates: int
    seconds: float
    clock_seconds: float  # this and the following keys exist only on a simulated clock
    bytes: int
    joules: float
    late: int
    target_round: int | None  # with `target_return`: the first round that reached it, at which those totals end


class ArmSummary(TypedDict, total=False):
    """One arm of an experiment. If all its runs failed, `task` is None and it has only the required keys."""

    name: Required[str]
    place: Required[dict[str, str]]  # its label on each axis: "arms", and each key of the grid
    settings: Required[dict[str, Any]]
    config: Required[dict[str, Any]]  # of its first run
    runs: Required[list[RunSummary]]
    task: Required[int | None]
    data: DataSummary
    model: dict[str, int]
    curve: list[ScoreStatistics]
    search: ScoreStatistics | None
    untrained: ScoreStatistics
    last: ScoreStatistics
    before_personalisation: ScoreStatistics
    best: ScoreStatistics
    best_round: MeanStd
    episodes_to_best: MeanStd
    actions_to_best: MeanStd
    updates: MeanStd
    seconds: MeanStd
    clock_seconds: MeanStd
    bytes: MeanStd
    joules: MeanStd
    late: MeanStd
    versus: dict[str, dict[str, UnpairedTest | None]]  # by evaluation point, such as "last", then by rival


class TaskSummary(TypedDict):
    baselines: dict[str, ScoreStatistics]


class ExperimentSummary(TypedDict):
    """The contents of experiment.json."""

    format: int
    name: str
    description: str
    scenario: str | dict[str, Any]  # a path, or the dict that was passed instead of one
    overrides: dict[str, Any]
    seeds: list[int]
    vary_split: bool
    compare: list[str]
    mann_whitney: bool
    target_return: NotRequired[float | None]
    trials: int
    tuned: list[str]
    env: dict[str, Any]
    seconds: float
    failed: int
    tests: list[PairedTest]
    tasks: list[TaskSummary]
    arms: list[ArmSummary]


def list_trained_rounds(result: Result) -> list[RoundMetrics]:
    """Return the metrics of every round after round 0, including those of personalisation."""
    rounds: list[RoundMetrics] = list(result["rounds"][1:])
    if personalisation := result.get("personalisation"):
        rounds += personalisation["rounds"]
    return rounds


def find_best_round(rounds: list[RoundRecord], has_validation_split: bool) -> int:
    """Return the earliest trained round with the lowest cost.

    For a task without a validation split, return the last round, since the lowest cost would reflect evaluation noise.
    """
    if not has_validation_split:
        return rounds[-1]["round"]
    return min(rounds[1:] or rounds, key=lambda record: record["cost"])["round"]
