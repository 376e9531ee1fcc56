"""What a person is shown of a run: its set-up, its progress and a summary."""

import math
import shlex
import statistics

from stoix_like.core import spaces, user_code
from stoix_like.core.settings import settings_with
from stoix_like.core.system import NetworkConfig
from stoix_like.experiment.build import MAX_NAMED, Experiment
from stoix_like.experiment.callbacks.base import Callback, Ending, RunContext
from stoix_like.platform import hosts, terminal
from stoix_like.platform.costs import size_in_bytes
from stoix_like.platform.placement import learners
from stoix_like.platform.terminal import Console, score, tell
from stoix_like.storage import metrics
from stoix_like.storage.metrics import Line


class ConsoleCallback(Callback):
    """Shows the set-up, the progress and the summary on process 0, and warnings on any process."""

    def __init__(self, context: RunContext) -> None:
        self._context, self._experiment = context, context.experiment
        self._console = Console(context.experiment.config.log.console and hosts.is_leader())
        self._training_return: float | None = None
        self._seconds_left = math.inf

    def on_clock(self, seconds: float) -> None:
        """Works out what is left of `max_seconds`."""
        self._seconds_left = max((self._experiment.config.max_seconds or math.inf) - seconds, 0)

    def on_start(self, step: int) -> None:
        """Shows the set-up, and starts the progress bar."""
        experiment, config = self._experiment, self._experiment.config
        unit = config.step_unit.removeprefix("environment ")
        where = f"{self._context.directory.path}" + f" (resuming at step {step:,})" * bool(step)
        heading = f"{experiment.title}, {config.total_steps:,} {unit}"
        self._console.table(heading, {**overview(experiment), "run_dir": where})
        for notice in experiment.notices:
            self._console.say(notice)
        self._console.start_bar("Compiling...")

    def on_progress(self, step: int, rate: float, score: float | None, evaluated: bool) -> None:
        """Moves the bar, or without a terminal prints a line now and then."""
        config, training = self._experiment.config, self._training_return
        shown = f"return {terminal.score(score)}"
        if score is None and training is not None:
            shown = f"training return {terminal.score(training)}"
        left = min(max(config.total_steps - step, 0) / rate, self._seconds_left)
        self._console.progress(step, config.total_steps, rate, shown, left, evaluated)

    def on_training_return(self, score: float) -> None:
        """Keeps it, to show until there is an evaluation."""
        self._training_return = score

    def on_notice(self, text: str) -> None:
        """Prints it."""
        self._console.say(text)

    def on_warning(self, text: str) -> None:
        """Prints it on standard error, even with `log.console=false`."""
        tell(f"warning: {text}")

    def on_stop(self) -> None:
        """Removes the bar."""
        self._console.stop_bar()

    def on_end(self, ending: Ending) -> None:
        """Shows the return, the files and the command to run next."""
        self._console.table(ending.message, _summary(self._context, ending))


