"""Scores each client's policy on held-out data that is distributed as that client's is, and on its own back end."""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, cast

import numpy as np

from qrl_fed.common.records import Score
from qrl_fed.protocol.task import ClientScorer
from qrl_fed.qmodel.model import Model


class ClientEvaluator:
    """Computes the task's metric for every client.

    Args:
        scorers: The result of `ServerTask.make_client_scorers`.
        models: Client n is scored with the model at index n modulo their count.
        metric: `Task.metric`.
    """

    def __init__(
        self, scorers: Sequence[ClientScorer], models: Sequence[Model], metric: Literal["cost", "return"]
    ) -> None:
        self._scorers = scorers
        self._models = models
        self._metric = metric

    def score_clients(self, policies: Sequence[np.ndarray], server_round: int) -> list[float | None]:
        """Score `policies`, one for each client. Clients with the same data, model and policy are scored once."""
        scores_by_key: dict[tuple[ClientScorer, Model, bytes], float | None] = {}
        scores = []
        for client, (scorer, parameters) in enumerate(zip(self._scorers, policies, strict=True)):
            model = self._models[client % len(self._models)]
            key = (scorer, model, parameters.tobytes())
            if key not in scores_by_key:
                scores_by_key[key] = scorer(model, parameters, server_round)
            scores.append(scores_by_key[key])
        return scores

    def summarise_scores(self, scores: Sequence[float | None]) -> Score:
        """Return the mean and the worst of the result of `score_clients`, as further keys of a score."""
        values = [score for score in scores if score is not None]
        worst = max(values) if self._metric == "cost" else min(values)
        return cast(Score, {f"client_{self._metric}": fmean(values), f"worst_client_{self._metric}": worst})
