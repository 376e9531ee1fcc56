"""Advantage actor-critic, in one file outside the package.

    python examples/new_algorithm.py env=gymnax/cartpole

It gets the command line, both runtimes, every device, evaluation, checkpoints and exports.
"""

from dataclasses import dataclass
from typing import Any

import jax

import stoix_like
from stoix_like import ActorCritic, Agent, Optimiser, Params, Rollout, setting


@dataclass(frozen=True)
class A2CConfig(stoix_like.SystemConfig):
    gae_lambda: float = setting(0.95, "Decay of the lambda-return.", least=0, most=1)
    entropy_weight: float = setting(0.01, "Weight of the policy's entropy bonus.", least=0)


class A2C(ActorCritic[A2CConfig]):
    Config = A2CConfig

    def act(self, params: Params, obs: Any, key: jax.Array, mode: Any, world: Any) -> tuple:
        """The action to play, and what `learn` will find in `rollout.extras`."""
        policy = self.policy(params, obs, mode)
        action = policy.mode() if mode.greedy else policy.sample(key)
        return policy.squash(action), action

    def learn(self, agent: Agent, rollout: Rollout, key: jax.Array, progress: jax.Array) -> tuple:
        config, params = self.config, agent.params
        _, future = self.forward(params, params.ac_params, rollout.next_obs)
        ends = (rollout.terminated, rollout.truncated)
        returns = stoix_like.lambda_returns(
            rollout.reward, *ends, config.gamma, params.units.to_value(future), config.gae_lambda
        )
        params = params.with_returns(returns, rate=config.value_rate)

        def loss(weights: Any, duals: Any) -> tuple[jax.Array, dict[str, jax.Array]]:
            policy, value = self.forward(params, weights, rollout.obs)
            advantage = params.units.to_standard(returns) - value
            gain = policy.log_prob(rollout.extras) * jax.lax.stop_gradient(advantage)
            gain += config.entropy_weight * policy.entropy()
            critic_loss = 0.5 * (advantage**2).mean()
            return config.critic_weight * critic_loss - gain.mean(), {"loss/critic": critic_loss}

        optimiser = Optimiser(config, progress)  # It averages gradients over the devices.
        params, opt_states, metrics = optimiser.step(loss, params, agent.opt_states)
        return Agent(params, opt_states), metrics


if __name__ == "__main__":
    stoix_like.main(A2C)
