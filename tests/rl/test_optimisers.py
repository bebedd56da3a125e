"""SPSA, Adam and the learners' updates, against hand calculations. The model is linear: Q = W·s + b."""

from functools import partial

import numpy as np
import pytest
from scipy.special import huber, log_softmax, softmax

from qrl_fed.jit.lanes import allocate_aligned
from qrl_fed.qmodel.mlp import make_mlp
from qrl_fed.rl.critic import Critic
from qrl_fed.rl.dqn import UNIFORM_EXPLORATION, Dqn, DuellingDqn, Exploration
from qrl_fed.rl.losses import Q_VALUE_PREDICTOR, Predictor, compute_huber_loss, minimise_td_loss
from qrl_fed.rl.optimisers import Adam, Proximal, apply_spsa_update, make_adam, make_spsa, perturb_parameters
from qrl_fed.rl.policy import TrainablePolicy
from qrl_fed.rl.replay import STATE, ReplayBuffer, add_transition, allocate_batch, grow_buffer, sample_batch
from qrl_fed.rl.replay_learner import select_action, train_step
from qrl_fed.rl.sac import Sac

STATES = np.array([1.0, -2, 3])
NEXT_STATES = np.array([2.0, -1, 0])
ACTIONS = np.array([0, 1, 1])
TARGETS = np.array([0.2, -0.4, 5])  # the last error is in the linear region of the Huber loss


def make_parameters(*values):
    return np.array([values], np.float32)


def compute_q_values(parameters, states):
    """Return an array of shape (action_count, state_count)."""
    weights, biases = np.reshape(parameters, (2, -1, 1)).astype(float)
    return weights * states + biases


def compute_loss(parameters, targets=TARGETS):
    return huber(1, compute_q_values(parameters, STATES)[ACTIONS, range(3)] - targets).mean()


def compute_numerical_gradient(function, parameters, step_size):
    steps = step_size * np.eye(np.size(parameters))
    return np.array([function(parameters + step) - function(parameters - step) for step in steps]) / (2 * step_size)


def make_batch():
    batch = allocate_batch(1, 3, 3)
    batch.states[0, :3] = STATES
    batch.next_states[0, :3] = NEXT_STATES
    batch.actions[:] = ACTIONS
    batch.targets[:] = TARGETS
    batch.rewards[:] = [1, 2, 3]
    batch.discounts[:] = [0.9, 0.5, 0]
    return batch


def make_policy(parameters, target_parameters, optimiser):
    action_count = parameters.size // 2
    runner = make_mlp((1, action_count), 6)
    return TrainablePolicy(runner, runner, parameters, target_parameters, action_count, optimiser, feature_count=1)


def make_exploration(action_one_probability=0.25, max_step_count=1):
    return Exploration(action_one_probability, max_step_count, np.zeros(1, np.int64), np.zeros(1, np.int64))


def make_dqn(action_count=2):
    """The target parameters prefer action 0 where the online ones prefer action 1, which exposes a wrong argmax."""
    padding = [0] * (action_count - 2)
    parameters = make_parameters(-9, 9, *padding, 0, 0, *padding)
    target_parameters = make_parameters(1, -1, *padding, 0, 0.5, *padding)
    policy = make_policy(parameters, target_parameters, make_adam(2 * action_count, 0.1, 1.0))
    return Dqn(policy, make_exploration())


def make_sac():
    parameters = make_parameters(0.1, -0.2, 0.3, 0, 0.1, 0.2)
    target_parameters = make_parameters(0.3, 0.1, -0.1, 0.2, 0, 0)
    optimiser = make_spsa(6, 0.5, 0.08, 0.0, 100.0)
    return Sac(
        policy=make_policy(parameters, target_parameters, optimiser),
        optimiser=optimiser,
        entropy_coefficient=0.2,
        logit_scale=2.0,
        reward_scale=1.0,
        critic=Critic(make_mlp((1, 3), 3), make_parameters(1, -1, 0.5, 0, 0.2, 0.4), make_adam(6, 0.01, 1.0)),
    )


