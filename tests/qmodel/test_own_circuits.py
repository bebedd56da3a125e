"""Custom circuits: import from Qiskit and OpenQASM, validation, training, and the resulting policy."""

import json
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError
from qiskit import QuantumCircuit, qasm3
from qiskit.circuit import Gate, Parameter, ParameterVector
from qiskit.circuit.library import (
    CPhaseGate,
    PauliEvolutionGate,
    PhaseGate,
    StatePreparation,
    efficient_su2,
    get_standard_gate_name_mapping,
    real_amplitudes,
    zz_feature_map,
)
from qiskit.quantum_info import Operator, SparsePauliOp, Statevector
from qiskit.synthesis import LieTrotter
from qiskit_aer.primitives import EstimatorV2
from qmodel.reference import (
    build_custom_model,
    compute_qiskit_outputs,
    draw_inputs,
    get_model,
    make_random_circuit,
    run_model,
)
from report.stored import run_command

import qrl_fed
from qrl_fed import InputError
from qrl_fed.circuits.from_qiskit import convert_circuit
from qrl_fed.circuits.qasm import read_qasm
from qrl_fed.qmodel.spec import ModelSpec

SCENARIOS = Path(__file__).parents[2] / "scenarios"
SMALL_RUN_SETTINGS = {"taxis": 40, "rounds": 2, "clients": 2, "episodes": 4}
REUPLOADING_FEATURES = ("jump", "step", "stay_cost", "extend_cost")
QASM_HEADER = 'OPENQASM 3.0;\ninclude "stdgates.inc";\ninput float x0;\ninput float a;\nqubit[2] q;\nbit[2] c;\n'


def write_qasm(directory, program):
    path = directory / "circuit.qasm"
    path.write_text(program)
    return path


def make_mixed_period_circuit():
    """Return a circuit with four 2π-periodic and four aperiodic parameters, and its observables."""
    circuit = QuantumCircuit(2)
    x = Parameter("x0")
    names = ("controlled", "double", "half", "offset", "pair", "sine", "twice", "weight")
    controlled, double, half, offset, pair, sine, twice, weight = map(Parameter, names)
    circuit.ry(weight * x + offset, 0)
    circuit.rx(half / 2 + twice, 1)
    circuit.cry(controlled, 0, 1)
    circuit.rzz(pair, 0, 1)
    circuit.rx(2 * double + sine.sin() / 3, 0)
    circuit.ry(twice / 4, 1)
    return circuit, ["IZ + XX", "ZI"]


def test_only_2pi_periodic_parameters_are_treated_as_angles():
    circuit, observables = make_mixed_period_circuit()
    model = build_custom_model(circuit, observables, bits=8)
    assert model.circuit.parameters[: model.angle_count] == ("double", "offset", "pair", "sine")
    parameter_sets, states = draw_inputs(model, 1, 3)
    operators = [SparsePauliOp(["IZ", "XX"]), "ZI"]
    original_outputs = compute_qiskit_outputs(circuit, operators, model, parameter_sets, states)
    shifted_outputs = compute_qiskit_outputs(circuit, operators, model, parameter_sets + 2 * np.pi * np.eye(8), states)
    assert (np.abs(shifted_outputs - original_outputs).max(axis=(1, 2)) < 1e-9).tolist() == [True] * 4 + [False] * 4
    assert model.codec.decode(model.codec.encode(np.full(8, 7.0)))[4:].tolist() == [7.0] * 4


PARAMETERISED_GATES = [
    gate for gate in get_standard_gate_name_mapping().values() if isinstance(gate, Gate) and gate.params
]
THETA = Parameter("θ")
PARAMETERISED_GATES += [PhaseGate(THETA).control(2), PhaseGate(THETA / 2).control(3), CPhaseGate(THETA, ctrl_state=0)]


@pytest.mark.parametrize("gate", [gate for gate in PARAMETERISED_GATES if gate.num_qubits], ids=lambda gate: gate.name)
def test_gate_parameter_is_periodic_iff_adding_2pi_preserves_its_operator(gate):
    circuit = QuantumCircuit(gate.num_qubits)
    circuit.append(gate, circuit.qubits)
    values = np.random.default_rng(0).uniform(-3, 3, circuit.num_parameters)
    operator = Operator(circuit.assign_parameters(values))
    shifts = zip(circuit.parameters, values + 2 * np.pi * np.eye(len(values)), strict=True)
    converted = convert_circuit(circuit, "")
    assert set(converted.parameters[: converted.angles]) == {
        parameter.name
        for parameter, shifted_values in shifts
        if operator.equiv(circuit.assign_parameters(shifted_values))
    }


