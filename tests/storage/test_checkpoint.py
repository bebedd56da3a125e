"""Checkpoints, resuming, and the protection of a run's output directory."""

import json
import signal
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from flwr.serverapp.strategy import FedAvg
from server.federation import (
    ASYNC_FAULTY_SETTINGS,
    SMALL_SETTINGS,
    build_small_config,
    get_deterministic_fields,
    get_prepared_data,
    run_small_simulation,
)

import qrl_fed
from qrl_fed.common.errors import InputError, RunFailedError
from qrl_fed.data import frame
from qrl_fed.runtime import simulation
from qrl_fed.storage import run_directory
from qrl_fed.storage.initial_policy import build_run_config
from qrl_fed.storage.run_directory import open_run

# Kills itself in round 4, when the clients' states and the round's record are on disk and the server's state is not.
SIGKILL_SCRIPT = """
import json, os, signal, sys
import qrl_fed
from qrl_fed.storage import run_directory

write_atomically = run_directory.write_atomically
allowed_saves = iter(range(4))

def write_or_kill(path, data):
    if next(allowed_saves, None) is None:
        os.kill(os.getpid(), signal.SIGKILL)
    write_atomically(path, data)

run_directory.write_atomically = write_or_kill
qrl_fed.simulate(out=sys.argv[1], **json.loads(sys.argv[2]))
"""


def interrupt_after(last_round):
    def on_round(record):
        if record["round"] >= last_round:
            raise KeyboardInterrupt

    return on_round


def run_in_directory(path, on_round=print, load_data=get_prepared_data, resume=False, overwrite=False, **settings):
    with open_run(path, resume=resume, overwrite=overwrite) as directory:
        config = build_run_config(SMALL_SETTINGS | settings, directory)
        return simulation.run_simulation(config, directory, on_round, load_data()).result


resume_run = partial(run_in_directory, resume=True)


def read_contents(path):
    return {file: file.is_file() and file.read_bytes() for file in path.rglob("*")}


@pytest.fixture
def interrupted_run(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_in_directory(tmp_path / "run", interrupt_after(2))
    return tmp_path / "run"


def test_resume_after_sigkill_is_bit_identical(tmp_path):
    settings = SMALL_SETTINGS | ASYNC_FAULTY_SETTINGS | {"rounds": 8}
    expected = get_deterministic_fields(run_small_simulation(**settings))
    process = subprocess.run([sys.executable, "-c", SIGKILL_SCRIPT, tmp_path, json.dumps(settings)])
    assert process.returncode == -signal.SIGKILL
    assert get_deterministic_fields(resume_run(tmp_path, **settings | {"workers": 2})) == expected
    assert get_deterministic_fields(json.loads((tmp_path / "result.json").read_text())) == expected
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"per_round": 3},
        {"mode": "local"},
        {"privacy_epsilon": 4, "per_round": 3, "server_momentum": 0.5},
        {"devices": {"microcontroller": 1}, "links": {"lte": 1, "lorawan": 1}, "quorum": 0.5, "dropout": 0.2},
        ASYNC_FAULTY_SETTINGS | {"rounds": 12, "deadline": 12},
    ],
)
def test_resume_after_every_round_is_bit_identical(tmp_path, settings):
    for _ in range(build_small_config(**settings).rounds + 1):
        with pytest.raises(KeyboardInterrupt):
            resume_run(tmp_path, interrupt_after(0), **settings)
    assert get_deterministic_fields(resume_run(tmp_path, **settings)) == get_deterministic_fields(
        run_small_simulation(**settings)
    )


