"""Policy search: SPSA on the episode's return, with the model as the whole policy.

A pair of episodes runs the greedy policy at θ + σΔ and θ − σΔ from the same initial state, and only the sign of the
difference of their returns is kept. The server normalises the sum of sign × Δ, and takes an Adam step. A pair's Δ,
environment and shots depend only on the seed and the pair's index, and not on the client that runs it.
"""

import math
from collections.abc import Iterator
from statistics import fmean

import numpy as np

from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.common.validation import check_number
from qrl_fed.config.fields import Constraint
from qrl_fed.config.groups import MIN_SECAGG_CLIENTS, FederationSettings, LearnerSettings
from qrl_fed.qmodel.codec import wrap_angles
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.candidates import CandidateEpisode, run_candidates
from qrl_fed.rl.gradient_learner import UPDATE_SCALE, GradientLearner
from qrl_fed.rl.learner import EvaluationCounts, TrainingJob, TrainMetrics, TrainResult
from qrl_fed.rl.optimisers import apply_adam_update, make_adam
from qrl_fed.rl.policy import compute_remaining_fraction
from qrl_fed.rl.sign_codec import SignCodec, draw_directions, pack_signs
from qrl_fed.rl.state import MAX_COUNTER, State, check_moments

FINAL_PERTURBATION_RATIO = 0.3  # σ falls linearly to this fraction of `perturbation`
EXPLORATION_GROWTH = 1.3  # multiplies σ after each tied round of the exploration phase
MAX_EXPLORATION_PERTURBATION = 1.5  # at π/2, a pair's two angles are as far apart as they can be
TIE_TOLERANCE = 1e-9  # returns that differ by less have the same rewards, which were summed in another order

_DEFAULTS: dict[str, object] = {
    "rounds": 200,
    "episodes": 32,
    "learning_rate": 0.08,
    "perturbation": 0.15,
    "privacy_clip": UPDATE_SCALE,  # below the norm of a typical update, so that each one uses the whole bound
    # A model or an objective may have other defaults for these, which would rule out the settings above.
    "optimiser": "spsa",
    "step_size": None,
}
_USED_KEYS = ("seed", "rounds", "learner", "learning_rate", "perturbation")  # of `LearnerSettings`
_OTHER_LEARNER = "another learner: policy search does not use it"


