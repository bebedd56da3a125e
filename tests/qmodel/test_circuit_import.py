"""Each construct of a Qiskit circuit or an OpenQASM file keeps its meaning, or is rejected with its location."""

import numpy as np
import pytest
from qiskit import QuantumCircuit, qasm3, transpile
from qiskit.circuit import Parameter, ParameterVector
from qiskit.circuit.library import real_amplitudes
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp, Statevector
from qiskit.transpiler import CouplingMap

from qrl_fed import InputError
from qrl_fed.circuits.angles import evaluate_angle
from qrl_fed.circuits.description import Circuit
from qrl_fed.circuits.input_names import split_parameter_names
from qrl_fed.config import build_config
from qrl_fed.qmodel.ansatz import make_spec
from qrl_fed.qmodel.model import add_routing

HEADER = 'OPENQASM 3.0;\ninclude "stdgates.inc";\n'
PREFIX = f"{HEADER}input float x0; input float x1; input float w;\nqubit[3] q; ry(x0) q[0]; ry(x1) q[1]; rx(w) q;\n"


@pytest.fixture
def build_spec(tmp_path):
    def build(source, **settings):
        if isinstance(source, str):
            path = tmp_path / "circuit.qasm"
            path.write_text(source)
            source = path
        return make_spec(build_config(circuit=source, **settings), ("first", "second"), ("left", "right"))

    return build


def get_value(name):
    """Return a fixed value for a parameter, which is the same for `w[0]` and its exported name `_w_0_`."""
    return np.random.default_rng([ord(character) for character in name if character.isalnum()]).uniform(-2, 2)


def compute_state(spec):
    circuit = spec.circuit
    values = {f"x{index}": get_value(name) for index, name in enumerate(circuit.inputs)}
    values |= {f"t{index}": get_value(name) for index, name in enumerate(circuit.parameters)}
    rebuilt = QuantumCircuit(circuit.qubits)
    for gate in circuit.gates:
        angles = [evaluate_angle(gate.angle, values.__getitem__)] if gate.angle else []
        getattr(rebuilt, gate.name)(*angles, *gate.qubits)
    return Statevector(rebuilt)


def compute_outputs(spec):
    state = compute_state(spec)
    return [state.expectation_value(SparsePauliOp.from_list(readout.terms)).real for readout in spec.circuit.readouts]


def compute_qiskit_state(circuit):
    return Statevector(circuit.assign_parameters([get_value(parameter.name) for parameter in circuit.parameters]))


def expect_outputs(circuit, labels):
    state = compute_qiskit_state(circuit)
    return pytest.approx([state.expectation_value(SparsePauliOp(label)).real for label in labels], abs=1e-9)


def make_logical_circuit():
    circuit = QuantumCircuit(3)
    for qubit, feature in enumerate(ParameterVector("x", 2)):
        circuit.ry(feature, qubit)
    return circuit.compose(real_amplitudes(3, reps=1, entanglement="full", parameter_prefix="w"))


def transpile_onto_line(circuit, qubit_count, initial_layout):
    return transpile(
        circuit,
        coupling_map=CouplingMap.from_line(qubit_count),
        basis_gates=["rz", "sx", "x", "cx"],
        initial_layout=initial_layout,
        optimization_level=1,
        seed_transpiler=1,
    )


@pytest.mark.parametrize("qubit_count", [6, 127])
def test_transpiled_circuit_gives_the_outputs_of_its_logical_qubits(build_spec, qubit_count):
    logical = make_logical_circuit()
    transpiled = transpile_onto_line(logical, qubit_count, [5, 1, 3])
    assert transpiled.layout.final_index_layout() != [5, 1, 3], "routing must permute the qubits"
    spec = build_spec(transpiled)
    assert compute_outputs(spec) == expect_outputs(logical, ["IIZ", "IZI"])
    assert Circuit.model_validate_json(spec.circuit.model_dump_json()) == spec.circuit
    labels = ["XIZ", "ZXI"]
    physical_observables = [SparsePauliOp(label).apply_layout(transpiled.layout) for label in labels]
    for observables in (labels, physical_observables):
        assert compute_outputs(build_spec(transpiled, observables=observables)) == expect_outputs(logical, labels)