def test_input_weight_is_initialised_to_one():
    model = build_custom_model(*make_mixed_period_circuit(), init_range=0)
    names = model.circuit.parameters
    initial_values = dict(zip(names, model.init_parameters(np.random.default_rng(0)), strict=True))
    assert initial_values == dict.fromkeys(names, 0) | {"weight": 1}


@pytest.mark.parametrize("seed", range(6))
def test_every_parameter_that_affects_an_output_is_live(seed):
    circuit, observables = make_random_circuit(seed, qubits=5, gates=3)
    observables = [observable[:1] for observable in observables]
    model = build_custom_model(circuit, observables, head=True)
    parameter_sets, states = draw_inputs(model, 1, 1)
    original_outputs = compute_qiskit_outputs(circuit, observables, model, parameter_sets, states)
    shifted_outputs = compute_qiskit_outputs(
        circuit, observables, model, parameter_sets + np.eye(model.parameter_count) / 4, states
    )
    assert set(np.flatnonzero(np.abs(shifted_outputs - original_outputs).max(axis=(1, 2)) > 1e-9)) <= set(
        model.live_indices
    )


@pytest.mark.parametrize("ansatz", [efficient_su2(5, reps=1), real_amplitudes(5, reps=1)], ids=["su2", "real"])
def test_wrapped_and_measured_library_circuit_matches_qiskit(ansatz):
    circuit = zz_feature_map(5, reps=1).compose(ansatz)
    observables = ["IIIIZ", "IIIZI"]
    wrapped = QuantumCircuit(5)
    wrapped.append(circuit.to_instruction(), range(5))
    wrapped.measure_all()
    model = build_custom_model(wrapped, observables)
    parameter_sets, states = draw_inputs(model)
    assert model.angle_count == ansatz.num_parameters
    assert run_model(model, parameter_sets, states) == pytest.approx(
        compute_qiskit_outputs(circuit, observables, model, parameter_sets, states), abs=1e-5
    )


@pytest.mark.parametrize(
    ("settings", "min_gap_closed"),
    [
        ({"circuit": efficient_su2(3, reps=1)}, 0.75),  # improves from -0.62 to 0.87
        ({"circuit": zz_feature_map(5)}, -0.5),  # from -1.37 to 0.06, since only the head is trainable
        ({"circuit": SCENARIOS / "bqn.qasm", "shots": 0, "rounds": 5, "episodes": 40}, 0.3),  # from -2.47 to 0.8
        ({"circuit": SCENARIOS / "reuploading.qasm", "features": REUPLOADING_FEATURES}, 0.75),  # from -2.64 to 0.89
    ],
    ids=["no input", "no parameter", "bqn", "reuploading"],
)
def test_training_improves_gap_closed(settings, min_gap_closed):
    result = qrl_fed.simulate(**SMALL_RUN_SETTINGS | {"rounds": 10, "episodes": 80} | settings)
    gaps_closed = [record["gap_closed"] for record in result["rounds"]]
    assert gaps_closed[0] < min_gap_closed - 0.5, "the untrained policy must be far below the bound"
    assert np.mean(gaps_closed[-3:]) > min_gap_closed  # a mean, since single rounds are noisy


