"""Models built from a `ModelSpec`: the layout of their parameters, and their runners on the configured back end."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrl_fed.circuits import angles
from qrl_fed.circuits.bases import Measurement, apply_to_each_bit, group_measurement_bases
from qrl_fed.circuits.description import Circuit, Gate
from qrl_fed.circuits.light_cone import find_light_cone
from qrl_fed.circuits.noise import NOISE_PRESETS, RoutedCircuit, Step, apply_noise_preset
from qrl_fed.common.errors import InputError
from qrl_fed.common.rng import make_rng
from qrl_fed.config.fields import ObjectReference
from qrl_fed.config.groups import BURST_SHOTS, BackendSettings
from qrl_fed.config.registries import BACKENDS
from qrl_fed.jit import compiled
from qrl_fed.jit.lanes import allocate_aligned, get_padded_length
from qrl_fed.qmodel.codec import Codec
from qrl_fed.qmodel.interface import Runner, RunnerOptions, forward
from qrl_fed.qmodel.mlp import count_parameters, make_mlp
from qrl_fed.qmodel.simulator.angle_codegen import SHIFTED_STEP_OFFSET
from qrl_fed.qmodel.simulator.codegen import CompiledCircuit, Head, ParameterShiftTerm, Sampling
from qrl_fed.qmodel.simulator.methods.selection import select_method
from qrl_fed.qmodel.simulator.runner import SimulatorRunner, evaluate_from_python
from qrl_fed.qmodel.simulator.shots import MAX_NORMAL_READOUTS, MIN_NORMAL_SHOTS, add_pairwise_products
from qrl_fed.qmodel.spec import DEFAULT_UPLOAD_COUNT, ModelSpec

GATE_FLOPS = 6  # floating-point operations of one gate on each amplitude
_COMPILE_LOCK = threading.Lock()  # clients on threads share a model, and only one of them should compile it


class NetworkModel:
    """A classical network, as a control. It has the same attributes as `CircuitModel`, where they apply."""

    angle_count = 0
    runs_in_lockstep = False
    stored_parameters: np.ndarray | None = None

    def __init__(self, spec: ModelSpec, settings: BackendSettings) -> None:
        self.spec = spec
        self.settings = settings
        self.widths = (len(spec.features), *spec.hidden, len(spec.actions))
        self.parameter_count = count_parameters(self.widths)
        self.live_indices = np.arange(self.parameter_count)
        self.live_features = list(range(len(spec.features)))
        self.upload_count = DEFAULT_UPLOAD_COUNT
        self.codec = Codec(self.parameter_count, 0)
        self.flops = 2 * self.parameter_count
        self.neutral_parameters = np.zeros(self.parameter_count)

    def init_parameters(self, rng: np.random.Generator) -> np.ndarray:
        """Return random initial parameters, float32 of shape (parameter_count,)."""
        return rng.uniform(-self.spec.init_range, self.spec.init_range, self.parameter_count).astype(np.float32)

    def make_runner(self, lane_count: int, shots: int, **_: bool) -> Runner:
        """Return a runner for up to `lane_count` evaluations at once. The other arguments apply only to circuits."""
        return make_mlp(self.widths, lane_count)


class _Compilation(NamedTuple):
    """The native code and constant arrays that all runners with the same options share."""

    code: CompiledCircuit
    steps: tuple[Step, ...]
    has_exact_gradient: bool
    shift_terms: np.ndarray  # int64 [terms, 2]: the parameter and the shift of each `ParameterShiftTerm`
    basis_offsets: np.ndarray  # int64 [bases + 1]: the first row of each basis in `outcome_values`
    outcome_values: np.ndarray  # float32 [outcomes, readouts]


class CircuitModel:
    """A variational circuit.

    Its parameter vector holds the periodic parameters, the circuit's other parameters, and any trained head.

    Attributes:
        angle_count: The number of periodic parameters.
        cone: The gates in the light cone of the observables.
        live_indices: The indices of the parameters that can change an output.
        live_features: The indices of the features that can change an output.
        upload_count: The largest number of gates that encode one feature.
        neutral_parameters: The centre of the initial distribution, of shape (parameter_count,).
        flops: The cost of one evaluation on a conventional statevector simulator.
        stored_parameters: The parameters of `init_from`, with which the run starts instead of random ones.
    """

    stored_parameters: np.ndarray | None = None

    def __init__(self, spec: ModelSpec, settings: BackendSettings) -> None:
        assert spec.circuit
        self.spec = spec
        self.settings = settings
        self.circuit: Circuit = spec.circuit
        self.angle_count = self.circuit.angles
        self.head = _build_head(spec, self.circuit)
        self.light_cone = find_light_cone(self.circuit)
        self.bases = group_measurement_bases(self.circuit)

        gate_parameter_count = len(self.circuit.parameters)
        self.parameter_count = gate_parameter_count + int((self.head.parameter_indices >= 0).sum())
        live_gate_parameters = sorted(_count_variable_uses(self.light_cone, "t"))
        self.live_indices = np.array([*live_gate_parameters, *range(gate_parameter_count, self.parameter_count)])
        feature_uses = _count_variable_uses(self.light_cone, "x")
        self.live_features = sorted(feature_uses)
        self.upload_count = max(feature_uses.values(), default=1)

        self.codec = Codec(self.parameter_count, self.angle_count, settings.bits)
        self.neutral_parameters = _compute_neutral_parameters(self.circuit, self.head)
        live_qubits = {qubit for gate in self.light_cone for qubit in gate.qubits}
        self.flops = GATE_FLOPS * len(self.light_cone) * 2 ** len(live_qubits)
        self._compilations: dict[tuple[Sampling, int, bool, bool], _Compilation] = {}

    def init_parameters(self, rng: np.random.Generator) -> np.ndarray:
        """Return initial parameters, float32 of shape (parameter_count,). Those of the head are not randomised."""
        offsets = rng.uniform(-self.spec.init_range, self.spec.init_range, len(self.circuit.parameters))
        return (self.neutral_parameters + np.pad(offsets, (0, self.parameter_count - len(offsets)))).astype(np.float32)

    @property
    def runs_in_lockstep(self) -> bool:
        """Whether the back end needs all the episodes of an evaluation in one batch, so that they take few jobs."""
        return BACKENDS[str(self.settings.backend)].runs_in_lockstep

    @cached_property
    def routed(self) -> RoutedCircuit:
        """The circuit that is executed. Under noise it keeps the gates outside the light cone, which decohere too."""
        noise = self.settings.noise
        if routed := add_routing(self.spec, noise).routed:
            return routed
        return apply_noise_preset(self.circuit.gates if noise else self.light_cone, self.circuit, self.bases, noise)

    @cached_property
    def shot_values(self) -> list[np.ndarray]:
        """For each basis, the value of each of its parts under each outcome, of shape (part_count, 2^qubit_count)."""
        inverse_confusions = self.routed.invert_confusion_matrices() if self.settings.mitigation else []
        return [apply_to_each_bit(inverse_confusions, basis.compute_eigenvalues()) for basis in self.bases]

    def make_runner(
        self,
        lane_count: int,
        shots: int,
        *,
        training: bool = False,
        adaptive: bool = False,
        gradient: bool = False,
        choosing: bool = False,
    ) -> Runner:
        """Return a runner on the configured back end, for use by one thread.

        Args:
            lane_count: The maximum number of evaluations in one call of `forward`.
            shots: The shots of each evaluation in each basis, or 0 for exact values.
            training: Whether shot noise may be drawn from its normal approximation.
            adaptive: Whether to stop after `BURST_SHOTS` shots unless the two best actions are nearly tied.
            gradient: Whether the runner must support `backward`.
            choosing: Whether the outputs are used only to select actions. All actions' values may then have a common
                offset, which needs fewer random draws.

        Raises:
            InputError: If the back end cannot run this circuit.
        """
        backend_name = str(self.settings.backend)
        BACKENDS.check_name(backend_name)
        options = RunnerOptions(lane_count, shots, training, adaptive, gradient, choosing)
        return BACKENDS[backend_name].make_runner(self, options)

    def make_simulator(self, options: RunnerOptions, *, is_external: bool) -> tuple[SimulatorRunner, tuple[Step, ...]]:
        """Compile the circuit, unless that is cached, and allocate a runner's buffers. Back ends call this.

        Args:
            options: The runner's options.
            is_external: Whether another back end measures the readouts. Only the head and the weights of the
                parameter-shift rule are then compiled.

        Returns:
            The runner, and the steps that are executed. These include any variables of the parameter-shift rule.
        """
        initial_shots = BURST_SHOTS if options.adaptive else options.shots
        sampling = Sampling.EXACT if is_external else self._select_sampling(options, initial_shots)
        compiled_shots = options.shots if sampling == Sampling.NORMAL else 0
        key = (sampling, compiled_shots, options.gradient, is_external)
        with _COMPILE_LOCK:
            if key not in self._compilations:
                self._compilations[key] = self._compile_circuit(*key)
        compilation = self._compilations[key]

        code = compilation.code
        rows = allocate_aligned(code.row_count, options.lane_count)
        scratch = allocate_aligned(code.scratch_block_count, 1)
        scratch[0, SHIFTED_STEP_OFFSET] = -1  # no angle is shifted
        simulator = SimulatorRunner(
            forward_address=code.forward_address,
            head_address=code.head_address,
            backward_address=code.backward_address,
            uses_parameter_shift=0 if compilation.has_exact_gradient else 1,
            action_count=len(self.spec.actions),
            circuit_parameter_count=len(self.circuit.parameters),
            shots=options.shots,
            initial_shots=initial_shots,
            live_indices=self.live_indices,
            shift_terms=compilation.shift_terms,
            outcome_offsets=compilation.basis_offsets,
            outcome_values=compilation.outcome_values,
            scratch=scratch,
            rows=rows,
            outputs=rows[: code.output_rows.stop],
            readouts=rows[code.readout_rows.start : code.readout_rows.stop],
            results=rows[code.result_rows.start : code.result_rows.stop],
            shifted_parameters=np.zeros((2, self.parameter_count), np.float32),
            execution_counts=np.zeros(2, np.int64),
        )
        return simulator, compilation.steps

    def _select_sampling(self, options: RunnerOptions, initial_shots: int) -> Sampling:
        """Select the cheapest way to simulate shots that `options` allows."""
        if not options.shots:
            return Sampling.EXACT
        max_part_count = max(len(basis.parts) for basis in self.bases)
        if options.training and initial_shots >= MIN_NORMAL_SHOTS and max_part_count <= MAX_NORMAL_READOUTS:
            return Sampling.NORMAL
        # Few outcomes can be merged unless an output is a sum of several readouts with fixed weights.
        has_summed_readouts = len(self.head.output_indices) > self.head.output_indices.max() + 1
        if options.choosing and has_summed_readouts and not self.spec.head:
            return Sampling.ACTION_SELECTION
        return Sampling.MULTINOMIAL

    def _compile_circuit(self, sampling: Sampling, shots: int, needs_gradient: bool, is_external: bool) -> _Compilation:
        steps = self.routed.steps
        measurements = self.plan_measurements(sampling)
        method = None
        if not is_external and sampling == Sampling.EXACT:
            method = select_method(self.routed, measurements, needs_gradient)
        has_exact_gradient = bool(method and method.emit_gradients)
        shift_terms: list[ParameterShiftTerm] = []
        if needs_gradient:
            shifted_steps, shift_terms = self.add_parameter_shifts(steps)
            if not has_exact_gradient:
                steps = shifted_steps
                method = None
        if not is_external and not method:
            method = select_method(self.routed.model_copy(update={"steps": steps}), measurements)
        code = CompiledCircuit(
            method,
            bases=self.bases,
            head=self.head,
            parameter_count=self.parameter_count,
            encoding=self.spec.encoding,
            sampling=sampling,
            shots=shots,
            result_count=sum(measurement.result_count for measurement in measurements),
            shift_terms=shift_terms,
            exact_gradient=has_exact_gradient,
        )
        if sampling >= Sampling.MULTINOMIAL:
            blocks = [values for values, _ in self._iter_distinct_outcomes(sampling)]
        else:
            blocks = [np.zeros((0, 0)) for _ in self.bases]
        return _Compilation(
            code=code,
            steps=steps,
            has_exact_gradient=has_exact_gradient,
            shift_terms=np.array([(term.parameter_index, term.step_index) for term in shift_terms], np.int64).reshape(
                -1, 2
            ),
            basis_offsets=np.cumsum([0, *map(len, blocks)]),
            outcome_values=_build_block_diagonal(blocks),
        )

    def add_parameter_shifts(self, steps: Sequence[Step]) -> tuple[tuple[Step, ...], list[ParameterShiftTerm]]:
        """Add a shift variable to each angle that depends on a live parameter.

        Returns:
            The new steps, and a term for each pair of a parameter and an angle, then for each parameter of the head.
        """
        shifted_steps = list(steps)
        terms = []
        live_indices = set(self.live_indices.tolist())
        for step_index, step in enumerate(steps):
            if not isinstance(step, Gate):
                continue
            if parameter_indices := live_indices.intersection(angles.find_variable_indices(step.angle, "t")):
                shifted_steps[step_index] = step._replace(angle=f"{step.angle} + s{step_index}")
                terms += [ParameterShiftTerm(index, step_index, step.angle) for index in sorted(parameter_indices)]
        terms += [ParameterShiftTerm(index) for index in range(len(self.circuit.parameters), self.parameter_count)]
        return tuple(shifted_steps), terms

    def plan_measurements(self, sampling: Sampling) -> list[Measurement]:
        """Return what `sampling` needs to be computed in each basis, before any readout error."""
        if sampling >= Sampling.MULTINOMIAL:
            tables = [outcome_indices for _, outcome_indices in self._iter_distinct_outcomes(sampling)]
        elif sampling == Sampling.NORMAL:
            tables = [add_pairwise_products(values) for values in self.shot_values]
        else:
            tables = self.shot_values
        return [Measurement(basis, table) for basis, table in zip(self.bases, tables, strict=True)]

    def _iter_distinct_outcomes(self, sampling: Sampling) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Merge the outcomes of each basis that `sampling` need not distinguish.

        Yields:
            The parts' values, of shape (distinct_count, part_count), and the row of each of the 2^qubit_count outcomes.
        """
        action_count = len(self.spec.actions)
        for basis, values in zip(self.bases, self.shot_values, strict=True):
            keys = values.T
            if sampling == Sampling.ACTION_SELECTION:  # only the differences between the actions' values matter
                readouts = [part.readout_index for part in basis.parts]
                keys = (keys * self.head.default_coefficients[readouts]) @ np.eye(action_count + 1)[
                    self.head.output_indices[readouts]
                ]
                keys[:, :action_count] -= keys[:, :1]
            _, first_indices, row_indices = np.unique(keys.round(9), axis=0, return_index=True, return_inverse=True)
            yield values.T[first_indices], row_indices


