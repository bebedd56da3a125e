"""Tests of the edge simulation: the cost models, the simulated clock, dropout and availability."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from server.federation import (
    SMALL_SETTINGS,
    build_small_config,
    get_deterministic_fields,
    get_prepared_data,
    make_stub_client,
    run_small_simulation,
)

from qrl_fed.client import client_app
from qrl_fed.config import read_scenario
from qrl_fed.experiments.plan import build_plan
from qrl_fed.protocol.messages import RECORD_KEY, TrainRequest
from qrl_fed.qmodel.codec import wrap_angles
from qrl_fed.rl.trainer import train_round
from qrl_fed.runtime import engines, simulation
from qrl_fed.runtime.edge import hardware
from qrl_fed.runtime.edge.availability import Availability
from qrl_fed.runtime.edge.hardware import Channel, Device, Link, LoraChannel, assign_by_share, sample_transfer_cost
from qrl_fed.server.aggregate import RULES

PROJECT_DIRECTORY = Path(__file__).parents[2]
SECONDS_PER_DAY = 86_400
RADIO_LINK = Link(
    uplink=Channel(bits_per_second=800, watts=2.0, duty_cycle=0.1),
    downlink=Channel(bits_per_second=1600, watts=1.0),
    latency_seconds=3,
    loss_rate=0,
    max_payload_bytes=100,
    header_bytes=10,
    envelope_bytes=20,
)


@pytest.fixture
def fixed_latency_links(monkeypatch):
    """Register the links "2s", "5s" and "8s", whose round trips take that long for a message of any size."""
    for seconds in (2, 5, 8):
        monkeypatch.setitem(hardware.LINKS, f"{seconds}s", hardware.INSTANT_LINK._replace(latency_seconds=seconds / 2))


def get_round_values(result, key):
    """Return the value of `key` in each round after round 0."""
    return [record[key] for record in result["rounds"][1:]]


def count_round_entries(result, key):
    return [len(entries) for entries in get_round_values(result, key)]


def test_transfer_cost_includes_envelope_headers_and_duty_cycle_off_time():
    link = RADIO_LINK
    rng = np.random.default_rng(0)
    assert sample_transfer_cost(link, link.uplink, 70, rng) == pytest.approx((3 + 1 + 9, 100, 2))
    assert sample_transfer_cost(link, link.uplink, 250, rng) == pytest.approx((3 + 3 + 3 * 9, 300, 6))
    assert sample_transfer_cost(link, link.downlink, 250, rng) == pytest.approx((3 + 1.5, 300, 1.5))


@pytest.mark.parametrize(
    ("spreading_factor", "frame_bytes", "expected_milliseconds"),
    [(7, 10, 41.216), (9, 13, 164.864), (11, 10, 577.536)],
)
def test_lora_airtime_matches_published_values(spreading_factor, frame_bytes, expected_milliseconds):
    """The values are RF Wireless World's worked examples, and for SF9 a public spreadsheet of Semtech's AN1200.13."""
    channel = LoraChannel(spreading_factor, bandwidth_hz=125e3, watts=1)
    assert 1000 * channel.compute_airtime(frame_bytes) == pytest.approx(expected_milliseconds)


def test_lorawan_cost_includes_preamble_and_header():
    link = hardware.LINKS["lorawan"]._replace(loss_rate=0)
    rng = np.random.default_rng(0)
    # 33 bytes are 12.25 + 58 symbols of 1.024 ms. A downlink has no CRC, which saves a block of 5 at 35 bytes.
    assert sample_transfer_cost(link, link.uplink, 20, rng) == pytest.approx((1 + 7.1936, 33, 0.15 * 0.071936))
    assert link.uplink.compute_airtime(35) - link.downlink.compute_airtime(35) == pytest.approx(0.00512)
    assert sample_transfer_cost(link, link.uplink, 2 * 222, rng).joules == pytest.approx(2 * 0.15 * 0.368896)


def test_lorawan_takes_28_minutes_for_9_kilobytes_in_either_direction():
    # 41 frames of 0.367 s with a loss rate of 0.1 need 16.7 s of airtime, at a duty cycle of 1%.
    link = hardware.LINKS["lorawan"]
    rng = np.random.default_rng(0)
    for channel in (link.uplink, link.downlink):
        seconds = np.mean([sample_transfer_cost(link, channel, 9000, rng).seconds for _ in range(200)])
        assert seconds == pytest.approx(1670, rel=0.02)


def test_lost_frames_are_retransmitted():
    link = RADIO_LINK._replace(loss_rate=0.25)
    rng = np.random.default_rng(0)
    costs = [sample_transfer_cost(link, link.downlink, 250, rng) for _ in range(2000)]
    mean_seconds, mean_bytes, _ = np.mean(costs, axis=0)
    assert mean_bytes == pytest.approx(400, rel=0.04)
    assert mean_seconds == pytest.approx(3 + 2 + 3, rel=0.04)


def test_assignment_is_proportional_to_shares():
    names = assign_by_share([("a", 1), ("b", 3), ("c", 1e-6)], 100, np.random.default_rng(0))
    assert Counter(names) == {"a": 25, "b": 75}


def count_evaluation_flops(**settings):
    model = simulation.build_checked_model(build_small_config(**settings))
    if not model.spec.circuit:
        return model.flops
    return model.flops + model.settings.shots * model.spec.circuit.qubits


def test_round_cost_includes_compute_and_both_messages_and_the_setup_only_once(monkeypatch):
    channel = Channel(bits_per_second=8, watts=1.0)  # a byte takes one second and one joule
    link = Link(
        channel, channel, latency_seconds=3, loss_rate=0, max_payload_bytes=10**6, header_bytes=0, envelope_bytes=1000
    )
    monkeypatch.setitem(hardware.DEVICES, "slow", Device(flops=1e6, watts=0.5))
    monkeypatch.setitem(hardware.LINKS, "slow", link)
    result = run_small_simulation(clients=1, devices={"slow": 1}, links={"slow": 1}, deadline=1e6)
    flops_per_evaluation = count_evaluation_flops()
    compute_seconds = np.array(get_round_values(result, "circuits")) * flops_per_evaluation / 1e6
    sent_bytes = np.array(get_round_values(result, "bytes"))
    assert get_round_values(result, "clock_seconds") == pytest.approx(np.cumsum(compute_seconds + sent_bytes + 6))
    assert get_round_values(result, "joules") == pytest.approx(0.5 * compute_seconds + sent_bytes)
    # Subtract the envelope and the parameters of both messages, and the setup in round 1.
    other_field_bytes = sent_bytes - 2 * (1000 + 82) - [result["model"]["setup_bytes"], 0, 0]
    assert ((other_field_bytes > 30) & (other_field_bytes < 100)).all()


@pytest.mark.parametrize(
    ("settings", "expected_reasons"),
    [
        ({"deadline": 6}, {("8s", "too slow")}),
        ({"quorum": 0.5}, {("8s", "not waited for")}),
        ({"dropout": 0.5, "rounds": 6}, {("2s", "dropped out"), ("8s", "dropped out")}),
    ],
)
def test_round_records_the_reason_for_each_missing_reply(fixed_latency_links, settings, expected_reasons):
    result = run_small_simulation(clients=2, links={"2s": 1, "8s": 1}, **settings)
    reasons_by_round = get_round_values(result, "why_late")
    assert {tuple(reason) for reasons in reasons_by_round for reason in reasons} == expected_reasons
    assert count_round_entries(result, "why_late") == count_round_entries(result, "late")


def test_simulated_clock_does_not_change_the_parameters():
    assert (
        run_small_simulation(devices={"pi-zero": 1}, links={"wifi": 1, "lte": 2})["parameters"]
        == run_small_simulation()["parameters"]
    )


def test_result_is_independent_of_the_order_of_shares():
    assert get_deterministic_fields(run_small_simulation(links={"wifi": 1, "lte": 2})) == get_deterministic_fields(
        run_small_simulation(links={"lte": 2, "wifi": 1})
    )


@pytest.mark.parametrize("privacy_settings", [{"privacy_epsilon": 4}, {"secure": True}], ids=["private", "secure"])
@pytest.mark.parametrize(
    "learner_settings",
    [{}, {"optimiser": "adam"}, {"learner": "dqn"}, {"learner": "sac"}, {"model": "mlp4-adam"}],
    ids=str,
)
def test_compute_cost_is_exact_when_replies_have_no_counts(monkeypatch, privacy_settings, learner_settings):
    evaluation_counts = []

    def train_and_count(*arguments, **keywords):
        train_result = train_round(*arguments, **keywords)
        evaluation_counts.append(train_result.metrics.circuits)
        return train_result

    monkeypatch.setattr(client_app, "train_round", train_and_count)
    result = run_small_simulation(devices={"pi-4": 1}, rounds=2, **privacy_settings, **learner_settings)
    flops_per_evaluation = count_evaluation_flops(**learner_settings)
    compute_seconds = np.reshape(evaluation_counts, (2, 6)) * flops_per_evaluation / 2e9  # by round and client
    assert compute_seconds.min() > 0
    assert get_round_values(result, "joules") == pytest.approx(4 * compute_seconds.sum(axis=1), rel=1e-9)
    clock_seconds = get_round_values(result, "clock_seconds")
    if "secure" in privacy_settings:
        assert clock_seconds == pytest.approx(compute_seconds.max(axis=1).cumsum(), rel=1e-9)
    else:
        assert clock_seconds == [300, 600]
        assert get_round_values(result, "circuits") == [0, 0]


@pytest.mark.parametrize(
    ("settings", "round_seconds", "reply_count"),
    [({}, 8, 6), ({"deadline": 6}, 6, 4), ({"quorum": 0.5}, 5, 4), ({"quorum": 1e-12}, 2, 2)],
)
def test_round_ends_at_its_quorum_or_its_deadline(fixed_latency_links, settings, round_seconds, reply_count):
    result = run_small_simulation(links={"2s": 1, "5s": 1, "8s": 1}, **settings)
    assert get_round_values(result, "clock_seconds") == [round_seconds, 2 * round_seconds, 3 * round_seconds]
    assert count_round_entries(result, "clients") == [reply_count] * 3
    assert count_round_entries(result, "late") == [6 - reply_count] * 3


def test_dropouts_occur_at_the_configured_rate_and_extend_rounds_to_the_deadline():
    result = run_small_simulation(clients=30, rounds=6, dropout=0.3, deadline=50)
    assert sum(count_round_entries(result, "late")) / 180 == pytest.approx(0.3, abs=0.08)
    assert get_round_values(result, "clock_seconds")[-1] == 300


def test_stale_delta_is_discounted_and_relative_to_the_parameters_sent(fixed_latency_links, monkeypatch):
    make_reply = make_stub_client(lambda _: 1.0)
    codec = simulation.build_checked_model(build_small_config()).codec

    def handle_message(message):
        return make_reply(message, TrainRequest(**message.content[RECORD_KEY]), codec)

    monkeypatch.setattr(engines, "make_message_handler", lambda *_: handle_message)
    result = run_small_simulation(clients=2, links={"2s": 1, "5s": 1}, buffer=1, staleness=1, rounds=4)
    [fast_client], _, [slow_client], last_round_clients = get_round_values(result, "clients")
    assert get_round_values(result, "clock_seconds") == [2, 4, 5, 6]
    assert last_round_clients == [fast_client]
    assert fast_client != slow_client
    # The four deltas have staleness 0, 0, 2 and 1, and each has the weight 1 / (1 + staleness).
    total_delta = wrap_angles(np.subtract(result["parameters"], run_small_simulation(rounds=0)["parameters"]))
    assert total_delta == pytest.approx(2 + 1 / 3 + 1 / 2)


def test_asynchronous_request_expires_at_its_deadline(fixed_latency_links):
    result = run_small_simulation(clients=2, links={"2s": 1, "8s": 1}, buffer=1, deadline=5, rounds=4)
    assert count_round_entries(result, "late") == [0, 0, 1, 0]
    assert get_round_values(result, "sampled") == [2, 1, 1, 2]


def test_availability_merges_intervals_skips_gaps_and_repeats_daily():
    client_intervals = [[[1500, 1800], [1000, 1600], [1100, 1200]], [[1000, 1100], [5000, 6000]], [[1700, 1900]]]
    availability = Availability([np.array(intervals, float) for intervals in client_intervals])
    assert availability.find_online_clients(0) == (0, [0, 1])
    assert availability.find_online_clients(750) == (750, [0, 2])
    assert availability.find_online_clients(901) == (4000, [1])
    assert availability.find_online_clients(5001) == (SECONDS_PER_DAY, [0, 1])
    assert availability.get_remaining_online_seconds(0, 50) == 750
    assert availability.get_remaining_online_seconds(1, SECONDS_PER_DAY + 4500) == 500


def test_only_clients_online_for_the_whole_round_trip_reply(monkeypatch):
    monkeypatch.setitem(hardware.LINKS, "hour", hardware.INSTANT_LINK._replace(latency_seconds=1800))
    result = run_small_simulation(
        partition="taxi", availability="log", interval=20_000, links={"hour": 1}, deadline=3600, rounds=5
    )
    logs = get_prepared_data().logs
    client_intervals = [logs.find_online_intervals(taxi) for taxi in range(len(logs.ids))]
    clock_offset = np.median([intervals[0, 0] for intervals in client_intervals])
    for record in result["rounds"][1:]:
        round_end = clock_offset + record["clock_seconds"]
        round_start = round_end - 3600
        expected_clients = [
            client
            for client, intervals in enumerate(client_intervals)
            if any(start <= round_start and round_end <= end for start, end in intervals)
        ]
        assert record["clients"] == expected_clients
    assert {later - earlier for earlier, later in pairwise(get_round_values(result, "clock_seconds"))} == {20_000}
    assert any(get_round_values(result, "late"))


def test_documented_examples_run(monkeypatch):
    # Setting these keys first makes monkeypatch remove the examples' entries after the test.
    monkeypatch.setitem(hardware.DEVICES, "tablet", None)
    monkeypatch.setitem(RULES, "midhinge", None)
    monkeypatch.setattr("qrl_fed.api.simulate", run_small_simulation)
    markdown = (PROJECT_DIRECTORY / "docs/edge.md").read_text()
    device_example, aggregator_example = re.findall(r"```python\n(.*?)```", markdown, re.DOTALL)
    namespace = {}
    exec(device_example, namespace)
    assert get_round_values(namespace["result"], "joules")[0] > 0
    exec(aggregator_example, namespace)
    assert namespace["result"]["config"]["aggregator"] == "midhinge"
    assert namespace["result"]["parameters"] != run_small_simulation(hostile=0.2, aggregator="median")["parameters"]


@pytest.mark.parametrize(
    "scenario", sorted(PROJECT_DIRECTORY.glob("scenarios/edge-*.toml")), ids=lambda path: path.stem
)
def test_edge_scenario_runs_on_a_small_fleet(scenario):
    for arm in build_plan(scenario).arms:
        config = arm.configs[0]
        overrides = SMALL_SETTINGS | {"rounds": 1, "clients": 12, "episodes": 2}
        if config.per_round:
            overrides["per_round"] = 10
        result = simulation.run_simulation(
            config.model_copy(update=overrides), prepared_data=get_prepared_data()
        ).result
        assert result["rounds"][1]["clients"]
    assert "data" not in read_scenario(scenario)
