"""The setting `eval_envs`: the variants of the environment on which only the server scores."""

from qrl_fed.common.errors import InputError
from qrl_fed.config.groups import EnvSettings
from qrl_fed.tasks.gym.spaces import Spaces
from qrl_fed.tasks.gym.variants import EnvVariants


def make_eval_variants(settings: EnvSettings, spaces: Spaces) -> EnvVariants:
    """Create a variant for each entry of `eval_envs`. Raise InputError unless each has the clients' `spaces`."""
    for kwargs in settings.eval_envs:
        variant_spaces = EnvVariants(settings.model_copy(update={"client_envs": (kwargs,)})).spaces
        if variant_spaces != spaces:
            raise InputError(f"eval_envs must suit the model: {kwargs} has {variant_spaces}; the clients have {spaces}")
    return EnvVariants(settings.model_copy(update={"client_envs": settings.eval_envs}))
