"""What a person is shown when a run starts."""

from stoix_like.core import spaces
from stoix_like.core.settings import walk
from stoix_like.experiment.plan import Plan
from stoix_like.runtime import hosts
from stoix_like.runtime.costs import size_in_bytes
from stoix_like.runtime.placement import learners


def overview(plan: Plan) -> dict[str, str]:
    config, spec, network = plan.config, plan.task.spec, plan.config.network
    task = [f"observations {spaces.in_words(spec.observations)}", f"actions {spec.actions}"]
    task += [f"time limit {spec.time_limit:,}"] if spec.time_limit else []
    task += [f"{spec.backend} back end"] if spec.backend else []
    sizes = [(key, size) for key, size, declared in walk(config) if declared.get("split")]
    sizes = [x for x in sizes if not config.dataset.offline or x[0].endswith("batch_size")]
    actions = "greedy" if config.eval.greedy else "sampled"
    torso = network.module or " x ".join(map(str, network.torso))
    torso += f" and {network.memory.upper()} {network.memory_size}" if network.memory else ""
    processes = f" in {hosts.count()} processes" if hosts.count() > 1 else ""
    if (groups := len(plan.devices) // learners(plan.runtime.mesh)) > 1:
        processes = f", in {groups} groups of {len(plan.members) // groups:,} members"
    return {
        "task": "; ".join(task),
        "devices": f"{len(plan.devices)} x {plan.devices[0].device_kind}{processes}",
        **plan.runtime.overview(),
        **({"dataset": str(plan.loader)} if plan.loader else {}),
        "sizes": ", ".join(f"{key.rpartition('.')[2]} {size:,}" for key, size in sizes),
        "network": f"{'shared torso' if network.shared else 'two torsos'} {torso};"
        f" learner state {size_in_bytes(plan.runtime.abstract_state) / 1e6:,.1f} MB",
        "evaluation": f"{config.eval.episodes:,} {actions} episodes{plan.evaluated}",
    }
