"""Tunes V-MPO with Optuna, and prunes the trials that lag: python examples/tuning.py [TRIALS]"""

import dataclasses
import sys
from typing import Any

import optuna

import stoix_like


@dataclasses.dataclass
class Pruning(stoix_like.Callback):
    """Reports each evaluation to a trial, and stops the run once Optuna gives up on it."""

    trial: optuna.Trial
    pruned: bool = False

    def on_evaluation(self, line: dict[str, Any], policy: stoix_like.Policy) -> bool:
        self.trial.report(line["eval/return"], line["step"])
        self.pruned = self.trial.should_prune()
        return self.pruned


def objective(trial: optuna.Trial) -> float:
    # Real-valued `system` settings are arguments of the compiled program, so trials share it.
    system = {
        "learning_rate": trial.suggest_float("learning_rate", 1e-6, 1e-2, log=True),
        "epsilon": trial.suggest_float("epsilon", 0.01, 1, log=True),
    }
    run = stoix_like.train(
        "vmpo",
        env="gymnax/cartpole",
        total_steps=32_768,
        eval={"every_steps": 8192},
        system=system,
        callbacks=[pruning := Pruning(trial)],
    )
    if pruning.pruned:
        raise optuna.TrialPruned
    return run.metrics[-1]["eval/return"]


if __name__ == "__main__":
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
    )
    study.optimize(objective, n_trials=int(sys.argv[1]) if sys.argv[1:] else 20)
    pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
    print(f"pruned {len(pruned)} of {len(study.trials)} trials")
    print(f"best return {study.best_value:.0f} with {study.best_params}")