def test_run_resumes_without_the_circuit_and_its_policy_does_not_import_qiskit(tmp_path):
    x = ParameterVector("x", 5)
    theta = ParameterVector("θ", 5)
    circuit = QuantumCircuit(2)
    for index in range(5):
        qubit = index % 2
        circuit.ry(theta[index] * x[index], qubit)
        circuit.crx(theta[index], qubit, 1 - qubit)
    observables = [SparsePauliOp(["IZ", "XX"], [1, -0.5]), "ZI"]

    def interrupt_after_first_round(record):
        if record["round"] == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        qrl_fed.simulate(
            out=tmp_path,
            on_round=interrupt_after_first_round,
            circuit=circuit,
            observables=observables,
            **SMALL_RUN_SETTINGS,
        )
    with pytest.raises(InputError, match="another circuit"):
        qrl_fed.simulate(out=tmp_path, resume=True, circuit=circuit.inverse())
    uninterrupted = qrl_fed.simulate(circuit=circuit, observables=observables, **SMALL_RUN_SETTINGS)
    assert qrl_fed.simulate(out=tmp_path, resume=True)["parameters"] == uninterrupted["parameters"]
    script = (
        "import sys, json, qrl_fed; policy = qrl_fed.load_policy(sys.argv[1]); state = [0.1, 0.2, 0.3, 0.4, 0.5]; "
        "print(json.dumps([policy.q_values(state).tolist(), policy.bindings(state), 'qiskit' in sys.modules]))"
    )
    values, bindings, is_qiskit_imported = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    state = Statevector(circuit.assign_parameters(bindings))
    expected_values = [state.expectation_value(SparsePauliOp(observable)).real for observable in observables]
    assert values == pytest.approx(expected_values, abs=1e-5)
    assert not is_qiskit_imported


def test_run_prints_its_inputs_and_trained_parameters(tmp_path, capsys):
    program = QASM_HEADER.replace("x0", "X_0") + "ry(X_0 + a) q;"
    qrl_fed.simulate(circuit=write_qasm(tmp_path, program), features=["jump"], **SMALL_RUN_SETTINGS | {"rounds": 0})
    assert "inputs: X_0 (jump)\ntrained: a\n" in capsys.readouterr().err


def test_qasm_gate_binds_arguments_in_declaration_order(tmp_path):
    body = "gate rotate(u, unused, a) r { rx(sqrt(u**2 + 1)) r; ry(a*u) r; }\nrotate(a, 7, arctan(x0)) q[0];"
    path = write_qasm(tmp_path, QASM_HEADER + body)
    model = build_custom_model(path, ["IZ", "IY"], encoding="none")
    x_angle = np.sqrt(0.5**2 + 1)
    y_angle = 0.5 * np.arctan(2)
    outputs = run_model(model, np.array([[0.5]]), np.array([[2.0]]))
    assert outputs[0, 0] == pytest.approx([np.cos(x_angle) * np.cos(y_angle), -np.sin(x_angle)], abs=1e-5)


def test_qasm_exported_by_qiskit_gives_the_same_outputs(tmp_path):
    circuit = zz_feature_map(5, reps=1).compose(real_amplitudes(5, reps=1))
    path = write_qasm(tmp_path, qasm3.dumps(circuit))
    qiskit_model = build_custom_model(circuit, ["IIIZZ", "XIIII"])
    qasm_model = build_custom_model(path, ["IIIZZ", "XIIII"])
    assert run_model(qasm_model, *draw_inputs(qasm_model)) == pytest.approx(
        run_model(qiskit_model, *draw_inputs(qiskit_model)), abs=1e-5
    )


@pytest.mark.parametrize("settings", [{"version": "B"}, {"version": "C"}, {"circuit": SCENARIOS / "bqn.qasm"}], ids=str)
def test_qasm_exported_by_inspect_gives_the_same_outputs(tmp_path, settings):
    [(key, value)] = settings.items()
    path = write_qasm(tmp_path, run_command("inspect", f"--{key}", value, "--qasm"))
    original_model = get_model(**settings)
    reimported_model = get_model(**settings | {"circuit": path})
    parameter_sets, states = draw_inputs(original_model)
    order = [original_model.circuit.parameters.index(name) for name in reimported_model.circuit.parameters]
    assert run_model(reimported_model, parameter_sets[:, order], states) == pytest.approx(
        run_model(original_model, parameter_sets, states), abs=1e-5
    )


