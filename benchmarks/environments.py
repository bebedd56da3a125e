"""Learning on the classic control tasks, and training speed against PennyLane: python benchmarks/environments.py

Every part needs the `gym` extra, and `speed` also needs the `peers` group. Times are CPU time, summed over threads.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measure import print_measurement

import qrl_fed
from qrl_fed.config import Config, build_config, read_scenario
from qrl_fed.config.registries import TASKS
from qrl_fed.protocol.messages import decode_setup
from qrl_fed.qmodel.model import Model
from qrl_fed.rl.trainer import train_round
from qrl_fed.runtime.server_setup import build_server_context, ignore_event
from qrl_fed.runtime.simulation import build_checked_model
from qrl_fed.server.network import Network

SCENARIO_DIRECTORY = Path(__file__).parents[1] / "scenarios"
SEEDS = range(10)
MAX_RUN_SECONDS = 150
TIMING_REPETITIONS = 5
TIMED_EPISODES = 500
MIN_SPEEDUP = 8  # over the fastest PennyLane variant


class LearningTarget(NamedTuple):
    solved_return: float
    min_solved_seeds: int


# By arm of classic-control.toml.
TARGETS = {
    "CartPole, DQN": LearningTarget(475, 9),
    "Acrobot, DQN": LearningTarget(-100, 9),
    "FrozenLake, DQN": LearningTarget(1, 9),
    "slippery lake, DQN": LearningTarget(0.68, 5),
    "CliffWalking, DQN": LearningTarget(-17, 9),
    "CartPole, search": LearningTarget(475, 10),
    "CartPole, search, shots": LearningTarget(475, 10),
    "Acrobot, search": LearningTarget(-100, 10),
    "Acrobot, search, shots": LearningTarget(-100, 10),
    "MountainCar, search": LearningTarget(-110, 10),
    "MountainCar, search, shots": LearningTarget(-110, 10),
}
MANY_CLIENT_SETTINGS = {
    "CartPole, DQN": {"clients": 64, "episodes": 64, "rounds": 150},
    "CartPole, search": {"clients": 64},
}


def measure_arm(arm_name: str, **overrides: int) -> None:
    target = TARGETS[arm_name]
    settings = read_scenario(SCENARIO_DIRECTORY / "classic-control.toml")["arms"][arm_name] | overrides
    qrl_fed.simulate(progress=False, **settings | {"rounds": 1})  # so that compilation is not timed
    final_returns = []
    run_seconds = []
    for seed in SEEDS:
        start_time = time.process_time()
        records = qrl_fed.simulate(seed=seed, workers=1, progress=False, **settings)["rounds"]
        run_seconds.append(time.process_time() - start_time)
        final_returns.append(records[-1]["return"])
        print(f"{arm_name}, seed {seed}: return {final_returns[-1]:g}", flush=True)
    solved_count = sum(final_return >= target.solved_return for final_return in final_returns)
    label = f"  seeds that reach {target.solved_return} (median {np.median(final_returns):g})"
    print_measurement(label, solved_count, min_value=target.min_solved_seeds)
    print_measurement("  the slowest run", max(run_seconds), "s", max_value=MAX_RUN_SECONDS)


def measure_learning() -> None:
    for arm_name in TARGETS:
        measure_arm(arm_name)


def measure_many_clients() -> None:
    for arm_name, overrides in MANY_CLIENT_SETTINGS.items():
        measure_arm(arm_name, **overrides)


def prepare_training(config: Config) -> tuple[Model, np.ndarray, Callable[[], int]]:
    """Return the model, its initial parameters, and a function that trains one client and returns its step count."""
    task = TASKS[config.task]
    simulated_task = task.open_simulation(config, build_checked_model(config), task.load_data(config, map, None))
    model = simulated_task.task.model
    server_context = build_server_context(config, simulated_task.task, Network(1), None, ignore_event, 0)
    client_task = simulated_task.client_data.open_task(0, decode_setup(server_context.setup, "the setup"), model)
    make_environment = partial(client_task.make_environment, context=[])
    rng = np.random.default_rng(0)
    parameters = model.init_parameters(rng)

    def train_client() -> int:
        # In the final round the exploration rate is at its minimum, as it is for PennyLane.
        result = train_round(
            model,
            config,
            make_environment,
            parameters,
            None,
            server_round=config.rounds,
            episode_count=TIMED_EPISODES,
            rng=rng,
        )
        return result.metrics.steps

    return model, parameters, train_client


def measure_steps_per_second(train: Callable[[], int]) -> float:
    """Return the highest rate of several calls of `train`, which excludes the call that compiles."""
    rates = []
    for _ in range(TIMING_REPETITIONS):
        start_time = time.process_time()
        step_count = train()
        rates.append(step_count / (time.process_time() - start_time))
    return max(rates)


def measure_speed() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that XLA spends no CPU time on idle threads
    try:
        from peer_dqn import VARIANTS, PennyLaneDqn
    except ImportError as error:
        print(f"The speed comparison with PennyLane is skipped: {error}")
        return

    learner_rates = {}
    for learner in ("duelling", "dqn"):  # PennyLane then reuses the settings and the model of "dqn"
        config = build_config(SCENARIO_DIRECTORY / "cartpole.toml", learner=learner)
        model, parameters, train_client = prepare_training(config)
        learner_rates[learner] = measure_steps_per_second(train_client)
        print_measurement(f"qrl-fed, {learner}: training steps per second", learner_rates[learner])
    pennylane_rates = []
    for variant in VARIANTS:
        pennylane_rates.append(measure_steps_per_second(PennyLaneDqn(config, model, parameters, *variant).train))
        print_measurement(f"PennyLane on JAX, {', '.join(variant)}: training steps per second", pennylane_rates[-1])
    for learner, rate in learner_rates.items():
        print_measurement(
            f"qrl-fed, {learner}, over the fastest of those", rate / max(pennylane_rates), "×", min_value=MIN_SPEEDUP
        )


def main() -> None:
    parts = {"learning": measure_learning, "clients": measure_many_clients, "speed": measure_speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(parts), help="run only this part")
    options = parser.parse_args()
    for name in [options.only] if options.only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