def measure_action_frequencies(learner, epsilon, rng, sample_count=2000):
    obs = allocate_aligned(1, 1) - 1
    actions = [select_action(learner, obs, epsilon, rng) for _ in range(sample_count)]
    return np.bincount(actions, minlength=3) / sample_count


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_huber_loss_is_quadratic_up_to_one_and_linear_beyond():
    assert [compute_huber_loss(error) for error in (0, -0.5, 1, -3)] == [0, 0.125, 0.5, 2.5]


@pytest.mark.parametrize(("momentum", "max_norm"), [(0.0, 100.0), (0.9, 100.0), (0.9, 0.05)])
def test_spsa_follows_spall_schedules_with_momentum_and_clipping(rng, momentum, max_norm):
    optimiser = make_spsa(4, 0.12, 0.08, momentum, max_norm)
    parameters = make_parameters(0.1, 0.2, -0.3, 0)
    mean = 0
    for step in range(6):
        previous = parameters[0].copy()
        minimise_td_loss(optimiser, make_mlp((1, 2), 6), parameters, make_batch(), Q_VALUE_PREDICTOR, rng)
        c = 0.08 / (step + 1) ** 0.101
        delta = optimiser.direction
        assert np.abs(delta).tolist() == [1] * 4
        estimate = (compute_loss(previous + c * delta) - compute_loss(previous - c * delta)) / (2 * c) / delta
        mean = momentum * mean + (1 - momentum) * estimate * min(1, max_norm / np.linalg.norm(estimate))
        assert previous - parameters[0] == pytest.approx(0.12 / (20 + step + 1) ** 0.602 * mean, abs=1e-6)


def test_normalised_spsa_step_is_independent_of_gradient_scale(rng):
    for scale in (1e-5, 0.1):
        optimiser = make_spsa(2, 0.02, 0.08, 0.9, 1.0, is_normalised=True)
        parameters = make_parameters(0, 0)
        live_indices = np.arange(2)
        optimiser.direction[:] = 1, -1
        apply_spsa_update(optimiser, parameters, live_indices, 3 * scale)
        apply_spsa_update(optimiser, parameters, live_indices, 4 * scale)
        expected_distance = 0.02 * (0.3 / 3 + (0.27 + 0.4) / 12.5**0.5)  # each step is rate × mean / RMS
        assert parameters[0] == pytest.approx([-expected_distance, expected_distance], rel=1e-4)
        assert perturb_parameters(optimiser, parameters, live_indices, rng) == 0.08


@pytest.mark.parametrize(
    "make_optimiser", [partial(make_spsa, 2, 0.5, 0.1, 0.0, 9.0, False), partial(make_adam, 2, 0.02, 9.0)]
)
def test_proximal_term_wraps_angle_differences_but_not_weight_differences(rng, make_optimiser):
    """The TD loss has no gradient here, because the state is 0 and the target equals the bias."""
    optimiser = make_optimiser(Proximal(1.0, make_parameters(3, 3)[0], angle_count=1))
    parameters = make_parameters(-3, -3)
    batch = allocate_batch(1, 1, 1)
    for _ in range(1500):
        batch.targets[:] = parameters[0, 1]
        minimise_td_loss(optimiser, make_mlp((1, 1), 2), parameters, batch, Q_VALUE_PREDICTOR, rng)
    assert parameters[0] == pytest.approx([3 - 2 * np.pi, 3], abs=0.05)


def test_spsa_directions_are_unbiased_independent_signs_on_live_parameters_only(rng):
    optimiser = make_spsa(120, 1.0, 0.1, 0.9, 1.0)
    parameters = np.ones((1, 120), np.float32)
    live_indices = np.arange(10, 120)
    directions = []
    for _ in range(400):
        perturb_parameters(optimiser, parameters, live_indices, rng)
        apply_spsa_update(optimiser, parameters, live_indices, 0.01)
        directions.append(optimiser.direction[live_indices].copy())
    signs = np.column_stack([directions, np.ones(400)])
    assert signs.T @ signs / 400 == pytest.approx(np.eye(111), abs=0.25)  # five standard errors
    assert parameters[0, :10].tolist() == [1] * 10


