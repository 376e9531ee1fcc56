"""Finds signs of trouble in a member's training metrics, and suggests a setting to try for each."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from stoix_like.report.results import Result
from stoix_like.storage import files

COLLAPSE = 0.5  # A member has collapsed if it loses more than this share of its gain.
KL_FACTOR = 3.0  # A KL that misses its budget by more than this factor is reported.
DUAL_FLOOR = 1e-6  # A dual variable below this counts as being at its floor, which is 2.5e-8.
LEAST_GAIN = 0.1  # Learning must gain this share of the first return, and exceed the noise.


class Finding(NamedTuple):
    """One sign of trouble. `advice` has the overrides to try next, by dotted key."""

    kind: str
    step: int
    message: str
    advice: dict[str, Any]


def failure_report(results: Sequence[Result]) -> dict[str, Any]:
    """The content of failure_report.json, for the members of one run."""
    findings = [
        {"member": result.member, "seed": result.seed, "settings": result.settings}
        | {"kind": x.kind, "step": x.step, "message": x.message, "try": x.advice}
        for result in results
        for x in diagnose(result)
    ]
    facts = {"format_version": files.FORMAT_VERSION, "members": len(results)}
    return facts | {"healthy": not findings, "findings": findings}


def diagnose(result: Result) -> list[Finding]:
    """The findings for one member. Only those that finished or diverged are examined."""
    if result.status == "diverged":
        return [_divergence(result)]
    has_log = result.score is not None and not result.imported
    checks = (_check_returns, _check_kls, _check_duals) if has_log else ()
    return [finding for check in checks for finding in check(result)]


def _divergence(result: Result) -> Finding:
    """Advises more precise physics if the task produced the NaN, and else a lower learning rate."""
    if result.cause.startswith(("observation", "reward", "episode")):
        message = f"{result.cause}: the task produced it, as unstable physics can."
        return Finding("divergence", result.step, message, {"env.precision": "highest"})
    slower = _scaled(result, "system.learning_rate", 0.1)
    slower = {key: min(rate, 1e-3) for key, rate in slower.items()}
    return Finding("divergence", result.step, f"{result.cause}.", slower)


def _check_returns(result: Result) -> Iterator[Finding]:
    """Finds a return that never rose above the noise, or one that rose and then collapsed."""
    (steps, returns), training = result.curve(), _column(result, "train/return")
    if any(key.startswith(("env.schedule.", "eval.env_kwargs.")) for key in result.config):
        training = list(returns)  # Training episodes are of another task, so say nothing of this.
    start = (training or returns)[0]
    noise = float(np.std(np.diff(training))) / 2**0.5 if training[2:] else 0.0
    margin, peak = max(2 * noise, LEAST_GAIN * abs(start)), max(returns)
    is_flat = max(peak, *training[-1:], start) - start <= margin
    if is_flat and len(training) < 2:
        message = (
            f"The run is too short to tell if it learnt: its return was at best {peak:.4g}, and it"
            " logged too few training episodes to compare that with."
        )
        yield Finding("too_short", result.step, message, _longer(result))
    elif is_flat:
        message = f"The return began at {start:.4g}, and was at best {peak:.4g}."
        rate = result.config["system.learning_rate"]
        advice = {"system.learning_rate": 1e-3} if not 1e-4 <= rate <= 1e-2 else {}
        advice = advice or _longer(result)
        yield Finding("no_learning", result.step, message, advice)
    elif peak - start > margin and peak - returns[-1] > COLLAPSE * (peak - start):
        step = int(steps[returns.index(peak)])
        message = f"The return peaked at {peak:.4g} and ended at {returns[-1]:.4g}."
        advice = {"system.anneal": True}
        if result.config["system.anneal"]:
            advice = _scaled(result, "system.learning_rate", 0.3)
        yield Finding("collapse", step, message, advice)


def _check_kls(result: Result) -> Iterator[Finding]:
    """Finds a KL far above its budget, or far below it for the E-step, which should use it all."""
    names = {key.removesuffix("_budget") for x in result.lines for key in x if "_budget" in key}
    for name in sorted(names):
        ratios = np.divide(_column(result, name), _column(result, f"{name}_budget"))
        ratio = float(np.median(ratios[len(ratios) // 2 :]))
        message = f"{name} was {ratio:.2g} times its budget in the second half of training."
        if ratio > KL_FACTOR or (name == "kl/e_step" and ratio < 1 / KL_FACTOR):
            stuck = name == "kl/e_step" and _at_floor(result, "dual/temperature")
            advice = _scaled(result, "system.epsilon", 0.3) if stuck else _faster_duals(result)
            yield Finding("kl_off_budget", result.step, message, advice)


def _check_duals(result: Result) -> Iterator[Finding]:
    """Finds dual variables that stayed at their floor, which means that a constraint was slack."""
    names = {key for x in result.lines for key in x if key.startswith("dual/")}
    for name in sorted(names - {"dual/entropy_weight"}):  # Entropy above its floor is no trouble.
        if _at_floor(result, name):
            budget = "system.epsilon" + name.partition("alpha")[2]
            message = f"{name} was at its floor for most of training, so {budget} did not bind."
            yield Finding("dual_at_bound", result.step, message, _scaled(result, budget, 0.3))


def _at_floor(result: Result, name: str) -> bool:
    return statistics.median(_column(result, name) or [1]) < DUAL_FLOOR


def _longer(result: Result) -> dict[str, Any]:
    """Advice to raise the budget that ended the run."""
    out_of_time = result.config.get("max_seconds") and result.step < result.config["total_steps"]
    return _scaled(result, "max_seconds" if out_of_time else "total_steps", 4)


def _faster_duals(result: Result) -> dict[str, Any]:
    rate = result.config.get("system.dual_learning_rate", 0)
    return {"system.dual_learning_rate": float(f"{max(3 * rate, 0.03):.3g}")}


def _column(result: Result, name: str) -> list[float]:
    return [line[name] for line in result.lines if line.get(name) is not None]


def _scaled(result: Result, key: str, factor: float) -> dict[str, Any]:
    """Advice to multiply a setting by `factor`. It is empty if the run has no such setting."""
    if (value := result.config.get(key)) is None:
        return {}
    return {key: value * factor if isinstance(factor, int) else float(f"{value * factor:.3g}")}
