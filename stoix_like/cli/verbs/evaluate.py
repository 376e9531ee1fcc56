"""`stoix-like evaluate` scores a saved policy, and can film it."""

from typing import Any

from stoix_like.platform.terminal import Console, score
from stoix_like.policies.evaluation import evaluate, evaluate_all
from stoix_like.policies.request import EvaluateRequest

PATHS, Options = "PATH", EvaluateRequest


def run(paths: list[str], options: EvaluateRequest, overrides: dict[str, Any]) -> dict[str, Any]:
    """Plays the policy's episodes, and returns their returns and lengths."""
    several = "all" in (options.member, (options.checkpoint or "").lower())
    return (evaluate_all if several else evaluate)(paths[0], options)


def show(result: dict[str, Any]) -> None:
    """Prints the mean return with its interval, and how the episodes were played."""
    if "evaluations" in result:
        _show_all(result["evaluations"])
        return
    returns, lengths = result["returns"], result["lengths"]
    actions = "greedy" if result["greedy"] else "sampled"
    rows = {
        "return": _mean(result),
        "range": f"{score(min(returns))} to {score(max(returns))}",
        "episodes": f"{len(returns):,}, with {actions} actions and seed {result['seed']}",
        "length": f"{sum(lengths) / len(lengths):,.1f} on average",
    }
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


def _show_all(results: list[dict[str, Any]]) -> None:
    first, members = results[0], any(x["member"] for x in results)
    width = max(len(f"{x['step']:,}") for x in results)
    console = Console()
    console.say(
        f"{first['system']} on {first['env']}: returns of {len(first['returns']):,} episodes"
    )
    for result in results:
        who = f"member {result['member']}  " * members + f"step {result['step']:>{width},}"
        success = f"  success {result['success_rate']:.1%}" if "success_rate" in result else ""
        console.say(f"  {who}  {_mean(result)}{success}")


def _mean(result: dict[str, Any]) -> str:
    mean, interval = score(result["mean_return"]), result["interval"]
    return f"{mean} (95% interval {' to '.join(map(score, interval))})" if interval else mean