@pytest.mark.parametrize("max_norm", [100.0, 0.1])
def test_adam_matches_kingma_and_ba(rng, max_norm):
    optimiser = make_adam(4, 0.1, max_norm)
    parameters = make_parameters(0.1, 0.2, -0.3, 0)
    mean = 0
    mean_square = 0
    for step in range(1, 7):
        previous = parameters[0].copy()
        minimise_td_loss(optimiser, make_mlp((1, 2), 3), parameters, make_batch(), Q_VALUE_PREDICTOR, rng)
        gradient = compute_numerical_gradient(compute_loss, previous, 1e-6)
        gradient *= min(1, max_norm / np.linalg.norm(gradient))
        mean = 0.9 * mean + 0.1 * gradient
        mean_square = 0.999 * mean_square + 0.001 * gradient**2
        expected_step = 0.1 * mean / (1 - 0.9**step) / (mean_square / (1 - 0.999**step)) ** 0.5
        assert previous - parameters[0] == pytest.approx(expected_step, abs=1e-4)


def test_dqn_target_is_reward_plus_discounted_max_of_target_network(rng):
    learner = make_dqn()
    initial_policy = make_dqn().policy
    batch = make_batch()
    train_step(learner, batch, rng)
    assert batch.targets == pytest.approx([1 + 0.9 * 2, 2 + 0.5 * 1.5, 3])
    assert learner.policy.target_parameters.tolist() == initial_policy.target_parameters.tolist()
    initial_loss = compute_loss(initial_policy.parameters, batch.targets)
    assert compute_loss(learner.policy.parameters, batch.targets) < initial_loss


@pytest.mark.parametrize(
    "make_optimiser", [partial(make_spsa, 4, 0.01, 1e-3, 0.0, 100.0), partial(make_adam, 4, 0.01, 100.0)]
)
@pytest.mark.parametrize("floor", [-np.inf, -0.2, -1.0])
def test_duelling_dqn_fits_advantage_and_value_to_the_td_error(rng, make_optimiser, floor):
    initial_parameters = make_parameters(-1, 0.5, 0.2, 0)
    critic_parameters = make_parameters(0.5, 0.1)
    batch = make_batch()
    batch.rewards[1] = -4  # this action's advantage is -0.32, and its target is below every finite floor
    values = compute_q_values(critic_parameters, STATES)[0]
    targets = batch.rewards + batch.discounts * compute_q_values(critic_parameters, NEXT_STATES)[0] - values

    def compute_advantages(parameters):
        outputs = compute_q_values(parameters, STATES)
        return 0.1 * (outputs[ACTIONS, range(3)] - outputs.max(axis=0))

    def compute_td_loss(parameters):
        advantages = compute_advantages(parameters)
        return huber(1, np.where(targets < floor, np.maximum(advantages, floor), advantages) - targets).mean()

    optimiser = make_optimiser()
    critic = Critic(make_mlp((1, 1), 3), critic_parameters.copy(), make_adam(2, 0.01, 100.0))
    policy = make_policy(initial_parameters.copy(), initial_parameters, optimiser)
    train_step(DuellingDqn(policy, make_exploration(), critic, Predictor(2, 0.1, floor)), batch, rng)

    advantages = compute_advantages(initial_parameters)
    expected_errors = advantages - targets
    assert batch.errors == pytest.approx(expected_errors, abs=1e-5)
    value_errors = expected_errors
    if np.isfinite(floor):
        value_errors = np.where(advantages < floor / 2, 0, advantages / 2 - targets)
    value_gradients = np.clip(value_errors, -1, 1) / 3
    assert critic.optimiser.gradient == pytest.approx([value_gradients @ STATES, value_gradients.sum()], abs=1e-5)
    gradient = compute_numerical_gradient(compute_td_loss, initial_parameters, 1e-4)
    if isinstance(optimiser, Adam):
        assert optimiser.gradient == pytest.approx(gradient, abs=1e-4)
    else:
        delta = optimiser.direction
        assert optimiser.moments[0] == pytest.approx(gradient @ delta * delta, abs=1e-3)


