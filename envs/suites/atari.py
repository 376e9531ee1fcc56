"""The Arcade Learning Environment, under the protocol of Machado et al. 2018."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from stoix_like.core.environment import Camera, HostTask
from stoix_like.core.errors import require_extra
from stoix_like.core.suite import find_task

from ..adapting import refuse_unknown
from .atari_instance import Protocol, make_game
from .gymnasium import host_task
from .gymnasium_instance import GymnasiumInstance

FRAMES_PER_SECOND = 60


def make(name: str, kwargs: Mapping[str, Any]) -> HostTask:
    """Makes a game, such as `Pong` or `ms_pacman`. `kwargs` change the fields of `Protocol`."""
    for module in ("ale_py", "cv2"):
        require_extra("atari", module, f"env=atari/{name}")
    from ale_py import roms

    games = {rom.title().replace("_", ""): rom for rom in roms.get_all_rom_ids()}
    name = find_task("atari", name.removesuffix("-v5"), games)
    refuse_unknown(kwargs, [field.name for field in dataclasses.fields(Protocol)])
    protocol = Protocol(**kwargs)
    factory = functools.partial(make_game, games[name], protocol)
    task = host_task("atari", name, factory, factory(), isolate=False)

    def make_with_camera() -> tuple[GymnasiumInstance, Camera]:
        instance = GymnasiumInstance(factory)
        rate = FRAMES_PER_SECOND / protocol.frame_skip
        return instance, Camera(rate, lambda _: instance.env.render())

    spec = dataclasses.replace(
        task.spec,
        observations=dataclasses.replace(task.spec.observations, stacked=True),
        time_limit=math.ceil(protocol.max_frames / protocol.frame_skip),
        sticky_actions=protocol.sticky_actions,
    )
    return dataclasses.replace(task, spec=spec, make_with_camera=make_with_camera)
