"""MPO with an entropy bonus: one more setting, and one more term in the loss.

    python examples/changed_loss.py env=gymnax/cartpole system.entropy_weight=0.1

It keeps MPO's presets and all of its keys.
"""

from dataclasses import dataclass
from typing import Any

import stoix_like
from systems.mpo import MPO, Batch, MPOConfig


@dataclass(frozen=True)
class SoftConfig(MPOConfig):
    entropy_weight: float = stoix_like.setting(0.01, "Weight of the entropy bonus.", least=0)


class SoftMPO(MPO):
    Config = SoftConfig
    config: SoftConfig

    def loss(self, batch: Batch, weights: Any, duals: Any) -> tuple[Any, Any]:
        loss, metrics = super().loss(batch, weights, duals)
        bonus = self.config.entropy_weight * metrics["policy/entropy"]
        return loss - bonus, {**metrics, "loss/bonus": -bonus}


if __name__ == "__main__":
    stoix_like.main(SoftMPO)