def _build_head(spec: ModelSpec, circuit: Circuit) -> Head:
    """Describe the linear map from readouts to outputs. The recurrent output's weights and bias are never trained."""
    action_count = len(spec.actions)
    output_count = action_count + 1 if spec.recurrent else action_count
    readout_outputs = np.array([readout.output for readout in circuit.readouts])
    coefficients = np.array([readout.weight for readout in circuit.readouts] + [0] * output_count, np.float32)
    coefficient_outputs = np.concatenate([readout_outputs, np.arange(output_count)])
    is_trained = spec.head & (coefficient_outputs < action_count)
    parameter_indices = np.where(is_trained, len(circuit.parameters) + is_trained.cumsum() - 1, -1)
    return Head(readout_outputs, coefficients, parameter_indices)


def _count_variable_uses(gates: Sequence[Gate], prefix: str) -> Counter[int]:
    """Count the gates that use each parameter (prefix "t") or each feature (prefix "x"), by its index."""
    return Counter(index for gate in gates for index in angles.find_variable_indices(gate.angle, prefix))


def _compute_neutral_parameters(circuit: Circuit, head: Head) -> np.ndarray:
    """Return the parameters with every rotation at 0, every input weight at 1, and the head at its defaults."""
    parameters = np.concatenate(
        [np.zeros(len(circuit.parameters)), head.default_coefficients[head.parameter_indices >= 0]]
    )
    for angle in {gate.angle for gate in circuit.gates}:
        for index in angles.find_variable_indices(angle, "t"):
            if index >= circuit.angles and angles.is_weight(angle, f"t{index}"):
                parameters[index] = 1
    return parameters