@pytest.mark.parametrize(
    ("body", "settings", "message"),
    [
        ("ry(a*x0) q[0]; c[0] = measure q[0]; h q[0];", {}, "qubit 0 is measured in mid-circuit"),
        ("ry(a*x0) q[0]; reset q[0];", {}, "has a reset"),
        ("ry(a*x0) q[0]; if (c[0]) x q[1];", {}, "line 7: `if` is not supported"),
        ("ry(b*x0) q[0];", {}, "Undefined symbol 'b'"),
        ("ry(floor(a)) q[0];", {}, "floor is not a known function"),
        ("ry(a*x0) q[0]\nh q[1];", {}, "line 8"),
        ("ry(a*x0) q[0]; rz(log(0)) q[0];", {}, "inf"),
        ("input float x2; ry(a*x0*x2) q[0];", {}, "inputs are x0, x2"),
        ("ry(a*x0) q[0];", {"features": "A"}, "has 1 input, and needs one for each of the 5 features"),
        ("ry(a*x0) q[0];", {"observables": ["IZ"]}, "has 1 observable, and needs one for each of the 2 outputs"),
        ("ry(a*x0) q[0];", {"observables": ["IZ", "ZZZ"]}, "ZZZ needs one of I, X, Y and Z for each of 2"),
        ("ry(a*x0) q[0];", {"observables": ["IZ", "Z0"]}, "sum of Pauli strings"),
        ("ry(a*x0) q[0];", {"observables": ["IZ", SparsePauliOp("ZI", 1j)]}, "real"),
        ("ry(a*x0) q[0];", {"layers": 3}, "needs a built-in circuit"),
        ("ry(x0) q[0]; rz(a) q[0];", {}, "no parameter of the circuit"),
        ("rz(x0) q[0]; ry(a) q[1];", {}, "no input of the circuit"),
        ("qubit[1000000000] r;", {}, "1,000,000,000 qubits"),
        (
            "gate g0 r { h r; }" + "".join(f"gate g{n + 1} r {{ g{n} r; g{n} r; }}" for n in range(20)) + "g20 q[0];",
            {},
            "5,000",
        ),
        ("ry(a*log(-1 - x0*x0)) q[0];", {}, "not finite"),
    ],
    ids=range(19),
)
def test_unsupported_circuit_is_rejected_with_a_one_line_error(tmp_path, capsys, body, settings, message):
    path = write_qasm(tmp_path, QASM_HEADER + body)
    with pytest.raises(InputError, match=message) as caught:
        qrl_fed.simulate(circuit=path, progress=False, **SMALL_RUN_SETTINGS | {"features": ["jump"]} | settings)
    assert "\n" not in str(caught.value) + capsys.readouterr().err


def nest_gates(innermost_body, body, depth):
    """Return the definitions of gates g0 to g{depth}. In `body`, G stands for the gate one level down."""
    levels = (f"gate g{n + 1}(u) t {{ {body.replace('G', f'g{n}')} }}" for n in range(depth))
    return f"gate g0(u) t {{ {innermost_body} }}{''.join(levels)}"


def list_qubits(qubit_count):
    return ", ".join(f"r[{n}]" for n in range(qubit_count))


OPERATION_LIMIT_MESSAGE = "expand to over 20,000 operations"
TOKEN_LIMIT_MESSAGE = "expression expands to over 500 tokens"
OVERSIZED_PROGRAMS = {
    "bits": ("bit[100000000] d;", "100,000,002 classical bits, and the limit is 1,024"),
    "bits in all": ("bit[1000] d; bit[1000] e;", "2,002 classical bits"),
    "qubits in all": ("qubit[16] s;", "32 qubits"),
    "doubling calls": (nest_gates("ry(u) t;", "G(u) t; G(u) t;", 30), OPERATION_LIMIT_MESSAGE),
    "calls on a register": (nest_gates("h t;", "G(u) t; G(u) t;", 10) + "g10(a) r;" * 50, OPERATION_LIMIT_MESSAGE),
    "doubling angle": (nest_gates("ry(u) t;", "G(sin(u)*cos(u)) t;", 30), TOKEN_LIMIT_MESSAGE),
    "doubling phase": (nest_gates("gphase(u);", "G(sin(u)) t; G(cos(u)) t;", 25), TOKEN_LIMIT_MESSAGE),
    "many angles": (nest_gates("ry(u) t;", "G(sin(u)+1) t; G(cos(u)*2) t;", 12), "200,000 tokens in all"),
    "control count": ("ctrl(10000000000) @ x r[0], r[1];", "ctrl is on over 16 qubits"),
    "chained controls": ("ctrl @ " * 13 + f"ry(a) {list_qubits(14)};", OPERATION_LIMIT_MESSAGE),
    "controlled definition": (
        nest_gates("ry(u) t;", "G(u) t; G(u) t;", 9) + f"ctrl(13) @ g9(a) {list_qubits(14)};",
        OPERATION_LIMIT_MESSAGE,
    ),
    "chained inverses": (
        nest_gates("h t;", "G(u) t; G(u) t;", 10) + "inv @ " * 200 + "g10(a) r[0];",
        OPERATION_LIMIT_MESSAGE,
    ),
    "chained powers": ("pow(0.3) @ " * 150 + f"ctrl(4) @ x {list_qubits(5)};", OPERATION_LIMIT_MESSAGE),
    "controlled matrix": ("ctrl(13) @ pow(0.3) @ h r[0];", "pow is on over 5 qubits"),
    "power tower": ("ry(9**9**9**9) r[0];", "limit of a float"),
    "parentheses": (f"ry({'(' * 900}a{')' * 900}) r[0];", "line 7 nests brackets over 32 deep"),
    "signs": (f"ry({'-' * 1800}a) r[0];", "line 7 chains over 100 operators"),
    "indices": (f"ry(a{'[0]' * 600}) r[0];", "line 7 chains over 100 operators"),
    "loop": ("/* for\n */ for int i in [0:100000000000] { h r; }", "line 8: it has over 5,000 gates"),
    "empty loop": ("for int i in [0:100000000000] { }", "over 100,000 steps"),
}


