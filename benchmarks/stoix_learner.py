"""Stoix's side of a race for throughput. Run by `versus_stoix`, with Stoix's interpreter.

python -m benchmarks.stoix_learner CHECKOUT mpo.ff_mpo [KEY=VALUE ...]
"""

import importlib
import os
import sys

import hydra
import jax
from omegaconf import OmegaConf

from benchmarks.turns import compete

STEPS_PER_CALL = 32_768


def main(checkout: str, module: str, *words: str) -> None:
    """Its own learner, set up by its own functions, without evaluation or logging."""
    os.chdir(checkout)
    sys.path.insert(0, checkout)
    system = importlib.import_module(f"stoix.systems.{module}")
    with hydra.initialize_config_dir(
        f"{checkout}/stoix/configs/default/anakin", version_base="1.2"
    ):
        config = hydra.compose(f"default_{module.partition('.')[2]}", list(words))
    OmegaConf.set_struct(config, False)
    steps = config.arch.total_num_envs * config.system.rollout_length
    count = 1 if "continuous" in module else max(STEPS_PER_CALL // steps, 1)
    config.num_devices = 1
    config.arch.total_timesteps = count * steps * config.arch.num_evaluation
    config = system.check_total_timesteps(config)
    env, simulator = system.environments.make(config=config)
    keys = tuple(jax.random.split(jax.random.PRNGKey(0), 3))
    own = (simulator,) if module.startswith("spo") else ()
    learn, *_, state = system.learner_setup(env, keys, config, *own)

    def work() -> float:
        nonlocal state
        state = jax.block_until_ready(learn(state)).learner_state
        return count * steps

    compete(work)


if __name__ == "__main__":
    main(*sys.argv[1:])
