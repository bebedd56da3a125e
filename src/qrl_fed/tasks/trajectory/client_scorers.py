"""Each client's share of the validation taxis, and the cost of a policy on that share."""

from collections.abc import Callable
from functools import partial

import numpy as np

from qrl_fed.common.rng import make_rng
from qrl_fed.config import Config
from qrl_fed.data.frame import find_taxis_inside, to_trajectories
from qrl_fed.data.logs import Logs
from qrl_fed.data.partition import compute_median_positions, partition_taxis
from qrl_fed.data.trajectories import CoordinateFrame
from qrl_fed.protocol.task import ClientScorer
from qrl_fed.qmodel.model import Model
from qrl_fed.tasks.trajectory.env.environment import run_greedy_policy
from qrl_fed.tasks.trajectory.env.episode import Action
from qrl_fed.tasks.trajectory.evaluation.evaluator import Evaluator
from qrl_fed.tasks.trajectory.objectives.metrics import compute_totals, make_empty_cuts
from qrl_fed.tasks.trajectory.objectives.problem import Problem


def partition_validation_taxis(
    validation: Logs, client_logs: Logs, client_taxis: list[np.ndarray], frame: CoordinateFrame
) -> list[tuple[int, ...]]:
    """Assign each validation taxi to the client that has the nearest taxi, by median position.

    The shares then follow the sizes and the districts of any partition. A client that would have no validation taxi
    shares the one that is nearest to any of its own.

    Args:
        validation: The validation taxis.
        client_logs: The taxis of all the clients.
        client_taxis: For each client, the indices of its taxis in `client_logs`.
        frame: The run's coordinate frame. Taxis that are entirely outside it are not assigned.

    Returns:
        For each client, at least one index into `validation.ids`.
    """
    from scipy.spatial import KDTree  # slow to import

    validation_taxis = find_taxis_inside(validation, frame)
    validation_positions = compute_median_positions(validation, frame)[validation_taxis]
    client_positions = compute_median_positions(client_logs, frame)[np.concatenate(client_taxis)]
    taxi_clients = np.repeat(np.arange(len(client_taxis)), [len(taxis) for taxis in client_taxis])
    _, nearest_client_taxis = KDTree(client_positions).query(validation_positions)
    distances, nearest_validation_taxis = KDTree(validation_positions).query(client_positions)

    shares = []
    for client in range(len(client_taxis)):
        share = validation_taxis[taxi_clients[nearest_client_taxis] == client]
        if not len(share):
            is_own = taxi_clients == client
            share = validation_taxis[nearest_validation_taxis[is_own][[distances[is_own].argmin()]]]
        shares.append(tuple(share.tolist()))
    return shares


def make_trajectory_scorers(
    config: Config, evaluator: Evaluator, client_logs: Logs, get_problem: Callable[[], Problem]
) -> list[ClientScorer]:
    """Implement `ServerTask.make_client_scorers`. `get_problem` returns the problem with the current `own_od`."""
    _, validation = evaluator.split_logs
    frame = evaluator.frame

    def compute_cost(logs: Logs, model: Model, parameters: np.ndarray, server_round: int) -> float | None:
        problem = get_problem()
        trajectories = to_trajectories(logs, frame)
        uncut = compute_totals(problem.centres, trajectories, make_empty_cuts(trajectories))
        if not uncut.ied:  # a cost is relative to never cutting
            return None
        rng = make_rng(config.seed, "evaluate client", server_round)
        rollout = run_greedy_policy(model, parameters, problem, trajectories, model.settings.eval_shots, rng)
        totals = compute_totals(problem.centres, trajectories, rollout.actions == Action.CUT)
        return float(evaluator.objective.compute_cost(problem, totals.ied, totals.segment_count, uncut))

    shares = partition_validation_taxis(validation, client_logs, partition_taxis(client_logs, frame, config), frame)
    scorers = {share: partial(compute_cost, validation.select_taxis(share)) for share in set(shares)}
    return [scorers[share] for share in shares]
