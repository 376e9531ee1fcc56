"""The table of suites. To add one, write its adapter in `suites/` and give it a row here."""

from stoix_like.core.suite import Suite

_ADAPTERS = "stoix_like.envs.suites"

SUITES = {
    "gymnax": Suite(
        f"{_ADAPTERS}.gymnax",
        packages=("gymnax",),
        jax=True,
        env_class="gymnax.environments.environment:Environment",
        self_contained=True,
    ),
    "brax": Suite(
        f"{_ADAPTERS}.brax",
        packages=("brax", "mujoco"),
        jax=True,
        env_class="brax.envs:Env",
        self_contained=True,
    ),
    "gymnasium": Suite(
        f"{_ADAPTERS}.gymnasium", ("gymnasium",), jax=False, env_class="gymnasium:Env"
    ),
    "dmc": Suite(f"{_ADAPTERS}.dmc", ("dm-control", "mujoco"), jax=False),
    "playground": Suite(
        f"{_ADAPTERS}.playground", ("playground",), jax=True, env_class="mujoco_playground:MjxEnv"
    ),
    "jumanji": Suite(
        f"{_ADAPTERS}.jumanji", ("jumanji",), jax=True, env_class="jumanji:Environment", vetted=True
    ),
    "craftax": Suite(f"{_ADAPTERS}.craftax", ("craftax",), jax=True, self_contained=True),
    "atari": Suite(f"{_ADAPTERS}.atari", ("ale-py", "gymnasium"), jax=False),
    "python": Suite(f"{_ADAPTERS}.python", ("python",), jax=False),  # The user's, of either kind.
    "probe": Suite(f"{_ADAPTERS}.probe", ("stoix-like",), jax=True, self_contained=True),
}
