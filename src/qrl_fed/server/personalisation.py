"""Personalisation: after the last round, each client fine-tunes the final model, and nothing is averaged."""

import time
from dataclasses import replace
from typing import cast

import numpy as np
from flwr.serverapp import Grid

from qrl_fed.common.records import Personalisation, Score
from qrl_fed.server.rounds import RoundLoop, ServerContext, average_scores
from qrl_fed.server.strategies import MAX_SCORED_CLIENTS, Strategy
from qrl_fed.storage.checkpoint_validation import validate_resumed_state


def _restore_strategy(server_context: ServerContext) -> Strategy:
    """Start from the final global parameters, or from each client's parameters in the checkpoint."""
    assert server_context.personalisation
    checkpoint = server_context.checkpoint
    strategy = server_context.personalisation.make_strategy()
    if checkpoint.personalisation_rounds:
        stored = replace(checkpoint, strategy=checkpoint.personalisation_state)
        parameter_count = server_context.task.model.parameter_count
        validate_resumed_state(stored, strategy.get_state(), parameter_count, len(checkpoint.context))
        strategy.restore_state(stored.strategy)
    return strategy


class PersonalisationLoop(RoundLoop):
    """Runs the rounds of personalisation that remain after the context's checkpoint. The global model is unchanged."""

    def __init__(self, grid: Grid, server_context: ServerContext) -> None:
        settings = server_context.settings.model_copy(update={"steps": None})  # `personalise_episodes` is the budget
        strategy = _restore_strategy(server_context)
        super().__init__(grid, server_context._replace(settings=settings, strategy=strategy))

    def run(self) -> None:
        checkpoint = self.checkpoint
        checkpoint.pending.clear()  # the asynchronous requests that were still open after the last round
        plan = self.server_context.personalisation
        assert plan
        for round_index in range(len(checkpoint.personalisation_rounds), plan.round_count):
            round_start_time = time.perf_counter()
            metrics = self._train_round(self.settings.rounds + 1 + round_index) | self.network.close_round()
            checkpoint.train_seconds += time.perf_counter() - round_start_time
            checkpoint.total_seconds = time.perf_counter() - self._start_time
            checkpoint.personalisation_rounds.append(metrics)
            checkpoint.personalisation_state = self.strategy.get_state()
            checkpoint.network = self.network.get_state()
            self.server_context.save(checkpoint)


def score_personalisation(server_context: ServerContext) -> Personalisation:
    """Score the global and the personalised policies, on each client's data and on the server's.

    Args:
        server_context: The context with which `PersonalisationLoop` ran. Its task has already built its results.

    Returns:
        The key `personalisation` of the result.
    """
    task = server_context.task
    evaluator = server_context.client_evaluator
    assert evaluator
    checkpoint = server_context.checkpoint
    last_record = checkpoint.rounds[-1]
    last_round = last_record["round"]
    policies = _restore_strategy(server_context).list_client_policies()

    # The last round's evaluation episodes and shot noise are used again, so that the scores are paired.
    global_policies = server_context.strategy.list_client_policies()
    before = last_record.get("client_scores") or evaluator.score_clients(global_policies, last_round)
    after = evaluator.score_clients(policies, last_round)
    server_score = average_scores(task.evaluate(policies[:MAX_SCORED_CLIENTS], last_round))
    task.context = checkpoint.context  # `evaluate` may have replaced that of the global policy
    global_score = cast(Score, {key: value for key, value in last_record.items() if key in server_score})

    round_counts = np.zeros(len(policies), int)
    for metrics in checkpoint.personalisation_rounds:
        round_counts[metrics["clients"]] += 1
    return {
        "before": global_score | evaluator.summarise_scores(before),
        "after": server_score | evaluator.summarise_scores(after),
        "clients": [
            {
                "before": before[client],
                "after": after[client],
                "rounds": int(round_counts[client]),
                "parameters": parameters.tolist(),
            }
            for client, parameters in enumerate(policies)
        ],
        "rounds": checkpoint.personalisation_rounds,
    }
