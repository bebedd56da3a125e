"""Tuple, Dict, MultiDiscrete and MultiBinary observations have one feature for each element."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import qrl_fed
from qrl_fed import InputError
from qrl_fed.common.serialisation import pack_value, unpack_value
from qrl_fed.tasks.gym.spaces import decode_spaces, extract_spaces, make_encoder
from qrl_fed.tasks.gym.structure import compute_half_widths

PAIR = Tuple((Discrete(3, start=-1), MultiDiscrete([2, 2])))


def describe_space(observation_space):
    return extract_spaces(SimpleNamespace(observation_space=observation_space, action_space=Discrete(2)), "env")


@pytest.mark.parametrize(
    ("space", "observation", "expected", "half_widths"),
    [
        (PAIR, (-1, [1, 0]), [-1, 1, 0], [1, 0.5, 0.5]),
        (MultiBinary((1, 2)), [[0, 1]], [0, 1], [0.5, 0.5]),
        (
            MultiDiscrete([[2, 3], [400, 2]], start=[[1, 0], [-2, 5]]),
            [[2, 0], [99, 5]],
            [2, 0, 99, 5],
            [0.5, 1, 199.5, 0.5],
        ),
        (
            Dict([("z", Box(-1, 3, (1, 2))), ("a", Tuple((PAIR, Dict({1: Box(0, 9, ()), 2: MultiBinary(1)}))))]),
            {"a": ((1, [0, 1]), {2: [1], 1: 7.5}), "z": [[0.25, 2]]},
            [0.25, 2, 1, 0, 1, 7.5, 1],
            [2, 2, 1, 0.5, 0.5, 4.5, 0.5],
        ),
    ],
)
def test_stored_space_encodes_each_element_as_one_number(space, observation, expected, half_widths):
    spaces = decode_spaces(unpack_value(pack_value(describe_space(space).to_fields())))
    assert spaces == describe_space(space)
    assert len(spaces.features) == len(expected)
    assert list(make_encoder(spaces)(observation)) == expected
    assert spaces.encode(observation).tolist() == expected
    assert spaces.encode([observation] * 2).tolist() == [expected] * 2
    assert compute_half_widths(space).tolist() == half_widths


@pytest.mark.parametrize(
    ("space", "observation"),
    [
        *((PAIR, value) for value in [(-2, [0, 0]), (0.5, [0, 0]), (0, [0, 2]), (0, [1]), (0,), (0, [0, 0], 0), None]),
        *((Dict(a=Box(0, 1, (1,))), value) for value in [{}, {"a": [0], "b": 0}, {"a": [np.nan]}, {"a": 0}, [[0]]]),
    ],
)
def test_observation_outside_its_structure_is_rejected(space, observation):
    with pytest.raises(InputError, match=r"not an element of (Tuple\(Discrete\(3, start=-1\), Multi|Dict\('a': Box)"):
        make_encoder(describe_space(space))(observation)


@pytest.mark.parametrize(
    "structure",
    [
        "",
        '{"kind": "Tuple"}',
        '{"kind": "MultiDiscrete", "shape": [2], "counts": [7], "starts": [0]}',
        '{"kind": "Box", "shape": [8]}',
        '{"kind": "Tuple", "parts": [' * 1000,
    ],
    ids=range(5),
)
def test_damaged_structure_is_rejected(structure):
    with pytest.raises(InputError, match=r"spaces\.structure"):
        decode_spaces([[7], 0, 0, 2, 0, structure])


def test_blackjack_policy_takes_the_environments_observations(tmp_path, monkeypatch):
    qrl_fed.simulate(out=tmp_path, env="Blackjack-v1", model="linear", rounds=1, eval_episodes=5, progress=False)
    env = gymnasium.make("Blackjack-v1")
    monkeypatch.delattr(gymnasium, "make")
    policy = qrl_fed.load_policy(tmp_path)
    observations = [env.reset(seed=seed)[0] for seed in range(20)]
    assert policy.act(observations).tolist() == [policy.act(observation) for observation in observations]
    assert policy.spaces.features == ["obs0", "obs1", "obs2"]
    with pytest.raises(InputError, match=r"Tuple\(Discrete\(32\), Discrete\(11\), Discrete\(2\)\)"):
        policy.act((32, 1, 0))