@pytest.mark.parametrize(("body", "message"), OVERSIZED_PROGRAMS.values(), ids=OVERSIZED_PROGRAMS)
def test_small_file_with_a_huge_expansion_is_rejected_naming_the_limit(tmp_path, body, message):
    path = write_qasm(tmp_path, f"{QASM_HEADER}qubit[14] r; {body}")
    assert path.stat().st_size < 2000
    with pytest.raises(ValueError, match=message):
        read_qasm(path)


def test_nested_empty_gates_expand_to_nothing(tmp_path):
    path = write_qasm(tmp_path, QASM_HEADER + nest_gates("", "G(u) t; G(u) t;", 40) + "g40(a) q[0]; h q[1];")
    assert [gate.name for gate in read_qasm(path).gates] == ["h"]


def test_circuit_near_the_gate_limit_is_accepted(tmp_path):
    body = nest_gates("ry(u) t;", "G(u) t; G(u) t;", 12) + "g12(a*x0 + 1) q[0]; // if (((("
    path = write_qasm(tmp_path, QASM_HEADER + body)
    assert len(read_qasm(path).gates) == 4096


def test_modifiers_on_nested_gates_match_qiskit_operator(tmp_path):
    program = (
        'OPENQASM 3.0; include "stdgates.inc"; qubit[3] q; gate inner(u) t { ry(u) t; gphase(u/3); s t; } '
        "gate outer(u) t { inner(u) t; inv @ inner(2*u) t; pow(0.5) @ h t; } "
        "outer(0.3) q; negctrl @ ctrl @ outer(0.7) q[2], q[0], q[1];"
    )
    path = write_qasm(tmp_path, program)
    rebuilt = QuantumCircuit(3)
    for gate in read_qasm(path).gates:
        angles = [float(gate.angle)] if gate.angle else []
        getattr(rebuilt, gate.name)(*angles, *gate.qubits)
    assert Operator(rebuilt).equiv(qasm3.loads(program))


def nest_qiskit_gates(depth, call_count):
    gate = Gate("empty", 1, [])
    gate.definition = QuantumCircuit(1)
    for _ in range(depth):
        definition = QuantumCircuit(1)
        for _ in range(call_count):
            definition.append(gate, [0], copy=False)
        gate = Gate("level", 1, [])
        gate.definition = definition
    return gate


@pytest.mark.parametrize(
    ("make_gate", "message"),
    [
        (lambda: nest_qiskit_gates(30, 2), OPERATION_LIMIT_MESSAGE),
        (lambda: nest_qiskit_gates(100, 1), "nested over 32 deep"),
        (lambda: StatePreparation(np.full(2**14, 2**-7)), "over 5,000 terms"),
        (lambda: PauliEvolutionGate(SparsePauliOp(["X", "Z"]), synthesis=LieTrotter(reps=10**9)), "over 5,000 terms"),
    ],
    ids=["doubling", "deep", "state", "evolution"],
)
def test_qiskit_circuit_with_a_huge_expansion_is_rejected(make_gate, message):
    gate = make_gate()
    circuit = QuantumCircuit(gate.num_qubits)
    circuit.append(gate, circuit.qubits, copy=False)
    with pytest.raises(InputError, match=message):
        qrl_fed.simulate(circuit=circuit)