def test_feature_map_follows_the_initial_layout(build_spec):
    ansatz = real_amplitudes(3, reps=1, entanglement="full")
    transpiled = transpile_onto_line(ansatz, 6, [5, 1, 3])
    assert compute_outputs(build_spec(transpiled)) == pytest.approx(compute_outputs(build_spec(ansatz)))


def test_observable_that_fits_logical_and_physical_qubits_is_rejected(build_spec):
    transpiled = transpile_onto_line(make_logical_circuit(), 3, [2, 0, 1])
    with pytest.raises(InputError, match="logical or the physical"):
        build_spec(transpiled, observables=["XYZ", "ZZZ"])


def test_noise_uses_the_physical_qubits_of_a_transpiled_circuit(build_spec):
    device = GenericBackendV2(6, seed=0)
    transpiled = transpile(make_logical_circuit(), device, initial_layout=[5, 1, 3], seed_transpiler=0)
    assert add_routing(build_spec(transpiled), build_config(noise=device).noise).routed.layout == (1, 3, 5)


def test_exported_physical_qubits_need_measurements(build_spec):
    logical = make_logical_circuit()
    with pytest.raises(InputError, match="qubits to observe are unknown"):
        build_spec(qasm3.dumps(transpile_onto_line(logical, 30, [25, 21, 23])))
    program = qasm3.dumps(transpile_onto_line(logical.measure_all(inplace=False), 30, [25, 21, 23]))
    assert compute_outputs(build_spec(program)) == expect_outputs(logical, ["IIZ", "IZI"])


@pytest.mark.parametrize(
    ("body", "labels"),
    [
        ("bit[2] c; c[1] = measure q[0]; c[0] = measure q[2];", ["ZII", "IIZ"]),
        ("output bit[3] c; c = measure q[2:-1:0];", ["ZII", "IZI"]),
        ("measure q[1]; measure q[0];", ["IZI", "IIZ"]),
        ("// Observable: IXZ\nbarrier q; /* OBSERVABLE : ZZI */", ["IXZ", "ZZI"]),
        ("// The observables are the defaults.\n// observation: X position", ["IIZ", "IZI"]),
    ],
)
def test_measurements_and_comments_select_the_observables(build_spec, body, labels):
    assert compute_outputs(build_spec(PREFIX + body)) == expect_outputs(qasm3.loads(PREFIX), labels)


@pytest.mark.parametrize(
    ("body", "equivalent_body"),
    [
        ("const int n = 3; for int i in [0:n-1] cx q[i], q[(i+1)%n];", "cx q[0],q[1]; cx q[1],q[2]; cx q[2],q[0];"),
        (
            "for uint i in [2:-1:1] { for int j in {0} { cry(w*i) q[i], q[j]; } }",
            "cry(2*w) q[2],q[0]; cry(w) q[1],q[0];",
        ),
        ("const float k = 3; float a = k/2*w; ry(a) q[3/2];", "ry(1.5*w) q[1];"),
        ("array[float, 2] a = {1, 2}; for float b in a { ry(b/4) q[0]; }", "ry(0.75) q[0];"),
        ("const int k = 2; gate g(a) t { for int i in [1:k] { ry(a/k) t; } } g(w) q[0];", "ry(w) q[0];"),
        (
            "const int k = 1; def f(float a, qubit[2] r) { cry(a*k) r[0], r[1]; } for int k in {5} { f(w, q[1:2]); }",
            "cry(w) q[1], q[2];",
        ),
        ("let r = q[{2}] ++ q[0:0]; let t = q[1]; cx r[0], r[1]; h t;", "cx q[2], q[0]; h q[1];"),
        ("h q[1:-1]; s q[1:-1:0];", "h q[1]; h q[2]; s q[1]; s q[0];"),
        ("gphase(w); box { delay[10ns] q; h q[0]; } ctrl @ gphase(0.3) q[1];", "h q[0]; p(0.3) q[1];"),
        ("ctrl @ gphase(w) q[1];", "p(w) q[1];"),
        ("gate g(a) t { gphase(a); ry(a) t; } ctrl @ inv @ g(w) q[0], q[1];", "p(-w) q[0]; cry(-w) q[0], q[1];"),
        ("ry(float(1)/2 + 2**3) q[0]; pow(2) @ ry(w) q[1];", "ry(8.5) q[0]; ry(2*w) q[1];"),
    ],
)
def test_qasm_construct_matches_its_expansion(build_spec, body, equivalent_body):
    assert compute_state(build_spec(PREFIX + body)).equiv(compute_qiskit_state(qasm3.loads(PREFIX + equivalent_body)))


