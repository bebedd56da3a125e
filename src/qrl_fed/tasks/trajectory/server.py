"""The server's side of the trajectory task."""

import math
from copy import copy
from functools import cached_property

import numpy as np

from qrl_fed.common.records import LoadSummary, Participation, Score, TaskResults
from qrl_fed.common.serialisation import pack_value
from qrl_fed.config import Config
from qrl_fed.config.groups import ModelSettings
from qrl_fed.data.frame import to_trajectories
from qrl_fed.data.load_summary import redact_load_summary
from qrl_fed.data.logs import Logs
from qrl_fed.data.trajectories import Trajectories
from qrl_fed.protocol.messages import RunSetup
from qrl_fed.protocol.task import ClientScorer, RefittableTask, SecureSumFunction, Workload
from qrl_fed.qmodel.ansatz import make_spec
from qrl_fed.qmodel.backends.cost_estimate import JobGroup
from qrl_fed.qmodel.model import Model
from qrl_fed.qmodel.spec import ModelSpec
from qrl_fed.rl.speculation import count_speculative_jobs
from qrl_fed.storage.stored_policy import StoredPolicy
from qrl_fed.tasks.trajectory.client import (
    TrajectoryClientTask,
    TrajectoryPayload,
    decode_trajectory_payload,
)
from qrl_fed.tasks.trajectory.client_scorers import make_trajectory_scorers
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.env.features import LOOKAHEAD_FEATURE, SPIKE_FEATURES, select_features
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.evaluation.random_search import plan_successive_halving, run_random_search
from qrl_fed.tasks.trajectory.map_sample import SAMPLE_FILE
from qrl_fed.tasks.trajectory.objectives.problem import Problem
from qrl_fed.tasks.trajectory.refit import FLEET_PASSES, MIN_VERTEX_TAXIS, refit_problem
from qrl_fed.tasks.trajectory.sample_builder import build_sample

# Factors on the fitted scales of a model that observes `cut_advantage`, which nearly determines the best action.
LOOKAHEAD_GAIN = 0.6  # keeps its threshold in the range where a circuit's output is close to linear
SECONDARY_GAIN = 0.15  # of the other features, so that SPSA cannot settle on one of them as a substitute


def build_trajectory_spec(settings: ModelSettings) -> ModelSpec:
    """Build a model with the selected features, and an output for each enabled action."""
    actions = [Action.EXTEND, Action.CUT]
    if settings.drop:
        actions.append(Action.DROP)
    if settings.skip:
        actions.append(Action.SKIP)
    return make_spec(settings, _assign_features_to_qubits(settings), [action.name for action in actions])


def _assign_features_to_qubits(settings: ModelSettings) -> tuple[str, ...]:
    """Return the features in qubit order, so that the untrained output of CUT rises with `cut_advantage`.

    One CNOT ring maps the readouts Z0 and Z1 to Z1 Z2 ... and Z0 Z1, so a feature on qubit 0 would lower CUT's output,
    and SPSA would settle in a local minimum. A feature on qubit 2 lowers EXTEND's instead. A list keeps its order.
    """
    features = select_features(settings)
    is_single_ring = settings.layers == 1 and settings.entanglement == "ring" and not settings.shadow
    if is_single_ring and isinstance(settings.features, str) and features[0] == LOOKAHEAD_FEATURE:
        return (*features[1:3], features[0], *features[3:])
    return features


