"""The default back end, which runs a circuit on the compiled simulator."""

from qrl_fed.qmodel.backends.backend import Backend
from qrl_fed.qmodel.interface import RunnerOptions
from qrl_fed.qmodel.model import CircuitModel
from qrl_fed.qmodel.simulator.runner import SimulatorRunner


class FastBackend(Backend):
    """Runs native code that is generated for each circuit. It does not import Qiskit."""

    is_external = False
    runs_in_lockstep = False

    def make_runner(self, model: CircuitModel, options: RunnerOptions) -> SimulatorRunner:
        simulator, _ = model.make_simulator(options, is_external=False)
        return simulator