@pytest.mark.parametrize(
    ("invalid_fields", "message"),
    [
        ({"qubits": 10**9}, "limit is 1 to 16"),
        ({"gates": [("rx", [0], "9**9**9**9")]}, "not finite"),
        ({"gates": [("rx", [0], "(" * 240 + "t0" + ")" * 240)]}, "not real arithmetic"),
        ({"gates": [("rx", [0], "-" * 1000 + "t0")]}, "limit is 500"),
    ],
    ids=["qubits", "power", "parentheses", "length"],
)
def test_oversized_circuit_in_a_stored_result_is_rejected(tmp_path, invalid_fields, message):
    circuit = get_model().spec.circuit.model_dump() | invalid_fields
    (tmp_path / "result.json").write_text(json.dumps({"config": {"circuit": circuit}}))
    with pytest.raises(InputError, match=message):
        qrl_fed.simulate(circuit=tmp_path)


def test_invalid_circuit_argument_is_rejected(tmp_path):
    opaque = QuantumCircuit(1)
    opaque.append(Gate("secret", 1, []), [0])
    for argument, message in [
        (tmp_path / "no.qasm", "No such file"),
        (3, "QuantumCircuit"),
        (opaque, "secret"),
        (QuantumCircuit(17), "17"),
    ]:
        with pytest.raises(InputError, match=message):
            qrl_fed.simulate(circuit=argument)


@pytest.mark.parametrize(
    "invalid_fields",
    [
        *({"gates": [gate]} for gate in (("h", [5]), ("h", [-1]), ("cx", [0, 0]), ("cx", [0]), ("rx", [0]))),
        *(
            {"gates": [("rx", [0], angle)]}
            for angle in ("t20", "x5", "s0", "t0.real", "print(t0)", "sin", "t0 +", "1j")
        ),
        {"qubits": 17},
        {"angles": 21},
        {"inputs": ["x0"] * 6},
        {"readouts": [("Z0", [("IIIIZ", 1)], 2)]},
    ],
    ids=str,
)
def test_invalid_circuit_fails_spec_validation(invalid_fields):
    spec_fields = get_model().spec.model_dump()
    with pytest.raises(ValidationError):
        ModelSpec(**spec_fields | {"circuit": spec_fields["circuit"] | invalid_fields})


def test_documented_examples_run_and_agree_with_qiskit(tmp_path, monkeypatch):
    page = (SCENARIOS.parent / "docs/circuits.md").read_text()
    namespace = {}
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, namespace)
    state = Statevector(namespace["bound"])
    operators = [SparsePauliOp("IZ"), SparsePauliOp(["ZI", "XX"], [1, 0.5])]
    assert namespace["values"] == pytest.approx(
        [state.expectation_value(operator).real for operator in operators], abs=1e-5
    )
    assert namespace["result"]["model"]["routing"]["added"] == 0
    # Without shots, the estimator must make the same cuts as the simulator.
    exact_settings = {"validation_taxis": 1, "eval_shots": 0}
    estimator_score = qrl_fed.score("runs/mine", backend=EstimatorV2(), **exact_settings)
    assert estimator_score["cost"] == qrl_fed.score("runs/mine", **exact_settings)["cost"]


def test_experiment_compares_circuits_and_rejects_resuming_with_a_changed_one(tmp_path):
    arms = {"su2": {"circuit": efficient_su2(2, reps=1)}, "file": {"circuit": SCENARIOS / "bqn.qasm"}}
    scenario = SMALL_RUN_SETTINGS | {"rounds": 1, "arms": arms}
    assert len(qrl_fed.experiment(scenario, out=tmp_path).runs) == 2
    arms["su2"]["circuit"] = efficient_su2(2, reps=2)
    with pytest.raises(InputError, match="another circuit"):
        qrl_fed.experiment(scenario, out=tmp_path, resume=True)


def test_observables_that_need_too_many_bases_are_rejected():
    with pytest.raises(InputError, match="over 128 measurements"):
        build_custom_model(efficient_su2(5), [" + ".join(map("".join, product("XYZ", repeat=5))), "IIIIZ"])


def test_run_with_a_built_in_circuit_does_not_import_qiskit():
    script = (
        "import sys, qrl_fed; qrl_fed.simulate(taxis=40, rounds=1, noise='eagle'); sys.exit('qiskit' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
