"""`stoix-like evaluate` scores a saved policy, and can film it."""

from typing import Any

from stoix_like.platform.terminal import Console, score
from stoix_like.policies.evaluation import evaluate
from stoix_like.policies.request import EvaluateRequest

PATHS, Options = "PATH", EvaluateRequest


def run(paths: list[str], options: EvaluateRequest, overrides: dict[str, Any]) -> dict[str, Any]:
    """Plays the policy's episodes, and returns their returns and lengths."""
    return evaluate(paths[0], options)


def show(result: dict[str, Any]) -> None:
    """Prints the mean return with its interval, and how the episodes were played."""
    returns, lengths, interval = result["returns"], result["lengths"], result["interval"]
    actions = "greedy" if result["greedy"] else "sampled"
    rows = {
        "return": score(result["mean_return"]),
        "range": f"{score(min(returns))} to {score(max(returns))}",
        "episodes": f"{len(returns):,}, with {actions} actions and seed {result['seed']}",
        "length": f"{sum(lengths) / len(lengths):,.1f} on average",
    }
    if interval:
        rows["return"] += f" (95% interval {score(interval[0])} to {score(interval[1])})"
    if "success_rate" in result:
        rows["success"] = f"{result['success_rate']:.1%}"
    if metrics := result.get("metrics"):
        values = {name: "not reported" if x is None else f"{x:.4g}" for name, x in metrics.items()}
        rows["metrics"] = "\n".join(f"{name} {value}" for name, value in values.items())
    if search := result["search_settings"]:
        rows["search"] = ", ".join(f"{key} {value}" for key, value in search.items())
    if result["ema"]:
        rows["weights"] = "their moving average"
    if unfinished := sum(result["unfinished"]):
        rows["unfinished"] = f"{unfinished:,} stopped at max_steps={max(lengths)}"
    if result["video"]:
        rows["video"] = result["video"]
    step = "" if result["step"] is None else f" at step {result['step']:,}"
    Console().table(f"{result['system']} on {result['env']}{step}", rows)