def test_epsilon_greedy_explores_with_the_configured_probabilities(rng):
    assert measure_action_frequencies(make_dqn(), 0.0, rng, 20).tolist() == [1, 0, 0]
    assert measure_action_frequencies(make_dqn(), 0.6, rng) == pytest.approx([0.85, 0.15, 0], abs=0.03)
    assert measure_action_frequencies(make_dqn(3), 1.0, rng).min() > 0.02
    uniform_dqn = make_dqn(3)._replace(exploration=make_exploration(UNIFORM_EXPLORATION))
    assert measure_action_frequencies(uniform_dqn, 1.0, rng) == pytest.approx(1 / 3, abs=0.04)


def test_exploratory_actions_repeat_for_a_heavy_tailed_number_of_steps(rng):
    learner = make_dqn(3)._replace(exploration=make_exploration(UNIFORM_EXPLORATION, max_step_count=10))
    obs = allocate_aligned(1, 1) - 1
    step_counts = []
    for _ in range(2000):
        actions = [select_action(learner, obs, 1.0, rng)]
        while learner.exploration.remaining_steps[0]:
            actions.append(select_action(learner, obs, 0.0, rng))
        assert len(set(actions)) == 1
        step_counts.append(len(actions))
    survival = [np.mean(np.array(step_counts) >= count) for count in (2, 5, 10, 11)]
    assert survival == pytest.approx([1 / 2, 1 / 5, 1 / 10, 0], abs=0.03)


def test_sac_samples_actions_from_the_softmax(rng):
    learner = make_sac()
    expected = softmax(2 * compute_q_values(learner.policy.parameters, -1)[:, 0])
    assert measure_action_frequencies(learner, 0.0, rng) == pytest.approx(expected, abs=0.04)


def test_sac_uses_soft_targets_and_ascends_the_soft_value(rng):
    learner = make_sac()
    initial = make_sac()
    batch = make_batch()

    def compute_soft_values(parameters, states):
        log_probabilities = log_softmax(2 * compute_q_values(parameters, states), axis=0)
        q_values = compute_q_values(initial.critic.parameters, states)
        return (np.exp(log_probabilities) * (q_values - 0.2 * log_probabilities)).sum(axis=0)

    train_step(learner, batch, rng)
    next_values = compute_soft_values(initial.policy.target_parameters, NEXT_STATES)
    assert batch.targets == pytest.approx(batch.rewards + batch.discounts * next_values)
    initial_loss = compute_loss(initial.critic.parameters, batch.targets)
    assert compute_loss(learner.critic.parameters, batch.targets) < initial_loss

    delta = learner.optimiser.direction
    plus_values = compute_soft_values(initial.policy.parameters + 0.08 * delta, STATES)
    minus_values = compute_soft_values(initial.policy.parameters - 0.08 * delta, STATES)
    derivative = (plus_values - minus_values).mean() / 0.16
    step = (learner.policy.parameters - initial.policy.parameters)[0]
    assert step == pytest.approx(0.5 / 21**0.602 * derivative * delta, abs=1e-6)


def test_replay_buffer_grows_on_demand_overwrites_oldest_and_samples_rows_uniformly(rng):
    rows = np.empty((0, STATE + 2), np.float32)
    write_count = np.zeros(1, np.int64)
    batch = allocate_batch(1, 2, 900)
    for added_actions, expected_actions in (([1, 2], [1, 2]), ([3, 4, 5, 6, 7], [4, 5, 6, 7])):
        replay = ReplayBuffer(grow_buffer(rows, len(added_actions) + 1, buffer_size=4), write_count)
        for action in added_actions:
            add_transition(replay, [10 * action], action, action / 2, action / 8, [-action])
        sample_batch(replay, batch, rng)
        rows = replay.rows[: write_count[0]]
        actions = batch.actions
        assert np.bincount(actions)[expected_actions] / 900 == pytest.approx(1 / len(expected_actions), abs=0.06)
        assert set(actions.tolist()) == set(expected_actions)
        sampled_columns = batch.states[0, :900], batch.rewards, batch.discounts, batch.next_states[0, :900]
        assert np.array_equal(sampled_columns, [10 * actions, actions / 2, actions / 8, -actions])
