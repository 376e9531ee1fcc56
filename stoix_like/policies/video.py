"""Writes an episode as a GIF, an MP4 or an HTML page, without needing a display."""

import io
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import numpy as np
from etils.epath import Path
from PIL import Image, ImageDraw, ImageFont

from stoix_like.core.environment import Camera
from stoix_like.core.errors import UsageError, require_extra
from stoix_like.core.types import Observation
from stoix_like.runtime.evaluator import Frame
from stoix_like.storage import files

MAX_FRAMES, MAX_RATE = 2000, 50  # Browsers slow down a GIF with more frames a second.
SIGNATURE = "Written by stoix-like evaluate"  # In every video, so that the next may replace it.
SIDE, CAPTION = 400, 28  # In pixels.
_DEFAULT_RATE = 10  # Steps a second, for a task without a camera.
_COLOURS = np.array(
    [[86, 180, 233], [240, 228, 66], [230, 159, 0], [0, 158, 115], [213, 94, 0], [204, 121, 167]]
).astype(np.uint8)


def destination(text: str, overwrite: bool = False) -> Path:
    """The path that `video=` names, checked for its format and folder before anything is played."""
    path = files.path_of(text)
    if path.suffix.lower() not in (".gif", ".mp4", ".html"):
        raise UsageError(f"video={text} must end in .gif, .mp4 or .html.")
    if path.suffix.lower() == ".mp4":
        require_extra("video", "av", f"video={text}")
    with files.reraise_as(f"video={text} cannot be written", UsageError):
        files.make_folder(path.parent)
        if path.exists() and not (overwrite or SIGNATURE.encode() in path.read_bytes()):
            raise UsageError(
                f"video={text} exists, and is not marked as an evaluation's. Choose another name,"
                " or add overwrite=true."
            )
    return path


def write(path: Path, camera: Camera | None, scenes: Iterator[Frame]) -> None:
    """Writes an episode to `path`. A task without a camera is shown as the agent observes it."""
    rate, kind = camera.steps_per_second if camera else _DEFAULT_RATE, path.suffix.lower()
    if kind == ".html":
        if not (camera and camera.page):
            raise UsageError(f"video={path}: only Brax has a viewer. Use .gif or .mp4.")
        states = [scene.state for scene in itertools.islice(scenes, MAX_FRAMES)]
        files.write_atomic(path, f"{camera.page(states)}\n<!-- {SIGNATURE} -->\n")
        return
    stride = math.ceil(rate / MAX_RATE)
    shown = itertools.islice(enumerate(scenes), 0, MAX_FRAMES * stride, stride)
    frames = (
        _captioned(camera.draw(x.state) if camera else _draw_observation(x.obs), step, x.score)
        for step, x in shown
    )
    files.write_atomic(path, (_gif if kind == ".gif" else _mp4)(frames, rate / stride))


def _gif(frames: Iterable[Image.Image], rate: float) -> bytes:
    first, *rest = (frame.quantize(128, Image.Quantize.FASTOCTREE) for frame in frames)
    durations = [10 * round(100 / rate)] * len(rest) + [1000]  # The end stays for a second.
    timing = durations if rest else durations[0]
    file = io.BytesIO()
    options = {"duration": timing, "loop": 0, "comment": SIGNATURE}
    first.save(file, "GIF", save_all=True, append_images=rest, **options)
    return file.getvalue()


def _mp4(frames: Iterable[Image.Image], rate: float) -> bytes:
    import av

    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        container.metadata["comment"] = SIGNATURE
        stream = container.add_stream("h264", Fraction(rate).limit_denominator(1000))
        for number, frame in enumerate(frames):
            if not number:
                stream.width, stream.height = (side + side % 2 for side in frame.size)
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def _captioned(pixels: np.ndarray, step: int, score: float) -> Image.Image:
    """Enlarges pixels [H, W, 3], and writes the step and the return above them."""
    picture = Image.fromarray(pixels)
    zoom = max(SIDE // max(picture.size), 1)
    size = (zoom * picture.width, zoom * picture.height)
    picture = picture.resize(size, Image.Resampling.NEAREST)
    frame = Image.new("RGB", (max(picture.width, SIDE // 2), picture.height + CAPTION), "#222")
    frame.paste(picture, ((frame.width - picture.width) // 2, CAPTION))
    text = f"step {step}    return {score:,.1f}"
    ImageDraw.Draw(frame).text((8, 5), text, "white", ImageFont.load_default(15))
    return frame


def _draw_observation(obs: Observation) -> np.ndarray:
    """Draws an image as it is, a grid with a colour for each channel, and anything else as bars."""
    view = np.asarray(obs.images[0] if obs.images else obs.agent_view, np.float32)
    if view.ndim == 3 and view.shape[0] < view.shape[2] / 2:
        view = np.moveaxis(view, 0, -1)
    if view.ndim not in (2, 3):
        categories = () if obs.categories is None else obs.categories
        return _bars(np.concatenate([view.ravel(), categories]))
    view = np.atleast_3d(view)
    if obs.images and view.shape[2] == 3 and obs.images[0].dtype == np.uint8:
        return view.astype(np.uint8)
    strength = np.abs(view) / (np.abs(view).max((0, 1)) + 1e-9)
    colours = _COLOURS[np.arange(view.shape[2]) % len(_COLOURS)]
    return (colours[strength.argmax(-1)] * strength.max(-1, keepdims=True)).astype(np.uint8)


def _bars(values: np.ndarray) -> np.ndarray:
    """Draws values [N] as bars on an arcsinh scale, so that both small and large ones show."""
    heights = np.clip(np.arcsinh(4 * values[: SIDE // 2]) / 6, -1, 1)
    columns = np.arange(SIDE) * len(heights) / SIDE
    height, level = heights[columns.astype(int)], np.linspace(1, -1, SIDE // 2)[:, None]
    filled = (np.abs(level) <= np.abs(height)) & (level * height >= 0) & (columns % 1 < 0.8)
    return np.where((filled | (np.abs(level) < 0.01))[..., None], _COLOURS[0], np.uint8(255))