def overview(experiment: Experiment) -> dict[str, str]:
    """The rows of the table that describes a run's set-up."""
    config, spec = experiment.config, experiment.task.spec
    task = [f"{x} {spaces.in_words(getattr(spec, x))}" for x in ("observations", "actions")]
    task += [f"time limit {spec.time_limit:,}"] if spec.time_limit else []
    task += [f"{spec.backend} back end"] if spec.backend else []
    sizes = settings_with(config, "split").items()
    shown = [x for x in sizes if not config.dataset.offline or x[0].endswith("batch_size")]
    actions = "greedy" if config.eval.greedy else "sampled"
    processes = f" in {hosts.count()} processes" if hosts.count() > 1 else ""
    if (groups := len(experiment.devices) // learners(experiment.runtime.mesh)) > 1:
        processes = f", in {groups} groups of {len(experiment.members) // groups:,} members"
    return {
        "task": "; ".join(task),
        "devices": f"{len(experiment.devices)} x {experiment.devices[0].device_kind}{processes}",
        **experiment.runtime.overview(),
        **({"dataset": str(experiment.loader)} if experiment.loader else {}),
        "sizes": ", ".join(f"{key.rpartition('.')[2]} {size:,}" for key, size in shown),
        "network": f"{_layers(config.network)};"
        f" learner state {size_in_bytes(experiment.runtime.abstract_state) / 1e6:,.1f} MB",
        "evaluation": f"{config.eval.episodes:,} {actions} episodes{experiment.evaluation_note}",
    }


def _layers(network: NetworkConfig) -> str:
    """The torso's widths, or the heads' if there is no torso."""
    torso, policy, critic = (
        " x ".join(map(str, widths))
        for widths in (network.torso, network.action_head, network.critic_head)
    )
    memory = network.memory and f"{network.memory.upper()} {network.memory_size}"
    if torso := " and ".join(filter(None, (network.module or torso, memory))):
        return f"{'shared torso' if network.shared else 'two torsos'} {torso}"
    return f"policy {policy or 'linear'}, critic {critic or 'linear'}"


def _summary(context: RunContext, ending: Ending) -> dict[str, str]:
    from stoix_like.storage import checkpoints  # It imports Orbax, which `--help` avoids.

    experiment, directory, command, _ = context
    evaluations, path = [x for x in ending.lines if "eval/return" in x], str(directory.path)
    table = {}
    if evaluations:
        describe = _of_members if experiment.members[1:] else _of_one
        table["return"] = describe(experiment, evaluations)
        latest = [own[-1] for own in metrics.by_member(evaluations).values()]
        if rates := [line["eval/success_rate"] for line in latest if "eval/success_rate" in line]:
            table["success"] = f"{statistics.fmean(rates):.1%}"
        if capped := sum(line.get("eval/unfinished", 0) for line in latest):
            cap = experiment.evaluator.cap
            table["unfinished"] = (
                f"{capped:,} of those episodes hit the cap of {cap:,} steps (eval.max_steps)"
            )
    if any("train/unstable_episodes" in line for line in ending.lines):
        table["unstable"] = "some episodes ended in NaN: see train/unstable_episodes"
    if steps := checkpoints.saved_steps(directory.checkpoints):
        table["checkpoint"] = str(directory.checkpoints / str(steps[-1]))
    if directory.curve.exists():
        table["curve"] = str(directory.curve)
    if ending.status == "interrupted" and command:
        kept = [word for word in command if not word.startswith("run_dir=")]
        table["resume"] = shlex.join([*kept, f"run_dir={path}"])
    elif (steps or experiment.is_sequential) and command:
        table["next"] = _evaluate_command(experiment, command[0], path)
    return table


def _evaluate_command(experiment: Experiment, python: str, path: str) -> str:
    words = [python, "-m", "stoix_like", "evaluate", path]
    if experiment.members[1:]:
        words.append("member=0")
    if experiment.user_modules:
        words.append(f"allow={','.join(experiment.user_modules)}")
    folders = user_code.search_path(experiment.user_modules)
    return (folders and f"PYTHONPATH={shlex.quote(folders)} ") + shlex.join(words)


def _of_one(experiment: Experiment, evaluations: list[Line]) -> str:
    returns = metrics.evaluation_returns(evaluations)
    last, best = max(returns), max(returns, key=lambda step: (returns[step], step))
    episodes = f"{evaluations[-1].get('eval/episodes')} episodes{experiment.evaluation_note}"
    text = f"{score(returns[last])} over {episodes}"
    return text if best == last else f"{text} (best: {score(returns[best])} at step {best:,})"


def _of_members(experiment: Experiment, evaluations: list[Line]) -> str:
    """A line for each of the best points of the grid."""
    latest = {i: own[-1] for i, own in metrics.by_member(evaluations).items()}
    last = 0 if experiment.is_sequential else evaluations[-1]["step"]  # Unless one diverged.
    results = []
    for label, members in experiment.grid_points.items():
        ends = [latest[i] for i in members if i in latest and latest[i]["step"] >= last]
        if returns := [line["eval/return"] for line in ends]:
            mean = statistics.fmean(returns)
            spread = f"{score(min(returns))} to {score(max(returns))}"
            seeds = f"{len(returns)} seeds, from {spread}" if returns[1:] else "1 seed"
            results.append((mean, f"{score(mean)} over {seeds}{label and ' with '}{label}"))
    texts = [text for _, text in sorted(results, reverse=True)]
    return "\n".join(texts[:MAX_NAMED] + ["..."] * (len(texts) > MAX_NAMED))