def _build_block_diagonal(blocks: Sequence[np.ndarray]) -> np.ndarray:
    matrix = np.zeros((sum(len(block) for block in blocks), sum(block.shape[1] for block in blocks)), np.float32)
    row = 0
    column = 0
    for block in blocks:
        matrix[row : row + len(block), column : column + block.shape[1]] = block
        row += len(block)
        column += block.shape[1]
    return matrix


Model = NetworkModel | CircuitModel


def build_model(spec: ModelSpec, settings: BackendSettings) -> Model:
    """Return the model that `spec` describes. Nothing is compiled until a runner is made."""
    if spec.circuit:
        return CircuitModel(spec, settings)
    return NetworkModel(spec, settings)


def make_initial_parameters(model: Model, seed: int) -> np.ndarray:
    """Return the parameters with which a run starts, float32 of shape (parameter_count,)."""
    if model.stored_parameters is not None:
        return model.stored_parameters.copy()
    return model.init_parameters(make_rng(seed, "start"))


def add_routing(spec: ModelSpec, noise: str | None) -> ModelSpec:
    """Return `spec` with its circuit routed onto the device of `noise`, so that clients need no Qiskit.

    Raises:
        InputError: If `noise` names an object that is not available, or differs from the one in `spec.routed`.
    """
    if spec.circuit and spec.circuit.has_delay and noise:
        raise InputError("the circuit has a delay, and noise does not model idle qubits: remove the delay or noise")
    if not (spec.circuit and noise) or noise in NOISE_PRESETS:
        return spec.model_copy(update={"routed": None})
    if not isinstance(noise, ObjectReference):
        if spec.routed:
            return spec
        if not noise.startswith("fake_"):
            raise InputError(
                f"noise={noise!r} was a Python object and is not stored with the run: "
                "give it again from Python, as noise="
            )
    from qrl_fed.circuits.routing import load_fake_backend, route_circuit

    device = noise.target if isinstance(noise, ObjectReference) else load_fake_backend(noise)
    routed = route_circuit(spec.circuit, str(noise), device)
    if spec.routed not in (None, routed):
        raise InputError(f"this {noise} is not the noise that the run began with: omit noise= to use the stored noise")
    return spec.model_copy(update={"routed": routed})


