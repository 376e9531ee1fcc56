"""Shares out a CPU's cores for one run, before JAX starts."""

from stoix_like.config import population, resolve
from stoix_like.config.presets import Layer
from stoix_like.config.schema import RunConfig
from stoix_like.core.errors import UsageError
from stoix_like.core.system import System
from stoix_like.experiment.configuring import is_divisible
from stoix_like.runtime import cluster, cpu
from stoix_like.storage.run_directory import RunDirectory

SMALL_WIDTH = 64  # Up to here, handing an operation to other threads takes longer than it does.


def arrange(system: type[System], typed: Layer) -> None:
    """A population gets a device on each core, and a small network no threads beside its own.

    It changes JAX for good, so only a process that exists for this one run may call it.
    """
    run_dir = resolve.parse_run(system, {"run_dir": typed.get("run_dir")}).run_dir
    saved = RunDirectory.at(run_dir).read_config() if run_dir else None
    try:
        config = resolve.resolve(system, typed if saved else {"preset": "cpu", **typed}, saved)
    except UsageError:  # It is told when the back end is known, if it still holds.
        return
    if cluster.is_wanted(config.cluster) or not is_divisible(config):
        return
    members = len(population.members_of(config))
    cpu.make_devices(max(x for x in range(1, len(cpu.cores()) + 1) if members % x == 0))
    if _is_small(config):
        cpu.use_one_thread_per_device()


def _is_small(config: RunConfig) -> bool:
    network = config.network
    widths = (*network.torso, *network.action_head, *network.critic_head)
    return max(widths, default=0) <= SMALL_WIDTH and not (network.module or config.init_from)
