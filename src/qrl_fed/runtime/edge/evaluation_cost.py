"""The operations that a client's conventional simulator takes to evaluate the model once."""

from typing import NamedTuple

from qrl_fed.qmodel.model import GATE_FLOPS, CircuitModel, Model


class EvaluationCost(NamedTuple):
    """The cost of one evaluation of the model, in floating-point operations."""

    state_flops: int  # to compute the state, or a network's outputs
    shot_flops: int = 0  # to draw one shot
    shot_count: int = 0  # of one evaluation, in one measurement basis


def compute_evaluation_cost(model: Model) -> EvaluationCost:
    """Charge noise as a density matrix, and each shot as a binary search over the outcomes."""
    if not isinstance(model, CircuitModel):
        return EvaluationCost(model.flops)
    state_flops = model.flops
    if model.settings.noise:
        state_flops = GATE_FLOPS * len(model.routed.steps) * 4 ** len(model.routed.layout)
    return EvaluationCost(state_flops, model.circuit.qubits, model.settings.shots)
