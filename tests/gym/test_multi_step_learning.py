"""Training solves an environment in which an action's reward arrives on a later step."""

import gymnasium

import qrl_fed


class DelayedRewardEnv(gymnasium.Env):
    """A two-step episode that can be learned only by bootstrapping from the second step's value.

    The first observation is (cue_sign × cue, 0). The cue is -1 or 1, for the correct action 0 or 1. That
    step has no reward. The second observation is (0, 1) after the correct action and (0, -1) otherwise, and the
    second step's reward is 1 or 0 accordingly, whatever its action.
    """

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, cue_sign):
        self.cue_sign = cue_sign

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = float(self.np_random.choice([-1, 1]))
        self.is_correct = None
        return [self.cue_sign * self.cue, 0.0], {}

    def step(self, action):
        if self.is_correct is None:
            self.is_correct = (action == 1) == (self.cue > 0)
            return [0.0, 1.0 if self.is_correct else -1.0], 0.0, False, False, {}
        return [0.0, 0.0], float(self.is_correct), True, False, {}


def test_delayed_reward_is_learned():
    """Both runs start from the same policy, which cannot suit both signs."""
    initial_returns = []
    for cue_sign in (1, -1):
        result = qrl_fed.simulate(
            env=DelayedRewardEnv, client_envs=[{"cue_sign": cue_sign}], rounds=8, episodes=800, progress=False
        )
        returns = [record["return"] for record in result["rounds"]]
        initial_returns.append(returns[0])
        assert returns[-3:] == [1, 1, 1]
    assert min(initial_returns) < 0.6
