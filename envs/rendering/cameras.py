"""How each suite's tasks are drawn for a video. None needs a display or OpenGL."""

import os
import warnings
from typing import Any

import jax
import numpy as np

from stoix_like.core.environment import Camera

from .sketch import HEIGHT, WIDTH, Sketch

_GRID_RATE = 10  # Steps a second, for tasks that have no time of their own.
_PUZZLE_RATE = 4

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
for _driver in ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
    os.environ.setdefault(_driver, "dummy")


def gymnasium_camera(env: Any) -> Camera | None:
    """Draws a Gymnasium task by its own `render`, or returns None if it gives no pixels.

    A MuJoCo task is drawn as a `Sketch` instead, unless `MUJOCO_GL` names an OpenGL back end.
    """
    inner, rate = env.unwrapped, env.metadata.get("render_fps") or _GRID_RATE
    if hasattr(inner, "mujoco_renderer") and "MUJOCO_GL" not in os.environ:
        sketch = Sketch(inner.model)
        return Camera(rate, lambda _: sketch(inner.data.geom_xpos, inner.data.geom_xmat))
    return Camera(rate, lambda _: env.render()) if env.render_mode == "rgb_array" else None


def dmc_camera(env: Any, repeat: int) -> Camera:
    """Draws a Control Suite task as a `Sketch`, or with the OpenGL that `MUJOCO_GL` names."""
    physics, rate = env.physics, 1 / (repeat * env.control_timestep())
    if "MUJOCO_GL" in os.environ:
        return Camera(rate, lambda _: physics.render(HEIGHT, WIDTH, camera_id=0))
    sketch = Sketch(physics.model.ptr)
    return Camera(rate, lambda _: sketch(physics.data.geom_xpos, physics.data.geom_xmat))


def gymnax_camera(env: Any, params: Any) -> Camera | None:
    """Draws classic control with Gymnasium, and other gymnax tasks by their own `render`.

    A grid gets None, as it is best shown as the agent observes it.
    """
    import gymnasium
    from gymnax.visualize import vis_gym

    if env.name in vis_gym.SUPPORTED_GYM_ENVS:
        twin: Any = gymnasium.make(env.name, render_mode="rgb_array").unwrapped
        vis_gym.set_gym_params(twin, env.name, params)

        def draw(state: Any) -> np.ndarray:
            twin.state = vis_gym.get_gym_state(state, env.name)
            twin.last_u = getattr(state, "last_u", 0)
            return twin.render()

        return Camera(twin.metadata["render_fps"], draw)
    if hasattr(env, "render") and len(env.observation_space(params).shape) < 2:
        return Camera(_GRID_RATE, lambda state: _pixels(env.render(state, params)[0]))
    return None


def brax_camera(env: Any, repeat: int) -> Camera:
    """Draws a Brax task as a `Sketch`, or in Brax's HTML viewer. `repeat` is the action repeat."""
    from brax.io import html
    from scipy.spatial.transform import Rotation

    model = env.sys.mj_model
    sketch, body = Sketch(model), model.geom_bodyid

    def draw(state: Any) -> np.ndarray:
        links = state.pipeline_state.x  # Brax's links are MuJoCo's bodies, less the world.
        turn = Rotation.from_quat(np.vstack([[1, 0, 0, 0], links.rot])[body], scalar_first=True)
        centres = np.vstack([[0, 0, 0], links.pos])[body] + turn.apply(model.geom_pos)
        own = Rotation.from_quat(model.geom_quat, scalar_first=True)
        return sketch(centres, (turn * own).as_matrix())

    def page(states: list[Any]) -> str:
        timed = env.sys.tree_replace({"opt.timestep": repeat * env.dt})
        return html.render(timed, [x.pipeline_state for x in states], height="100vh", colab=False)

    return Camera(1 / float(repeat * env.dt), draw, page)


def jumanji_camera(env: Any) -> Camera | None:
    """Draws a Jumanji task with its own viewer, which is made to give pixels and open no window."""
    import matplotlib
    from jumanji.viewer import MatplotlibViewer

    viewer = next((x for x in vars(env).values() if isinstance(x, MatplotlibViewer)), None)
    if viewer is None:
        return None
    matplotlib.use("agg")
    shown: list[np.ndarray] = []
    viewer.figure_size = (5, 5 * viewer.figure_size[1] / viewer.figure_size[0])
    vars(viewer)["_display"] = lambda figure: shown.append(_pixels(figure))

    def draw(state: Any) -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # It cannot `show`.
            env.render(jax.device_put(state))  # Some viewers need JAX's own arrays.
        return shown.pop()

    return Camera(_PUZZLE_RATE, draw)


def _pixels(figure: Any) -> np.ndarray:
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    (canvas := FigureCanvasAgg(figure)).draw()
    pyplot.close(figure)
    return np.array(canvas.buffer_rgba())[..., :3]
