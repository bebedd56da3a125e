"""A DQN on PennyLane and JAX with our circuit: merged rotations, complex64, and at most one jitted call per step."""

from itertools import product

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pennylane as qml
from peer_jax import COMPILER_OPTIONS

from qrl_fed.qmodel.model import evaluate_model

VARIANTS = list(product(("SPSA", "backpropagation"), COMPILER_OPTIONS))  # the variants: (gradient method, batching)
STEP_COUNT = 3000  # environment steps in one timed run
LEARNING_RATE = 0.002


def _build_rotation_matrix(y, z):
    """Return the matrix of RZ(2z) RY(2y)."""
    ry_matrix = jnp.cos(y) * np.eye(2, dtype=np.float32) + jnp.sin(y) * np.float32([[0, -1], [1, 0]])
    return jax.lax.complex(jnp.cos(z) * ry_matrix, jnp.sin(z) * np.float32([[-1], [1]]) * ry_matrix)


class PennyLaneDqn:
    """The agent. Its constructor checks that its Q-values match those of our `model`."""

    def __init__(self, config, model, parameters, gradient_method, batching):
        self.config = config
        self.parameters = jnp.asarray(parameters)
        spec = model.spec
        qubit_count = len(spec.features)
        offsets = np.float32(spec.feature_offsets)
        scales = np.float32(spec.scales)
        outcomes = np.arange(2**qubit_count)
        z_eigenvalues = np.float32([1 - 2 * (outcomes >> (qubit_count - 1 - wire) & 1) for wire in range(2)])

        @qml.qnode(qml.device("default.qubit", wires=qubit_count), interface="jax")
        def compute_probabilities(theta, x):
            angles = iter(theta[: model.angle_count])
            weights = theta[model.angle_count :].reshape(-1, qubit_count) + 0.5
            for layer, layer_weights in enumerate(weights):
                is_last_layer = layer == len(weights) - 1
                for wire in range(qubit_count):
                    y = layer_weights[wire] * x[(layer + wire) % qubit_count] + next(angles)
                    z = jnp.float32(0) if is_last_layer else next(angles)
                    qml.QubitUnitary(_build_rotation_matrix(y / 2, z / 2), wire)
                if not is_last_layer:
                    for wire in range(qubit_count):
                        qml.CNOT([wire, (wire + 1) % qubit_count])
            return qml.probs()

        def compute_q_values(theta, observation):
            inputs = spec.bound * jnp.tanh(scales * (observation - offsets) / spec.bound)
            return (z_eigenvalues * compute_probabilities(theta, inputs)).sum(axis=1)

        def map_rows(function, rows):
            return jax.lax.map(function, rows) if batching == "map" else jax.vmap(function)(rows)

        def select_action(theta, observation):
            return compute_q_values(theta, observation).argmax()

        def update_and_act(theta, target_theta, transitions, direction, observation):
            states = transitions[:, :qubit_count]
            next_states = transitions[:, qubit_count:-3]
            actions, rewards, discounts = transitions[:, -3:].T
            next_values = map_rows(lambda state: compute_q_values(target_theta, state), next_states).max(axis=1)
            td_targets = rewards + discounts * next_values

            def compute_loss(theta):
                q_values = map_rows(lambda state: compute_q_values(theta, state), states)
                return jnp.mean((jnp.where(actions, q_values[:, 1], q_values[:, 0]) - td_targets) ** 2)

            if gradient_method == "SPSA":
                perturbed = theta + config.perturbation * jnp.stack([direction, -direction])
                loss_plus, loss_minus = map_rows(compute_loss, perturbed)
                theta -= LEARNING_RATE * (loss_plus - loss_minus) / (2 * config.perturbation) * direction
            else:
                theta -= LEARNING_RATE * jax.grad(compute_loss)(theta)
            return theta, select_action(theta, observation)

        options = {"xla_cpu_enable_fast_math": True, **COMPILER_OPTIONS[batching]}
        self.select_action = jax.jit(select_action, compiler_options=options)
        self.update_and_act = jax.jit(update_and_act, compiler_options=options)

        rng = np.random.default_rng(0)
        theta = rng.uniform(-3, 3, len(parameters)).astype(np.float32)
        states = rng.normal(size=(4, qubit_count))
        expected = evaluate_model(model.make_runner(4, 0), theta[None], spec.normalise_features(states), rng)[0]
        actual = [compute_q_values(theta, state) for state in np.float32(states)]
        np.testing.assert_allclose(actual, expected, atol=2e-4)

    def train(self):
        """Train from the initial parameters, and return the number of environment steps."""
        config = self.config
        theta = self.parameters
        rng = np.random.default_rng(0)
        env = gymnasium.make(config.env, disable_env_checker=True)
        observation = env.reset(seed=0)[0]
        # Each row is a transition: the state, the next state, the action, the reward and the discount.
        replay_buffer = np.zeros((STEP_COUNT, 2 * len(observation) + 3), np.float32)
        batch_indices = (rng.random((STEP_COUNT, config.batch)) * np.arange(STEP_COUNT)[:, None]).astype(int)
        directions = np.float32(rng.choice([-1, 1], (STEP_COUNT, len(theta))))
        uniform_draws = rng.random((STEP_COUNT, 2)).tolist()
        for step, (exploration_draw, action_draw) in enumerate(uniform_draws):
            greedy_action = None
            if step >= config.batch and step % config.update_every == 0:
                transitions = replay_buffer[batch_indices[step]]
                theta, greedy_action = self.update_and_act(
                    theta, self.parameters, transitions, directions[step], observation
                )
            if exploration_draw < config.epsilon_min:
                action = int(action_draw < 0.5)
            else:
                if greedy_action is None:
                    greedy_action = self.select_action(theta, observation)
                action = np.asarray(greedy_action).item()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            discount = 0.0 if terminated else config.discount
            replay_buffer[step] = *observation.tolist(), *next_observation.tolist(), action, reward / 100, discount
            observation = env.reset()[0] if terminated or truncated else next_observation
        theta.block_until_ready()
        return STEP_COUNT
