"""The REINFORCE example of docs/learners.md, on our model and on PennyLane's: python benchmarks/own_learner.py

It needs the `gym` extra and the `peers` group. Only `job.model` differs between the two sides. Times are CPU time on
one core, and exclude compilation.
"""

import argparse
import os
import re
import time
from pathlib import Path
from typing import Any

import numpy as np
from measure import print_measurement

import qrl_fed
from qrl_fed.config import build_config
from qrl_fed.rl.model_function import ModelFunction
from qrl_fed.runtime.simulation import build_checked_model

PAGE = Path(__file__).parents[1] / "docs/learners.md"
SETTINGS: dict[str, Any] = {"env": "CartPole-v1", "clients": 4, "rounds": 30, "episodes": 32, "workers": 1}
SOLVED_RETURN = 475
MIN_SPEEDUP = 2


def load_example_learner() -> qrl_fed.Learner:
    source = re.findall(r"```python\n(.*?)\nresult = ", PAGE.read_text("utf-8"), re.DOTALL)[0]
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["Reinforce"]()


class ModelSubstitute:
    """Runs `learner` with `model` instead of the job's."""

    def __init__(self, learner: qrl_fed.Learner, model: object) -> None:
        self.learner = learner
        self.model = model

    def train(self, job: Any) -> Any:
        return self.learner.train(job._replace(model=self.model))


def build_peer_model(batching: str) -> object:
    """Return PennyLane's model, after checking its outputs and its gradient against ours."""
    from peer_model import PennyLaneModel

    model = build_checked_model(build_config(**SETTINGS))
    rng = np.random.default_rng(0)
    ours = ModelFunction(model, rng)
    peer = PennyLaneModel(model, batching)
    parameters = rng.uniform(-3, 3, ours.parameter_count)
    states = rng.normal(size=(70, ours.feature_count)).astype(np.float32)
    weights = rng.normal(size=(70, ours.action_count))
    np.testing.assert_allclose(peer(parameters, states), ours(parameters, states), atol=2e-4)
    expected_gradient = ours.compute_gradient(parameters, states, weights)
    np.testing.assert_allclose(peer.compute_gradient(parameters, states, weights), expected_gradient, atol=2e-3)
    return peer


def measure_learner(name: str, learner: qrl_fed.Learner, seed_count: int) -> float:
    """Print each seed's return and time, and return the CPU seconds of whole runs for each training step."""
    qrl_fed.simulate(learner=learner, progress=False, **SETTINGS | {"rounds": 1})  # so that compilation is not timed
    total_seconds = 0.0
    total_steps = 0
    solved_count = 0
    for seed in range(seed_count):
        start_time = time.process_time()
        records = qrl_fed.simulate(learner=learner, seed=seed, progress=False, **SETTINGS)["rounds"]
        seconds = time.process_time() - start_time
        step_count = sum(record.get("steps", 0) for record in records)
        print(f"{name}, seed {seed}: return {records[-1]['return']:g}, {step_count:,} steps, {seconds:.1f} s")
        total_seconds += seconds
        total_steps += step_count
        if records[-1]["return"] >= SOLVED_RETURN:
            solved_count += 1
    print_measurement(f"{name}: seeds solved, of {seed_count}", solved_count)
    return total_seconds / total_steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="number of seeds, from 0")
    seed_count = parser.parse_args().seeds
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # so that XLA spends no CPU time on idle threads
    learner = load_example_learner()
    our_seconds = measure_learner("qrl-fed", learner, seed_count)
    peer_seconds = min(
        measure_learner(f"PennyLane, {batching}", ModelSubstitute(learner, build_peer_model(batching)), seed_count)
        for batching in ("map", "vmap")
    )
    # Rounding makes the two sides' episodes diverge, so their times are compared for equal numbers of steps.
    print_measurement("qrl-fed over the faster PennyLane", peer_seconds / our_seconds, "×", min_value=MIN_SPEEDUP)


if __name__ == "__main__":
    main()
