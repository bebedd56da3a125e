"""The circuit presets and model architectures, with the default settings that each one overrides."""

from typing import Any, NamedTuple


class Version(NamedTuple):
    """A circuit preset. Add one to `VERSIONS` to make its name a valid `version`.

    Attributes:
        qubits: The number of qubits.
        outputs: The observable of each output (EXTEND, CUT and so on), as {qubits of a Z parity: weight}.
        defaults: The settings whose defaults this version overrides.
    """

    qubits: int
    outputs: tuple[dict[tuple[int, ...], float], ...]
    defaults: dict[str, Any]


VERSIONS = {
    "A": Version(5, ({(0,): 1}, {(1,): 1}), {}),
    "B": Version(
        8,
        ({(0,): 1, (1, 2): 0.1, (2, 3): 0.1}, {(1,): 1, (3, 4): 0.1, (5, 6): 0.1}),
        {"features": "lookahead-B"},
    ),
    "C": Version(
        6,
        # The outputs are EXTEND, CUT, DROP, and the recurrent state that the shadow qubit receives in the next step.
        # The last CNOT ring maps one qubit's Z to a product over most qubits; a parity of neighbours cancels that.
        ({(1, 2): 1}, {(0, 1): 1}, {(2, 3): 1}, {(0,): 1}),
        {
            "features": "lookahead-C",
            "drop": True,
            "shadow": True,
            "learner": "sac",
            "entanglement": "ring",
            "adaptive_shots": True,
            "spikes": 0.03,
        },
    ),
    "D": Version(5, ({(0,): 1}, {(1,): 1}, {(2,): 1}), {"features": "D", "layers": 3}),
}


class Architecture(NamedTuple):
    """A value of the `model` setting: a circuit or a neural network.

    Attributes:
        ansatz: The name of the circuit's ansatz, or None for a neural network.
        hidden: The width of each of the network's hidden layers, or None for the setting `hidden_widths`.
        defaults: The settings whose defaults this model overrides.
    """

    ansatz: str | None
    hidden: tuple[int, ...] | None
    defaults: dict[str, Any]

    @property
    def is_circuit(self) -> bool:
        return self.ansatz is not None


_HIDDEN_WIDTHS = {"linear": (), "mlp4": (4,), "mlp64": (64,), "mlp32x32": (32, 32), "mlp": None}
_DINA_DEFAULTS = {
    "entanglement": "ring",
    "encoding": "reciprocal",
    "head": True,
    "optimiser": "adam",
    "update_every": 8,
}
MODELS = {
    "circuit": Architecture("layered", (), {}),
    "dina": Architecture("dina", (), _DINA_DEFAULTS),
    **{name: Architecture(None, widths, {}) for name, widths in _HIDDEN_WIDTHS.items()},
    **{f"{name}-adam": Architecture(None, widths, {"optimiser": "adam"}) for name, widths in _HIDDEN_WIDTHS.items()},
}

# The Gymnasium task's defaults, which apply instead of the version's and the objective's.
ENV_DEFAULTS: dict[str, Any] = {
    "clients": 4,
    "rounds": 150,
    "episodes": 64,
    "steps": 4096,
    "layers": None,
    "init_range": 0.3,
    "entanglement": "ring",
    "learning_rate": 0.015,
    "halving_rounds": None,
    "reference_clients": 4,
    "perturbation": 0.05,
    "discount": 0.99,
    "batch": 64,
    "update_every": 4,
    "memory": 50_000,
    "epsilon_min": 0.2,
    "explore_steps": 100,
    "explore_cut": None,
    "advantage_weight": 0.1,
    "advantage_margin": "auto",
    "critic_widths": (32, 32),
}