def test_run_that_crashed_in_first_save_restarts(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(run_directory, "write_atomically", lambda *_: 1 / 0)
        resume_run(tmp_path)
    assert get_deterministic_fields(resume_run(tmp_path)) == get_deterministic_fields(run_small_simulation())


def flip_bytes(file):
    """Flip a bit in every thousandth byte, since a single one could fall in a free page of a database."""
    data = bytearray(file.read_bytes())
    data[200::1000] = bytes(byte ^ 1 for byte in data[200::1000])
    file.write_bytes(data)


CORRUPTIONS = {
    "flipped": flip_bytes,
    "halved": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name", ["server.msgpack", "rounds.msgpack", "clients.sqlite"])
def test_corrupt_checkpoint_file_is_reported_and_not_modified(interrupted_run, name, corruption):
    CORRUPTIONS[corruption](interrupted_run / "checkpoint" / name)
    original_contents = read_contents(interrupted_run)
    with pytest.raises(InputError, match=name):
        resume_run(interrupted_run)
    assert read_contents(interrupted_run) == original_contents


def test_resume_rejects_other_settings_or_data_without_modifying_checkpoint(interrupted_run):
    original_contents = read_contents(interrupted_run)
    with pytest.raises(InputError, match="seed = 0, not 1"):
        resume_run(interrupted_run, seed=1)
    subset_data = get_prepared_data()._replace(logs=get_prepared_data().logs.select_taxis(range(20)))
    with pytest.raises(InputError, match="other data"):
        resume_run(interrupted_run, load_data=lambda: subset_data)
    assert read_contents(interrupted_run) == original_contents


def test_non_empty_directory_requires_overwrite(interrupted_run):
    with pytest.raises(InputError, match="not empty"):
        run_in_directory(interrupted_run)
    resume_run(interrupted_run)
    (interrupted_run / "notes.txt").write_text("mine")
    original_contents = read_contents(interrupted_run)
    for options, reason in (({}, "not empty"), ({"resume": True}, "has finished")):
        with pytest.raises(InputError, match=reason):
            run_in_directory(interrupted_run, **options)
    with pytest.raises(InputError, match="is a file"):
        run_in_directory(interrupted_run / "notes.txt" / "run", overwrite=True)
    assert read_contents(interrupted_run) == original_contents

    run_in_directory(interrupted_run, overwrite=True, seed=1)
    assert json.loads((interrupted_run / "result.json").read_text())["config"]["seed"] == 1
    assert (interrupted_run / "notes.txt").read_text() == "mine"


def test_resume_preserves_unrelated_checkpoint_directory(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / "checkpoint/weights.pt").write_text("mine")
    with pytest.raises(InputError, match="nothing to resume"):
        resume_run(tmp_path)
    assert (tmp_path / "checkpoint/weights.pt").exists()


@pytest.mark.parametrize("name", ["report.html", "result.json", "policy.msgpack", "checkpoint/clients.sqlite"])
def test_overwrite_rejects_user_file_with_run_file_name(tmp_path, name):
    (tmp_path / "checkpoint").mkdir()
    (tmp_path / name).write_text("mine")
    original_contents = read_contents(tmp_path)
    with pytest.raises(InputError, match="is not from a run"):
        run_in_directory(tmp_path, overwrite=True)
    assert read_contents(tmp_path) == original_contents


def test_overwrite_preserves_user_files_in_checkpoint_directory(interrupted_run):
    (interrupted_run / "checkpoint/epoch-3").mkdir()
    (interrupted_run / "checkpoint/epoch-3/weights.pt").write_text("mine")
    run_in_directory(interrupted_run, overwrite=True)
    assert [file.name for file in (interrupted_run / "checkpoint").rglob("*")] == ["epoch-3", "weights.pt"]


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_overwrite_deletes_the_files_that_the_new_run_does_not_write(tmp_path, is_interrupted):
    qrl_fed.simulate(out=tmp_path, progress=False, **SMALL_SETTINGS | {"rounds": 0})
    for name in ("sample.msgpack.partial", "my-sample.msgpack"):
        (tmp_path / name).write_bytes((tmp_path / "sample.msgpack").read_bytes())
    settings = {"env": "CartPole-v1", "model": "linear", "clients": 2, "rounds": 1, "episodes": 1, "eval_episodes": 2}
    if is_interrupted:
        with pytest.raises(KeyboardInterrupt):
            qrl_fed.simulate(out=tmp_path, overwrite=True, on_round=interrupt_after(0), **settings)
        qrl_fed.simulate(out=tmp_path, resume=True)
    else:
        qrl_fed.simulate(out=tmp_path, overwrite=True, **settings)
    expected = {"result.json", "policy.msgpack", "report.html", "my-sample.msgpack"}
    assert {file.name for file in tmp_path.iterdir()} == expected

    (tmp_path / "sample.msgpack").write_text("mine")
    qrl_fed.simulate(out=tmp_path, overwrite=True, **settings)
    assert (tmp_path / "sample.msgpack").read_text() == "mine"


def test_resume_keeps_show_trajectories(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_in_directory(tmp_path, interrupt_after(0), show_trajectories=True)
    assert resume_run(tmp_path)["config"]["show_trajectories"]


@pytest.mark.parametrize("options", [{}, {"resume": True}, {"overwrite": True}])
def test_locked_directory_rejects_second_run_without_affecting_first(tmp_path, options):
    def start_second_run(_):
        with pytest.raises(InputError, match="another run is using"):
            run_in_directory(tmp_path, **options)

    assert get_deterministic_fields(run_in_directory(tmp_path, start_second_run)) == get_deterministic_fields(
        run_small_simulation()
    )


def test_resume_after_last_round_writes_report(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("qrl_fed.api.write_report", lambda _: interrupt_after(0)({"round": 0}))
        qrl_fed.simulate(out=tmp_path, **SMALL_SETTINGS)
    assert get_deterministic_fields(qrl_fed.simulate(out=tmp_path, resume=True)) == get_deterministic_fields(
        run_small_simulation()
    )
    assert {file.name for file in tmp_path.iterdir()} == {
        "report.html",
        "result.json",
        "policy.msgpack",
        "sample.msgpack",
    }


def test_run_with_only_rejected_replies_stores_no_policy(tmp_path):
    with pytest.raises(InputError, match="every reply was refused"):
        run_in_directory(tmp_path, model="linear", step_size=1e9, clip=1e9, rounds=9)
    assert [file.name for file in tmp_path.iterdir()] == ["checkpoint"]


@pytest.mark.parametrize(
    ("run_file", "user_file"),
    [("report.html", "result.json"), ("report.html", "policy.msgpack"), ("policy.msgpack", "result.json")],
)
def test_copied_run_file_does_not_allow_overwriting_user_file(tmp_path, run_file, user_file):
    qrl_fed.simulate(out=tmp_path / "run", progress=False, **SMALL_SETTINGS | {"rounds": 0})
    (tmp_path / "run" / run_file).rename(tmp_path / run_file)
    (tmp_path / user_file).write_text("{}")
    with pytest.raises(InputError, match="is not from a run"):
        run_in_directory(tmp_path, overwrite=True)


@pytest.mark.parametrize("privacy", [{}, {"privacy_epsilon": 4}])
def test_run_without_replies_fails_again_on_resume(tmp_path, privacy):
    for resume in (False, True):
        with pytest.raises(RunFailedError, match="no client replied"):
            run_in_directory(tmp_path, resume=resume, dropout=1, **privacy)
    assert not (tmp_path / "policy.msgpack").exists()


def test_run_fails_if_strategy_returns_no_parameters():
    class NoResultStrategy(FedAvg):
        def aggregate_train(self, *_):
            return None, None

    with pytest.raises(RunFailedError, match="gave no answer"):
        run_small_simulation(strategy=NoResultStrategy())


def test_checkpoint_resumes_when_the_projection_rounds_differently(tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        qrl_fed.simulate(out=tmp_path, taxis=20, centres=6, clients=2, rounds=2, on_round=interrupt_after(1))
    to_km = frame.to_km
    monkeypatch.setattr(frame, "to_km", lambda *arguments: np.nextafter(to_km(*arguments), np.inf))
    assert len(qrl_fed.simulate(out=tmp_path, resume=True)["rounds"]) == 3