def select_implementation[**P, R](function: Callable[P, R], runner: Runner) -> Callable[P, R]:
    """Return the `compiled` function, or its Python original if `runner` is not a struct that Numba can call."""
    if isinstance(runner, tuple):
        return function
    return function.py_func  # type: ignore[attr-defined]


@compiled
def _run_forward(
    runner: Runner, parameters: np.ndarray, states: np.ndarray, state_count: int, rng: np.random.Generator
) -> None:
    forward(runner, parameters, states, state_count, rng)


def evaluate_model(runner: Runner, parameters: np.ndarray, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Evaluate a model from Python.

    Args:
        runner: The result of `make_runner`.
        parameters: Shape (vector_count, parameter_count), where vector_count is 1 or 2.
        states: Normalised features, of shape (state_count, feature_count).
        rng: The generator for shots.

    Returns:
        The outputs, float32 of shape (vector_count, state_count, output_count).

    Raises:
        ValueError: If the runner has too few lanes.
    """
    parameters = np.ascontiguousarray(parameters, np.float32)
    states = np.ascontiguousarray(states, np.float32)
    state_count = len(states)
    evaluation_count = len(parameters) * state_count
    if get_padded_length(evaluation_count) > runner.outputs.shape[1]:
        raise ValueError(
            f"{evaluation_count} evaluations need {get_padded_length(evaluation_count)} lanes with padding, "
            f"but the runner has {runner.outputs.shape[1]}"
        )
    if isinstance(runner, SimulatorRunner) and not runner.head_address:
        return evaluate_from_python(runner, parameters, states, rng)
    columns = np.zeros((states.shape[1], get_padded_length(state_count)), np.float32)
    columns[:, :state_count] = states.T
    select_implementation(_run_forward, runner)(runner, parameters, columns, state_count, rng)
    return runner.outputs[:, :evaluation_count].T.reshape(len(parameters), state_count, -1).copy()
