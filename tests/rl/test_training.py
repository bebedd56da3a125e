"""One client's training round, through the compiled episode loop."""

from copy import copy
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from qmodel import reference
from qmodel.reference import format_settings_id
from trajectory.reference import compute_state, get_evaluator, join_paths, split_paths, start_episode

from qrl_fed.common.rng import make_rng
from qrl_fed.common.serialisation import pack_value, unpack_value
from qrl_fed.config import build_config
from qrl_fed.rl import replay_learner, trainer
from qrl_fed.rl.environment import reset, step
from qrl_fed.rl.policy import compute_learning_rate
from qrl_fed.rl.replay import ACTION, DISCOUNT, REWARD, STATE
from qrl_fed.tasks.trajectory.client import TrajectoryClientTask, TrajectoryPayload
from qrl_fed.tasks.trajectory.env.environment import make_trajectory_env
from qrl_fed.tasks.trajectory.env.episode import Action, is_done
from qrl_fed.tasks.trajectory.env.lookahead import fill_hindsight_costs
from qrl_fed.tasks.trajectory.env.rewards import RewardScheme, advance_with_regret, advance_with_reward


def make_short_paths(path_count, point_count):
    path = max(split_paths(get_evaluator().validation), key=len)
    daytime_path = path[len(path) // 2 :]  # at night the taxi is parked, so the cost features would all be 0
    return [daytime_path[5 * index :][:point_count] for index in range(path_count)]


def make_initial_parameters(model):
    return model.init_parameters(np.random.default_rng(0))


def build_scaled_model(**settings):
    """Return a model with fitted feature scales, and with its configuration as the attribute `config`."""
    model = copy(reference.get_model(**settings))
    model.config = build_config(**settings)
    model.spec = model.spec.fit_scales(get_evaluator().compute_feature_rms())
    return model


def train_client(model, paths, state=None, server_round=1, client=0, episode_count=None, parameters=None):
    """Train for one round. The state in the result has been serialised and deserialised."""
    config = model.config
    evaluator = get_evaluator()
    task_payload = TrajectoryPayload(evaluator.frame, evaluator.problem, config.reward, config.spikes).to_bytes()
    setup = SimpleNamespace(learner=config, task_payload=task_payload)
    task = TrajectoryClientTask(lambda *_: join_paths(*paths), client, setup, model)
    result = trainer.train_round(
        model,
        config,
        partial(task.make_environment, context=[1.0]),
        make_initial_parameters(model) if parameters is None else parameters,
        state,
        server_round=server_round,
        episode_count=episode_count or len(paths),
        rng=make_rng(0, "train", client, server_round),
    )
    return result._replace(state=unpack_value(pack_value(result.state)))


@pytest.mark.parametrize(
    "settings",
    [
        *({"reward": reward} for reward in ("regret", "cost", "delta_od", "shaped")),
        *({"reward": reward, "version": "D", "skip": True} for reward in ("regret", "cost")),
    ],
    ids=format_settings_id,
)
def test_replay_buffer_matches_sequential_reference(settings):
    model = build_scaled_model(**settings, explore_cut=0.25)
    config = model.config
    problem = get_evaluator().problem
    [path] = make_short_paths(1, 100)
    _, state, metrics, _ = train_client(model, [path])
    replay_rows = state["replay"]
    episode = start_episode(problem, path)
    if config.reward == "regret":
        hindsight_costs = np.empty((len(path), episode.lookahead_costs.shape[1]))
        fill_hindsight_costs(problem, episode, hindsight_costs)
        advance = partial(advance_with_regret, hindsight_costs=hindsight_costs)
    else:
        advance = partial(advance_with_reward, RewardScheme[config.reward.upper()])
    for row in replay_rows:
        obs = compute_state(model, problem, episode)
        action = Action[model.spec.actions[int(row[ACTION])]]
        max_point_count = 5 if action == Action.SKIP else 1
        rewards = []
        while len(rewards) < max_point_count and not is_done(episode):
            rewards.append(advance(problem, episode, action))
        discounts = config.discount ** np.arange(len(rewards) + 1)
        # Under `regret` and `cost`, the last step bootstraps from itself.
        is_terminal = is_done(episode) and config.reward in ("delta_od", "shaped")
        expected_discount = 0 if is_terminal else discounts[-1]
        assert row[[REWARD, DISCOUNT]] == pytest.approx([discounts[:-1] @ rewards, expected_discount], abs=1e-5)
        next_obs = obs if is_done(episode) else compute_state(model, problem, episode)
        expected_states = np.array([obs, next_obs])[:, model.live_features]
        assert row[STATE:].reshape(2, -1)[:, model.live_features] == pytest.approx(expected_states, abs=1e-5)
    assert is_done(episode)
    assert set(replay_rows[:, ACTION]) == set(range(len(model.spec.actions)))
    assert metrics.episode_return == pytest.approx(replay_rows[:, REWARD].sum(), abs=1e-4)
    assert metrics.steps == len(replay_rows)


@pytest.mark.parametrize("learner", ["duelling", "dqn", "sac"])
def test_recurrent_input_is_previous_readout_including_exploring_steps(learner):
    """Qiskit's statevector gives the expected readout. The batch is too large for any update to happen."""
    model = build_scaled_model(version="C", learner=learner, shots=0, init_range=1, batch=1000)
    parameters, state, metrics, _ = train_client(model, make_short_paths(2, 20))
    states, next_states = np.split(state["replay"][:, STATE:], 2, axis=1)
    expected = (
        0.25 * reference.compute_expected_outputs(model, [parameters.astype(float)], states.astype(float))[0, :, -1]
    )
    has_successor = (states != next_states).any(axis=1)  # an episode's last step bootstraps from its own state
    assert (metrics.updates, (~has_successor).sum()) == (0, 2)
    assert np.ptp(expected) > 0.01
    assert next_states[has_successor, 0] == pytest.approx(expected[has_successor], abs=1e-5)
    assert states[1:, 0] == pytest.approx(np.where(has_successor, expected, 0)[:-1], abs=1e-5)


def test_drop_reward_exceeds_extend_reward_only_on_a_spike():
    def compute_first_reward(action, is_spike):
        paths = join_paths(*make_short_paths(1, 20))
        actions = [Action.EXTEND, Action.DROP]
        env = make_trajectory_env(get_evaluator().problem, paths, np.zeros(1, int), [-1], actions, 1, RewardScheme.COST)
        reset(env, 0, np.random.default_rng(0))
        env.is_spike[env.cursors["point"][0] + 1] = is_spike
        return step(env, 0, actions.index(action))[0]

    bonuses = [
        compute_first_reward(Action.DROP, is_spike) - compute_first_reward(Action.EXTEND, is_spike)
        for is_spike in (True, False)
    ]
    assert bonuses == pytest.approx([0.15, -0.15])


@pytest.mark.parametrize("update_interval", [1, 4])
def test_updates_start_at_a_full_batch_and_step_count_persists_across_rounds(update_interval):
    model = build_scaled_model(batch=8, update_every=update_interval, memory=50)
    paths = make_short_paths(3, 20)
    _, state, first, _ = train_client(model, paths)
    _, state, second, _ = train_client(model, paths, state, server_round=2)
    assert first.updates == len(range(8, first.steps + 1, update_interval))
    expected_update_count = len(range(8, first.steps + second.steps + 1, update_interval))
    assert first.updates + second.updates == state["steps"][0] == expected_update_count
    assert len(state["replay"]) == 50


@pytest.mark.parametrize(
    "settings",
    [{}, {"version": "C"}, {"model": "linear"}, {"model": "linear-adam"}, {"learner": "dqn", "target_every": 2}],
    ids=format_settings_id,
)
def test_round_is_a_pure_function_of_client_round_and_state(settings):
    model = build_scaled_model(batch=8, **settings)
    paths = make_short_paths(3, 20)
    state = train_client(model, paths).state
    packed_inputs = pack_value([state, *paths])
    parameters = train_client(model, paths, state, server_round=2).parameters
    assert pack_value([state, *paths]) == packed_inputs
    assert np.array_equal(parameters, train_client(model, paths, state, server_round=2).parameters)
    for arguments in (
        {"server_round": 2},
        {"state": state, "server_round": 3},
        {"state": state, "server_round": 2, "client": 1},
    ):
        assert not np.array_equal(parameters, train_client(model, paths, **arguments).parameters)
    assert np.flatnonzero(parameters != make_initial_parameters(model)).tolist() == model.live_indices.tolist()


def test_epochs_epsilon_and_target_syncs_continue_across_rounds(monkeypatch):
    agents = []
    envs = []

    def record_arguments(agent, _runner, _spec, env, *_):
        agents.append(agent)
        envs.append(env)

    monkeypatch.setattr(replay_learner, "run_agent", record_arguments)
    model = build_scaled_model(
        learner="dqn", target_every=4, epsilon_episode_decay=0.5, epsilon_decay=0.8, epsilon_min=0.1
    )
    paths = make_short_paths(5, 10)
    state = None
    for server_round, episode_count in enumerate([3, 6, 6], start=1):
        state = train_client(model, paths, state, server_round=server_round, episode_count=episode_count).state
    epochs = np.concatenate([env.order for env in envs]).reshape(3, 5)
    assert np.sort(epochs).tolist() == [[0, 1, 2, 3, 4]] * 3
    assert len(np.unique(epochs, axis=0)) > 1
    assert np.flatnonzero(np.concatenate([agent.pending_target_syncs for agent in agents])).tolist() == [0, 4, 8, 12]
    assert agents[1].epsilons.tolist() == [0.8, 0.4, 0.2, 0.1, 0.1, 0.1]


def test_learning_rate_decays_to_near_zero_in_the_last_round():
    config = build_config(rounds=9)
    rates = [compute_learning_rate(config, server_round, is_circuit=True) for server_round in (1, 3, 9)]
    assert rates == pytest.approx([0.1 * 3 / 4, 0.1 / 2 * 7 / 9, 0.1 / 4 / 9])
    adam_config = build_config(rounds=9, optimiser="adam")
    assert compute_learning_rate(adam_config, 1, is_circuit=False) == pytest.approx(rates[0] / 16)


def test_target_parameters_equal_parameters_at_last_sync():
    model = build_scaled_model(learner="dqn", batch=8, target_every=2)
    paths = make_short_paths(3, 20)
    two_episodes = train_client(model, paths, episode_count=2)
    three_episodes = train_client(model, paths, episode_count=3)
    assert np.array_equal(two_episodes.state["target"][0], make_initial_parameters(model))
    assert np.array_equal(three_episodes.state["target"][0], two_episodes.parameters)


def test_adaptive_shots_reduce_shot_count_in_version_c_training():
    def train_without_updates(adaptive_shots):
        """With no updates, every circuit selects an action."""
        model = build_scaled_model(
            version="C", batch=1000, init_range=3, layers=1, entanglement="none", adaptive_shots=adaptive_shots
        )
        return train_client(model, make_short_paths(5, 40)).metrics

    adaptive = train_without_updates(adaptive_shots=True)
    fixed = train_without_updates(adaptive_shots=False)
    assert fixed.shots == 512 * fixed.steps
    assert 32 * adaptive.steps <= adaptive.shots < 0.9 * 512 * adaptive.steps


@pytest.mark.parametrize(
    "settings",
    [{"explore_cut": 0.5}, {"version": "C"}, {"model": "dina", "layers": 1, "update_every": 4}],
    ids=format_settings_id,
)
def test_exact_training_on_aer_matches_fast_backend(settings):
    fast_model = build_scaled_model(shots=0, batch=3, init_range=1, backend="fast", **settings)
    aer_model = build_scaled_model(shots=0, batch=3, init_range=1, backend="aer", **settings)
    paths = make_short_paths(1, 12)
    fast = train_client(fast_model, paths)
    aer = train_client(aer_model, paths)
    assert (aer.metrics.steps, aer.metrics.updates, aer.metrics.loss) == pytest.approx(
        (fast.metrics.steps, fast.metrics.updates, fast.metrics.loss), abs=1e-4
    )
    assert aer.state["replay"] == pytest.approx(fast.state["replay"], abs=1e-4)
    assert aer.parameters == pytest.approx(fast.parameters, abs=1e-4)
    assert np.abs(fast.parameters - make_initial_parameters(fast_model)).max() > 1e-3


def test_training_on_aer_counts_the_shots_of_every_circuit():
    metrics = train_client(build_scaled_model(shots=64, batch=3, backend="aer"), make_short_paths(1, 10)).metrics
    assert metrics.updates > 0
    assert metrics.shots == 64 * metrics.circuits >= 64 * 2 * 3 * metrics.updates


@pytest.mark.parametrize("settings", [{}, {"model": "linear-adam"}], ids=format_settings_id)
def test_single_client_learns_to_beat_the_blind_baselines(settings):
    model = build_scaled_model(**settings)
    evaluator = get_evaluator()

    def compute_gap_closed(parameters):
        return evaluator.score_policy(model, parameters, evaluator.problem, 0, 0)["gap_closed"]

    candidates = [model.init_parameters(np.random.default_rng(seed)) for seed in range(8)]
    parameters = min(candidates, key=compute_gap_closed)
    initial_gap_closed = compute_gap_closed(parameters)
    state = None
    for server_round in range(1, 16):
        parameters, state, *_ = train_client(
            model, split_paths(evaluator.reference), state, server_round, episode_count=12, parameters=parameters
        )
    assert compute_gap_closed(parameters) > max(initial_gap_closed, 0) + 0.2