class PolicySearchLearner(GradientLearner):
    """A sample is a pair of episodes. A client keeps no state, and replies with two bits for each pair.

    While no gradient step has been taken, the server explores. Each round in which all pairs tie increases σ. When a
    pair then differs, θ moves to the parameters of its better episode, and σ returns to its schedule.
    """

    episodes_per_sample = 2
    context_length = 2  # the index of the client's first pair, and σ
    reply_bits_per_episode = 1

    def get_defaults(self) -> dict[str, object]:
        return dict(_DEFAULTS)

    def iter_constraints(self, settings: LearnerSettings) -> Iterator[Constraint]:
        unused_keys = [key for key in LearnerSettings.model_fields if key not in _USED_KEYS]
        yield Constraint(" ".join(unused_keys), False, _OTHER_LEARNER)
        yield Constraint("proximal", not settings.proximal, _OTHER_LEARNER, always=True)  # FedProx sets the default
        yield Constraint(
            "reward_scale value_rms server_rate", False, "another learner: policy search normalises its step"
        )
        if isinstance(settings, FederationSettings):  # a client has only the learner's settings
            pair_count, remainder = divmod(settings.episodes, self.episodes_per_sample)
            yield Constraint("episodes", not remainder, "to be even: policy search runs pairs of episodes", always=True)
            is_even = not settings.personalise_episodes % self.episodes_per_sample
            yield Constraint("personalise_episodes", is_even, "to be even: policy search runs pairs of episodes")
            yield Constraint(
                "secure",
                pair_count >= MIN_SECAGG_CLIENTS,
                f"episodes ≥ {2 * MIN_SECAGG_CLIENTS}: each client in a secure sum runs a pair of episodes",
            )

    def count_evaluations(self, settings: LearnerSettings) -> EvaluationCounts:
        return EvaluationCounts(
            evaluations_per_step=1, forward_passes_per_update=0, optimiser_steps_per_update=0, is_lockstep=True
        )

    def train(self, job: TrainingJob) -> TrainResult:
        pairs, perturbation = self._decode_context(job.context, job.episode_count)
        codec = SignCodec(job.parameters, draw_directions(job.model, job.seed, pairs), job.model.angle_count)
        results = run_candidates(job.model, _iter_episodes(job, pairs, perturbation * codec.directions))
        signs = _compare_returns(np.array(results.returns[0::2]), np.array(results.returns[1::2]))
        metrics = TrainMetrics(
            steps=results.step_count,
            updates=0,
            circuits=results.circuit_count,
            shots=results.shot_count,
            episode_return=fmean(results.returns),
            loss=0.0,
        )
        return TrainResult(codec.apply_signs(signs), {}, metrics, pack_signs(signs))

    def make_reply_codec(
        self, model: Model, settings: LearnerSettings, parameters: bytes, episode_count: int, context: list[float]
    ) -> SignCodec:
        pairs, _ = self._decode_context(context, episode_count)
        directions = draw_directions(model, settings.seed, pairs)
        return SignCodec(model.codec.decode(parameters), directions, model.angle_count)

    def _decode_context(self, context: list[float], episode_count: int) -> tuple[range, float]:
        """Validate the output of `make_context`, and return the indices of the request's pairs, and σ."""
        pair_count, remainder = divmod(episode_count, self.episodes_per_sample)
        if remainder or not pair_count:
            raise InputError(f"request.episodes must be even and positive under policy search, not {episode_count}")
        first_pair = int(check_number("the request's first pair", context[0], 0, MAX_COUNTER))
        perturbation = check_number("the request's perturbation", context[1], 0)
        return range(first_pair, first_pair + pair_count), perturbation

    def init_server_state(self, parameters: np.ndarray) -> State:
        return {
            "parameters": parameters.astype(np.float32),
            "moments": np.zeros((2, len(parameters)), np.float32),
            "steps": np.zeros(1, np.int64),
            "tied_rounds": np.zeros(1, np.int64),  # consecutive ones, in the exploration phase
        }

    def validate_server_state(self, state: State) -> None:
        check_moments("moments", state["moments"])

    def make_context(
        self, state: State, settings: LearnerSettings, server_round: int, first_sample: int
    ) -> list[float]:
        return [float(first_sample), _compute_perturbation(state, settings, server_round)]

    def update_server_state(
        self, state: State, gradient: np.ndarray, model: Model, settings: LearnerSettings, server_round: int
    ) -> None:
        parameters = state["parameters"]
        if not gradient.any():
            if not state["steps"][0] and model.stored_parameters is None:  # a stored policy needs no exploration
                state["tied_rounds"] += 1
            return
        if state["tied_rounds"][0]:
            # If one pair differed, the gradient's signs are its sign × Δ. Using only the aggregate keeps this step
            # valid under secure aggregation and differential privacy.
            parameters += _compute_perturbation(state, settings, server_round) * np.sign(gradient)
            state["tied_rounds"][0] = 0
        else:
            learning_rate = settings.learning_rate * compute_remaining_fraction(settings, server_round)
            optimiser = make_adam(len(parameters), learning_rate, max_gradient_norm=1.0)
            optimiser = optimiser._replace(moments=state["moments"], step_count=state["steps"])
            optimiser.gradient[:] = -gradient / np.linalg.norm(gradient)
            apply_adam_update(optimiser, parameters[None])
        parameters[: model.angle_count] = wrap_angles(parameters[: model.angle_count].astype(float))


def _iter_episodes(job: TrainingJob, pairs: range, offsets: np.ndarray) -> Iterator[CandidateEpisode]:
    """Yield each pair's episodes at θ + offset and θ − offset. Their shots are independent, as on a device."""
    for pair, offset in zip(pairs, offsets, strict=True):
        for member, parameters in enumerate((job.parameters + offset, job.parameters - offset)):
            env, _ = job.make_environment(range(pair, pair + 1))
            yield CandidateEpisode(
                parameters.astype(np.float32),
                env,
                reset_rng=make_rng(job.seed, "pair reset", pair),
                shot_rng=make_rng(job.seed, "pair shots", pair, member),
            )


def _compare_returns(first_returns: np.ndarray, second_returns: np.ndarray) -> np.ndarray:
    """Return the sign of each difference, or 0 where it is only rounding error."""
    is_tie = np.isclose(first_returns, second_returns, rtol=TIE_TOLERANCE, atol=TIE_TOLERANCE)
    return np.where(is_tie, 0, np.sign(first_returns - second_returns))


def _compute_perturbation(state: State, settings: LearnerSettings, server_round: int) -> float:
    """Return σ: its linear schedule, increased by each tied round of the exploration phase."""
    remaining_fraction = compute_remaining_fraction(settings, server_round)
    scheduled = settings.perturbation * (FINAL_PERTURBATION_RATIO + (1 - FINAL_PERTURBATION_RATIO) * remaining_fraction)
    max_exponent = max(math.log(MAX_EXPLORATION_PERTURBATION / scheduled, EXPLORATION_GROWTH), 0)
    return scheduled * EXPLORATION_GROWTH ** min(int(state["tied_rounds"][0]), max_exponent)
