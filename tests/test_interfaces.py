"""The seams that new searches, networks, suites and settings attach to, and what a run leaves."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import stoix_like
from stoix_like.config import catalogue, layers
from stoix_like.config.schema import EnvConfig, RunConfig
from stoix_like.core.settings import settings_with
from stoix_like.core.suite import Suite
from stoix_like.experiment import run
from stoix_like.experiment.resolve import resolve
from stoix_like.networks.actor_critic import ActorQNetwork
from stoix_like.networks.distributions import Categorical
from stoix_like.platform import patches
from stoix_like.search.base import RecurrentFnOutput, Root
from stoix_like.search.smc import SearchConfig, smc_policy
from stoix_like.storage.run_directory import RunDirectory
from systems.mpo import MPO, MPOConfig
from tests.support import (
    FIXTURES,
    KEY,
    built,
    copy_of,
    finish,
    launch,
    mpo_command,
    simulator,
    small_mpo,
)


def test_a_search_needs_only_a_recurrent_fn():
    """In this model, which is no simulator, action 1 pays 1 at each of the three steps."""

    def uniform(*batch):
        return Categorical.from_logits(jnp.zeros((*batch, 2)), jnp.ones((*batch, 2), bool))

    def model(keys, actions, depth):
        values = jnp.zeros(len(actions))
        return RecurrentFnOutput(
            1.0 * actions, depth == 2, uniform(len(actions)), values
        ), depth + 1

    config, root = SearchConfig(num_particles=4096), Root(uniform(), 0.0, jnp.int32(0))
    found = jax.jit(lambda key: smc_policy(root, model, key, config=config, temperature=1.0))(KEY)
    assert found.weights[found.actions == 1].sum() == pytest.approx(np.e / (1 + np.e), abs=0.03)
    assert found.advantages.max() == 3


@pytest.mark.parametrize(
    ("shared", "of_policy"),
    [(True, {"shared_torso", "shared_memory"}), (False, {"actor_torso", "actor_memory"})],
)
def test_a_network_knows_which_weights_are_the_policys(shared, of_policy):
    system = small_mpo(simulator("probe/recall").spec, network={"shared": shared, "memory": "gru"})
    network, weights = system.network, jax.eval_shape(system.network.initial_weights, KEY)
    policy, critic = (set(x["params"]) for x in network.split_weights(weights))
    assert policy == {*of_policy, "action_head"}
    assert critic == set(weights["params"]) - policy >= {"critic_head"}


def test_a_new_run_takes_over_what_its_own_network_counts_as_the_policy():
    class Frozen(ActorQNetwork):
        @staticmethod
        def split_weights(weights):
            return {"params": {}}, weights

    class Mine(MPO):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.network = Frozen(self.network.config, self.spec)

    overrides = {"env": "gymnax/pendulum", "init_from": str(FIXTURES / "mpo")}
    assert "policy and critic" in built(MPO, overrides).notices[-1]
    with pytest.raises(stoix_like.UsageError, match=r"has action_head/.* where this run has None"):
        built(Mine, overrides)


def test_a_run_without_a_checkpoint_starts_again_from_the_source_that_it_saved():
    saved = resolve(MPO, {"env": "gymnax/pendulum", "init_from": str(copy_of("mpo", "a/source"))})
    directory = RunDirectory.at("run")
    directory.path.mkdir()
    directory.write_info({})
    directory.write_config(saved.config.as_saved())
    copy_of("spo", "b/source")
    resumed = resolve(MPO, {"run_dir": "run", "init_from": "b/source"})
    assert (resumed.config.init_from, resumed.source.system) == ("a/source", "mpo")
    with pytest.raises(stoix_like.UsageError, match="cannot resume with init_from=nowhere"):
        resolve(MPO, {"run_dir": "run", "init_from": "nowhere"})


def test_one_record_adds_a_suite(monkeypatch):
    suite = Suite("stoix_like.envs.suites.probe", packages=("numpy",), jax=True)
    monkeypatch.setitem(catalogue.SUITES, "mine", suite)
    assert catalogue.make_task(EnvConfig("mine/counter")).spec.time_limit == 3
    assert catalogue.suite_of("Mine/counter") is suite


def test_a_section_gives_its_properties_to_the_settings_that_do_not_say_otherwise():
    adjustable = settings_with(RunConfig(system=MPOConfig()), "adjustable")
    assert {"total_steps", "eval.episodes", "actors.threads", "dataset.download"} < set(adjustable)
    assert not {"seed", "eval.search", "actors.lag", "system.gamma"} & set(adjustable)
    with pytest.raises(TypeError, match="ajustable"):
        stoix_like.setting(1, "Misspelt.", ajustable=True)


@pytest.mark.parametrize("kind", ["new", "resumed", "from a policy"])
def test_a_command_resolves_its_settings_once(kind, monkeypatch):
    words = {
        "new": ["env=gymnax/pendulum"],
        "resumed": [f"run_dir={copy_of('mpo')}"],
        "from a policy": ["env=gymnax/pendulum", f"init_from={FIXTURES / 'mpo'}"],
    }[kind]
    resolved, started, merge = [], [], layers.resolve_settings
    monkeypatch.setattr(layers, "resolve_settings", lambda *x: resolved.append(x) or merge(*x))
    monkeypatch.setattr(run, "run", lambda *x, **_: started.append(x))
    assert mpo_command(*words) == 0
    assert (len(resolved), len(started)) == (1, 1)


def test_the_patches_of_brax_and_hydra_end_with_their_blocks():
    from brax import fluid
    from hydra.plugins.config_source import ConfigSource

    read = vars(ConfigSource)["_get_header_dict"]
    with patches.brax_fluid_clip(), patches.for_hydra([]):
        assert fluid.jp.clip(np.float32(-1), a_min=0) == 0
        assert ConfigSource._get_header_dict("\ufeff# @package a")["package"] == "a"
    assert (fluid.jp, vars(ConfigSource)["_get_header_dict"]) == (jnp, read)


def test_train_leaves_jax_and_the_signal_handlers_as_it_found_them():
    """In a process of its own, with no compilation cache set, as a user's script would be."""
    script = """
import gc, json, logging, os, signal, sys
import jax, mujoco, stoix_like, systems.ppo
jax.config.update("jax_compilation_cache_dir", None)
signal.signal(signal.SIGTERM, lambda *_: None)

def state():
    draw = jax.jit(lambda key: jax.random.bits(key, (3,))).lower(jax.random.PRNGKey(0))
    handlers = [signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM)]
    found = [jax.config.values, handlers, sys.unraisablehook, gc.get_threshold(), draw.as_text()]
    found += [logging.getLogger("absl").level, mujoco.get_mju_user_warning()]
    return list(map(repr, found))

states = [state()]
settings = {"env": "gymnasium/CartPole-v1", "total_steps": 1, "log.console": False}
settings |= {"num_envs": 1, "network.torso": [], "network.critic_head": [], "eval.episodes": 1}
stoix_like.train("ppo", **settings)
states.append(state())
cached = sorted(os.listdir("cache/stoix-like/compiled"))
try:
    stoix_like.train("ppo", env="gymnasium/Missing-v0")
except stoix_like.UsageError:
    states.append(state())
jax.jit(lambda x: 17 * x)(1.0)  # The user's own program is none of our cache's business.
print(json.dumps([states, cached, sorted(os.listdir("cache/stoix-like/compiled"))]))
"""
    env = {"XDG_CACHE_HOME": str(Path("cache").absolute()), "JAX_NUM_CPU_DEVICES": "1"}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    status, out, err = finish(launch("-c", script, env=env))
    assert status == 0, err
    (before, after, after_a_refusal), cached, cached_later = json.loads(out)
    assert before == after == after_a_refusal
    assert cached
    assert cached == cached_later
