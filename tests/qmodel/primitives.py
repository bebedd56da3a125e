"""Fake primitives that simulate no circuit, and a parser of the printed cost estimate."""

import math
import re
from types import SimpleNamespace

import numpy as np
from qiskit.primitives import StatevectorEstimator


class FakeEstimator(StatevectorEstimator):
    """Each value is a function of the angles. It counts shots as Qiskit's BackendEstimatorV2 does."""

    def __init__(self, device=None):
        super().__init__()
        self.backend = device
        self.totals = np.zeros(3, int)  # jobs, circuits, shots
        self.batches = []  # the angles of each job

    def compute_values(self, angles, observable_count):
        return np.cos(np.outer(10 + 7 * np.arange(observable_count), angles.sum(axis=1)))

    def run(self, pubs, *, precision=None):
        circuit_count = sum(len(angles) for _, _, angles in pubs)
        self.totals += 1, circuit_count, circuit_count * math.ceil(1 / precision**2)
        self.batches.append(pubs[0][2])
        values = [self.compute_values(angles, len(observables)) for _, observables, angles in pubs]
        result = [SimpleNamespace(data=SimpleNamespace(evs=pub_values)) for pub_values in values]
        return SimpleNamespace(result=lambda: result, status=lambda: "DONE")


class ConstantEstimator(FakeEstimator):
    """Every value is 0, so a greedy policy takes action 0 and every decision is a near tie."""

    def compute_values(self, angles, observable_count):
        return np.zeros((observable_count, len(angles)))


def parse_cost_estimate(capsys):
    """Return the numbers of jobs, circuits and shots in the last printed estimate."""
    text = " ".join(capsys.readouterr().err.split()).replace(",", "")
    return list(map(int, re.findall(r"up to (\d+) jobs of (\d+) circuits and (\d+) shots", text)[-1]))