def test_input_arrays_and_fresh_resets_are_read(build_spec):
    spec = build_spec(
        f"{HEADER}input array[float[64], 2] x; input array[angle, 2, 100] w; qubit a; qubit[1] b; let q = b;"
        "reset a; ry(x[0]*w[1, 2]) a; reset b; ry(x[1] + w[0][10]) q; cx a, b[0];"
    )
    expected = QuantumCircuit(2)
    expected.ry(Parameter("x[0]") * Parameter("w[1][2]"), 0)
    expected.ry(Parameter("x[1]") + Parameter("w[0][10]"), 1)
    expected.cx(0, 1)
    assert spec.circuit.inputs == ("x[0]", "x[1]")
    assert compute_state(spec).equiv(compute_qiskit_state(expected))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ry(1/2*pi) q[0];", "integer division.*1.0/2"),
        ("ry(w^2) q[0];", r"operator \^"),
        ("h q[0:3];", "index 3"),
        ("measure q[0]; h q[0];", "mid-circuit.*measure it last"),
        ("for int i in [0:1] { reset q[i]; }", "reset after a gate"),
        ("while (true) { h q; }", "`while`.*`for` loop"),
        ("float a = 1; a += 1;", "assignment"),
        ("for int i in [0:1] { break; }", "`break`"),
        ("cnot q[0], q[1];", "write cx"),
        ("input array[float, 2] data;", "could be an input"),
        ("input int n;", "input n"),
        ("@bind a\nh q;", "annotation @bind"),
        ("#pragma braket result expectation z(q[0])", "pragma"),
        ("def f(qubit a) -> bit { return measure a; }", "returns a value"),
        ("def f() { f(); } f();", "nested over 32"),
        ("for int i in {0, 1} " * 7 + "h q;", "nests blocks"),
        ("input array[float, 100000, 100000] a;", "at most 5,000"),
        ("const int a = 2**40; const int b = a*a;", "over 64 bits"),
        ("// observables: IIZ, IZI", "appears to declare"),
        ("// observable 0: IIZ", "appears to declare"),
        ("// observabel IIZ", "appears to declare"),
        ("// The observable is ZZI", "appears to declare"),
        ("// observable: Z0", "sum of Pauli strings"),
        ("// observable: ZZ", "each of 3 qubits"),
    ],
)
def test_unsupported_qasm_is_rejected_with_its_line(build_spec, body, message):
    with pytest.raises(InputError, match=f"line 5.*{message}"):
        build_spec(PREFIX + body)


def test_other_dialects_are_told_what_to_change(build_spec):
    with pytest.raises(InputError, match=r"line 2: OpenQASM 2 has no parameters.*qasm3\.dump"):
        build_spec("// exported\nOPENQASM 2.0;\nqreg q[1];")
    with pytest.raises(InputError, match=r'line 2: the gate h .* include "stdgates\.inc"'):
        build_spec("qubit q;\nh q;")


def test_delay_is_rejected_with_noise(build_spec):
    with pytest.raises(InputError, match="has a delay"):
        add_routing(build_spec(PREFIX + "delay[1us] q;"), "eagle")


@pytest.mark.parametrize("pattern", ["x{}", "x_{}", "X[{}]", "_X_{}_", "$x_{{{}}}$", "input[{}]", "Feature_{}"])
def test_inputs_are_ordered_by_index(pattern):
    inputs = [pattern.format(index) for index in range(12)]
    assert split_parameter_names(sorted([*inputs, "w0", "x_scale"])) == (inputs, ["w0", "x_scale"])


@pytest.mark.parametrize("names", ["x0 X1", "x0 input0", "data[0]", "x_position", "x0 x_0_1", "x_0 y_0", "x1 x2"])
def test_ambiguous_names_are_rejected(names):
    with pytest.raises(ValueError, match="name the inputs x0, x1"):
        split_parameter_names(names.split())
