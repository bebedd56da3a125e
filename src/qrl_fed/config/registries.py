"""The registry of each extension point. A new component needs one entry, here or in the program that uses it."""

from typing import TYPE_CHECKING

from qrl_fed.common.registry import Registry

if TYPE_CHECKING:
    from qrl_fed.protocol.task import Task
    from qrl_fed.qmodel.backends.backend import Backend
    from qrl_fed.rl.learner import BaseLearner
    from qrl_fed.tasks.trajectory.objectives.objective import Objective

TASKS: Registry[Task[object]] = Registry(
    "task",
    {
        "trajectory": "qrl_fed.tasks.trajectory.task:TrajectoryTask",
        "gym": "qrl_fed.tasks.gym.task:GymTask",
    },
)

OBJECTIVES: Registry[Objective] = Registry(
    "objective",
    {
        "tracking": "qrl_fed.tasks.trajectory.objectives.tracking:TrackingObjective",
        "routes": "qrl_fed.tasks.trajectory.objectives.route_objective:RouteObjective",
        "paper": "qrl_fed.tasks.trajectory.objectives.rlstc:RlstcObjective",
    },
)

LEARNERS: Registry[BaseLearner] = Registry(
    "learner",
    {
        "duelling": "qrl_fed.rl.dqn:DuellingDqnLearner",
        "dqn": "qrl_fed.rl.dqn:DqnLearner",
        "sac": "qrl_fed.rl.sac:SacLearner",
        "policy-search": "qrl_fed.rl.policy_search:PolicySearchLearner",
    },
    object_adapter="qrl_fed.rl.python_learner:PythonLearnerAdapter",
)

BACKENDS: Registry[Backend] = Registry(
    "backend",
    {
        "fast": "qrl_fed.qmodel.backends.fast:FastBackend",
        "aer": "qrl_fed.qmodel.backends.aer:AerBackend",
        "EstimatorV2": "qrl_fed.qmodel.backends.estimator:EstimatorBackend",
        "SamplerV2": "qrl_fed.qmodel.backends.sampler:SamplerBackend",
    },
)