class TrajectoryServerTask(RefittableTask):
    """Implements `RefittableTask` by scoring policies on the validation split.

    `context` has one element: the overall distance (OD) of the current policy, which is the feature `own_od`.

    Args:
        config: The run's settings.
        model: The model to train. It is copied if its feature scales are fitted.
        evaluator: The server's splits, centres and baselines.
        load_summary: The summary of the loaded logs, before redaction.
        client_logs: The clients' logs, which only a simulation has.
        episode_budget: The number of episodes that the random-search baseline may use.
    """

    def __init__(
        self,
        config: Config,
        model: Model,
        evaluator: Evaluator,
        load_summary: LoadSummary,
        client_logs: Logs | None = None,
        episode_budget: int = 0,
    ) -> None:
        self.config = config
        self.model = model
        self.client_logs = client_logs
        self.episode_budget = episode_budget
        self.load_summary = redact_load_summary(load_summary, private=bool(config.privacy_epsilon and client_logs))
        self._initial_evaluator = evaluator  # it keeps the server's centres after a refit
        self._refit_participation: Participation | None = None
        self._set_evaluator(evaluator)

    def _set_evaluator(self, evaluator: Evaluator) -> None:
        """Use `evaluator` from now on, and fit the feature scales to it unless the settings fix them."""
        self.evaluator = evaluator
        self.context = [evaluator.problem.own_od]
        if self.config.fits_scales:
            model = self.model
            feature_rms = evaluator.compute_feature_rms(self.config.spikes, model.spec.features[model.spec.recurrent :])
            if LOOKAHEAD_FEATURE in feature_rms:
                feature_rms = {name: rms / self._get_gain(name) for name, rms in feature_rms.items()}
            self.model = copy(model)
            self.model.spec = model.spec.fit_scales(feature_rms, model.upload_count)

    def _get_gain(self, feature: str) -> float:
        """Return the factor on a feature's scale beside `cut_advantage`. DROP depends on the spike features alone."""
        if feature == LOOKAHEAD_FEATURE:
            return LOOKAHEAD_GAIN
        if self.config.drop and feature in SPIKE_FEATURES:
            return 1.0
        return SECONDARY_GAIN

    def refit(self, compute_secure_sum: SecureSumFunction) -> tuple[bytes, int]:
        """Fit the centres to the clients' logs, and return a task payload with them and the number of updates.

        Each pass counts the taxis at every vertex. The next pass requests offsets only for the vertices with at least
        MIN_VERTEX_TAXIS taxis, so the first pass only counts.
        """
        payload = decode_trajectory_payload(self.task_payload)
        vertex_count, _, centre_count = payload.problem.centres.xy.shape
        vertex_mask = np.zeros((vertex_count, centre_count), bool)
        update_count = 0
        for _ in range(1 + FLEET_PASSES):
            query = pack_value([self.config.objective, payload.to_bytes(), vertex_mask, self.config.grid_km])
            total = compute_secure_sum(query, 4 * vertex_mask.size)
            if total is None:
                continue
            sums = total.reshape(4, vertex_count, centre_count)
            weights, _, _, taxi_counts = sums
            vertex_mask = taxi_counts >= MIN_VERTEX_TAXIS
            if weights[vertex_mask].any():
                payload = payload._replace(problem=refit_problem(payload.problem, sums))
                update_count += 1
        return payload.to_bytes(), update_count

    def apply_refit(self, state: bytes, participation: Participation) -> None:
        self._initial_evaluator = self.evaluator
        self._refit_participation = participation
        if participation["passes"]:
            centres = decode_trajectory_payload(state, self.config.objective).problem.centres
            self._set_evaluator(self.evaluator.replace_centres(centres))

    @property
    def problem(self) -> Problem:
        return self.evaluator.problem._replace(own_od=self.context[0])

    @property
    def task_payload(self) -> bytes:
        config = self.config
        return TrajectoryPayload(
            self.evaluator.frame,
            self.problem,
            config.reward,
            config.spikes,
            config.timezone,
            config.objective,
            config.max_gap_minutes,
            config.max_speed_kmh,
        ).to_bytes()

    @property
    def digest(self) -> str:
        return self.evaluator.digest + self._client_digest

    @cached_property
    def _client_digest(self) -> str:
        return self.client_logs.compute_digest() if self.client_logs else ""

    def matches_digest(self, digest: str, initial_score: Score) -> bool:
        server_digest = digest.removesuffix(self._client_digest)
        return digest.endswith(self._client_digest) and self.evaluator.matches_digest(server_digest, initial_score)

    def make_pretraining_task(self, setup: RunSetup, model: Model) -> TrajectoryClientTask:
        return TrajectoryClientTask(lambda *_: self.evaluator.reference, 0, setup, model)

    def make_client_scorers(self, client_count: int) -> list[ClientScorer]:
        assert self.client_logs
        return make_trajectory_scorers(self.config, self.evaluator, self.client_logs, lambda: self.problem)

    def _uses_own_od(self) -> bool:
        return any(self.model.spec.features[index] == "own_od" for index in self.model.live_features)

    def evaluate(self, policies: list[np.ndarray], server_round: int) -> list[Score]:
        seed = self.config.seed
        if self._uses_own_od():
            self.context = [self.evaluator.compute_own_od(self.model, policies[0], self.problem, seed, server_round)]
        return [
            self.evaluator.score_policy(self.model, parameters, self.problem, seed, server_round)
            for parameters in policies
        ]

    def build_results(self, parameters: np.ndarray, server_round: int) -> TaskResults:
        evaluator = self.evaluator
        seed = self.config.seed
        reference_taxi_count, validation_taxi_count = evaluator.taxi_counts
        results: TaskResults = {
            "data": {
                "source": evaluator.label,
                "reference": reference_taxi_count,
                "validation": validation_taxi_count,
                "server_digest": evaluator.digest,
                "account": self.load_summary,
            },
            "baselines": dict(evaluator.baselines),
        }
        if self.config.random_search and self.client_logs:
            results["baselines"]["search"] = run_random_search(
                self.model, evaluator, self.client_logs, self.episode_budget, seed
            )
        if Action.DROP.name in self.model.spec.actions:
            results["spiked"] = evaluator.score_drops(self.model, parameters, self.problem, seed, server_round)
        if self._refit_participation is not None:
            results["refit"] = {
                **self._refit_participation,
                "server": self._score_on_initial_scale(self._initial_evaluator, parameters, server_round),
                "fleet": self._score_on_initial_scale(evaluator, parameters, server_round),
            }
        return results

    def _score_on_initial_scale(
        self, evaluator: Evaluator, parameters: np.ndarray, server_round: int
    ) -> dict[str, Score]:
        """Score the optimum and the policy under `evaluator`, with costs that are comparable across a refit.

        A cost is relative to never cutting, which better centres also make cheaper. These costs are all relative to
        never cutting under the initial centres.
        """
        problem = evaluator.problem._replace(own_od=self.context[0])
        policy_score = evaluator.score_policy(self.model, parameters, problem, self.config.seed, server_round)
        scale = evaluator.baselines["never"]["od"] / self._initial_evaluator.baselines["never"]["od"]
        scores = {"optimum": evaluator.baselines["optimum"], "policy": policy_score}
        return {name: score | {"cost": score["cost"] * scale} for name, score in scores.items()}

    def get_rankable_logs(self) -> tuple[list[Logs], bool]:
        """Return the logs on which the report may rank the clusters, and whether they are only part of the fleet.

        Under `secure` or `privacy_epsilon` the server must not read the clients' logs, though a simulation holds them.
        """
        evaluator = self.evaluator
        if self.client_logs and (self.config.secure or self.config.privacy_epsilon):
            return list(evaluator.split_logs), True
        parts = (*evaluator.split_logs, evaluator.unused_logs, self.client_logs)
        return [logs for logs in parts if logs], self.client_logs is None

    def build_artifacts(self, policy: StoredPolicy) -> dict[str, bytes]:
        return {SAMPLE_FILE: build_sample(policy, self.evaluator, *self.get_rankable_logs()).to_bytes()}

    def estimate_workload(self, policy_count: int, upper_bound: bool) -> Workload | None:
        if not self.client_logs:
            return None
        client_steps = count_decisions(to_trajectories(self.client_logs, self.evaluator.frame))
        episode_steps = math.ceil(client_steps.max() if upper_bound else client_steps.mean())
        evaluation_jobs = self._count_evaluation_jobs(policy_count, episode_steps)
        return Workload(evaluation_jobs, episode_steps, episode_basis="the mean")

    def _count_evaluation_jobs(self, policy_count: int, episode_steps: int) -> list[JobGroup]:
        """Count the jobs of `evaluate` in every round, and of `build_results`."""
        config = self.config
        groups = []
        validation_passes = 1 + config.rounds * policy_count
        if Action.DROP.name in self.model.spec.actions:
            validation_passes += 1
        if config.fit_centres == "fleet":
            validation_passes += 2
        if config.random_search:
            validation_passes += 1
            for candidate_count, trajectory_count in plan_successive_halving(self.episode_budget):
                candidate_jobs = count_speculative_jobs(
                    self.model, np.full(trajectory_count, episode_steps), config.shots
                )
                groups.append(candidate_jobs.repeat_jobs(candidate_count))
        validation_jobs = count_speculative_jobs(
            self.model, count_decisions(self.evaluator.validation), config.eval_shots
        )
        groups.append(validation_jobs.repeat_jobs(validation_passes))
        if self._uses_own_od():
            reference_jobs = count_speculative_jobs(
                self.model, count_decisions(self.evaluator.reference), config.eval_shots
            )
            groups.append(reference_jobs.repeat_jobs(1 + config.rounds))
        return groups


def count_decisions(trajectories: Trajectories) -> np.ndarray:
    """Return each trajectory's maximum step count: one for each point except the two ends."""
    return np.diff(trajectories.offsets) - 2
