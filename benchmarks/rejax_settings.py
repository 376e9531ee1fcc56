"""The values that Rejax's repository publishes for each task, in its configs/."""

from typing import Any

_TANH, _SWISH = ({"agent_kwargs": {"activation": name}} for name in ("tanh", "swish"))
_NORMALISED = {"normalize_observations": True}
_SPRING = {"env_params": {"backend": "spring"}, "total_timesteps": 5_242_880, "eval_freq": 32_768}


def _ppo(envs: int, steps: int, epochs: int, minibatches: int, **others: Any) -> dict[str, Any]:
    sizes = {"num_envs": envs, "num_steps": steps, "num_epochs": epochs}
    usual = {"gamma": 0.99, "gae_lambda": 0.95, "clip_eps": 0.2, "ent_coef": 0.01, "vf_coef": 0.5}
    return {**sizes, "num_minibatches": minibatches, "max_grad_norm": 0.5, **usual, **others}


def _sac(envs: int, epochs: int, batch: int, buffer: int, fill: int, **others: Any) -> dict:
    sizes = {"num_envs": envs, "num_epochs": epochs, "batch_size": batch, "buffer_size": buffer}
    return {**sizes, "fill_buffer": fill, "gamma": 0.99, **others}


_DISCRETE = {
    "PPO": _ppo(5, 100, 5, 5, learning_rate=7.5e-4, total_timesteps=100_000, eval_freq=1000),
    "SAC": _sac(5, 2, 256, 10_000, 1000, learning_rate=1e-3, total_timesteps=50_000, eval_freq=500)
    | {"polyak": 0.95},
}
_CARTPOLE, _ACROBOT = ({"env": name, **_TANH} for name in ("CartPole-v1", "Acrobot-v1"))
_PENDULUM = {"env": "Pendulum-v1", **_SWISH, **_NORMALISED}
_HOPPER, _ANT = ({"env": f"brax/{x}", **_TANH, **_NORMALISED, **_SPRING} for x in ("hopper", "ant"))
_BRAX_SAC = _sac(128, 128, 128, 1_000_000, 10_000, target_entropy_ratio=0)

SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "gymnax/cartpole": {
        "PPO": _DISCRETE["PPO"] | _CARTPOLE,
        "SAC": _DISCRETE["SAC"] | _CARTPOLE | {"target_entropy_ratio": 0.7},
    },
    "gymnax/acrobot": {
        "PPO": _DISCRETE["PPO"] | _ACROBOT | _NORMALISED,
        "SAC": _DISCRETE["SAC"] | _ACROBOT | {"target_entropy_ratio": 0.1},
    },
    "gymnax/pendulum": {
        "PPO": _ppo(100, 100, 10, 10, learning_rate=1e-3, total_timesteps=150_000, eval_freq=2000)
        | {"max_grad_norm": 10, "gamma": 0.995, "ent_coef": 0.0, **_PENDULUM},
        "SAC": _sac(1, 1, 256, 10_000, 256, learning_rate=1e-2, total_timesteps=10_000)
        | {"eval_freq": 100, "polyak": 0.98, "target_entropy_ratio": None, **_PENDULUM},
    },
    "brax/hopper": {
        "PPO": _ppo(32, 32, 9, 2, learning_rate=2.5674e-4, max_grad_norm=1, gamma=0.995) | _HOPPER,
        "SAC": _BRAX_SAC | {"learning_rate": 5.7208e-4, "gamma": 0.995, "polyak": 0.95, **_HOPPER},
    },
    "brax/ant": {
        "PPO": _ppo(64, 64, 8, 16, learning_rate=1.0839e-4, gamma=0.98, gae_lambda=0.8) | _ANT,
        "SAC": _BRAX_SAC
        | {"batch_size": 512, "learning_rate": 1.2003e-4, "gamma": 0.95, "polyak": 0.99, **_ANT},
    },
}
