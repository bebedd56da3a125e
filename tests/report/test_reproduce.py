"""A run's reproduce command gives the same settings, and says so if it cannot give the same result."""

import json
import shlex
from pathlib import Path

import pytest

from qrl_fed.common.serialisation import FORMAT
from qrl_fed.config import build_config, parse_assignments
from qrl_fed.report.reproduce import build_reproduce_command
from qrl_fed.storage.migrations import upgrade_result

FORMAT_3_RUNS = Path(__file__).parents[1] / "runs/format-3/finished"


class ConstantLearner:
    def train(self, job):
        return job.parameters


def build_command(config):
    result = {"format": FORMAT, "config": config.model_dump(mode="json"), "deployed": False}
    return build_reproduce_command(result, Path())


def parse_command(command):
    arguments = shlex.split(command, comments=True)[2:]
    assignments = [
        value if flag == "--set" else f"{flag.removeprefix('--')}={value}"
        for flag, value in zip(arguments[::2], arguments[1::2], strict=True)
    ]
    return build_config(**parse_assignments(assignments))


@pytest.mark.parametrize(
    "settings",
    [
        {"rounds": 30},
        {"episodes": 100, "steps": 4096},
        {"learner": "policy-search"},
        {"learner": "policy-search", "rounds": 150, "episodes": 64, "learning_rate": 0.015},
    ],
    ids=str,
)
def test_command_has_exactly_the_settings_that_differ_from_their_dependent_defaults(settings):
    config = build_config(env="CartPole-v1", **settings)
    command = build_command(config)
    assert parse_command(command) == config
    assert command.count(" --") == 1 + len(settings)


def test_learner_object_gives_a_python_call():
    command = build_command(build_config(env="CartPole-v1", learner=ConstantLearner()))
    assert command == "qrl_fed.simulate(env='CartPole-v1', learner=ConstantLearner())"


@pytest.mark.parametrize(("name", "phrase"), [("default", "other parameters"), ("cartpole", "cannot reproduce")])
def test_earlier_releases_command_is_valid_and_says_that_the_result_differs(name, phrase):
    result = upgrade_result(json.loads((FORMAT_3_RUNS / name / "result.json").read_bytes()), name)
    command = build_reproduce_command(result, FORMAT_3_RUNS / name)
    assert phrase in command.splitlines()[0]
    assert parse_command(command).halving_rounds == result["config"]["halving_rounds"]
