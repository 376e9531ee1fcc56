"""Draws a MuJoCo model without OpenGL: each solid as its outline, from a camera that follows."""

import itertools
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

WIDTH, HEIGHT, FINER = 480, 360, 2  # It is drawn finer and scaled down, for smooth edges.
PLANE, SPHERE, CAPSULE, ELLIPSOID, CYLINDER = 0, 2, 3, 4, 5  # MuJoCo's mjtGeom. The rest are boxes.
_ANGLES = np.linspace(0, 2 * np.pi, 24, endpoint=False)
_CIRCLE = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], -1)
_CORNERS = np.array(list(itertools.product((-1, 1), repeat=3)))


class Sketch:
    """Draws the frames of one episode of a MuJoCo model, in order."""

    def __init__(self, model: Any) -> None:
        self._model, self._moving = model, model.geom_bodyid > 0
        solid = (model.geom_type > 1) & (model.geom_group < 3) & (model.geom_rgba[:, 3] > 0)
        self._solids = np.flatnonzero(solid).tolist()
        self._floors = np.flatnonzero(model.geom_type == PLANE)
        self._focus: np.ndarray | None = None

    def __call__(self, centres: np.ndarray, rotations: np.ndarray) -> np.ndarray:
        """Draws a frame [H, W, 3] from the geoms' world centres [G, 3] and rotations [G, 3, 3]."""
        centres, rotations = np.asarray(centres), np.reshape(rotations, (-1, 3, 3))
        focus = self._follow(centres)
        picture = Image.new("RGB", (FINER * WIDTH, FINER * HEIGHT), "#f4f6f8")
        pen = ImageDraw.Draw(picture)

        def on_screen(points: np.ndarray) -> np.ndarray:
            flat = (points - focus) @ self._view[:2].T * [1, -1]
            return FINER * (self._zoom * flat + [WIDTH / 2, HEIGHT / 2])

        for floor in self._floors[:1]:
            for line in self._grid(focus, centres[floor, 2]):
                pen.line(on_screen(line).ravel().tolist(), "#c3cad1", FINER)
        for geom in sorted(self._solids, key=lambda geom: centres[geom] @ self._view[2]):
            core, radius = self._shape(geom)
            points = on_screen(centres[geom] + core @ rotations[geom].T)
            rim = (points[:, None] + FINER * (self._zoom * radius + 0.5) * _CIRCLE).reshape(-1, 2)
            pen.polygon(_outline(rim), self._colour(geom), "#333", FINER)
        return np.asarray(picture.reduce(FINER))

    def _follow(self, centres: np.ndarray) -> np.ndarray:
        """The first frame sets the angle and the zoom. Then the camera trails the moving parts."""
        bodies = centres[self._moving]
        middle = (bodies.max(0) + bodies.min(0)) / 2
        if self._focus is None:
            reach = np.linalg.norm(bodies - middle, axis=1) + self._model.geom_rbound[self._moving]
            flat = np.ptp(bodies[:, 2]) < 0.02 * reach.max() and len(bodies) > 2
            tilt = np.radians(80 if flat else 15)  # What lies in a plane is seen from above.
            up, towards = [0, np.sin(tilt), np.cos(tilt)], [0, -np.cos(tilt), np.sin(tilt)]
            self._view = np.array([[1, 0, 0], up, towards])
            self._zoom = HEIGHT / (3.6 * reach.max())
            self._focus = middle
        slack = HEIGHT / self._zoom / 6
        self._focus = np.clip(self._focus, middle - slack, middle + slack)
        return self._focus

    def _grid(self, focus: np.ndarray, height: float) -> list[np.ndarray]:
        """The lines of the floor around `focus`, each as its two ends [2, 3]."""
        gap = 2.0 ** np.round(np.log2(WIDTH / self._zoom / 8))
        xs, ys = (gap * (np.round(focus[axis] / gap) + np.arange(-8, 9)) for axis in (0, 1))
        ys = ys[4:-4]
        across = [np.array([[xs[0], y, height], [xs[-1], y, height]]) for y in ys]
        return across + [np.array([[x, ys[0], height], [x, ys[-1], height]]) for x in xs]

    def _shape(self, geom: int) -> tuple[np.ndarray, float]:
        """Points in the geom's frame, and how far its surface stands out from their hull."""
        kind, size = self._model.geom_type[geom], self._model.geom_size[geom]
        if kind == SPHERE:
            return np.zeros((1, 3)), size[0]
        if kind == CAPSULE:
            return np.array([[0, 0, -size[1]], [0, 0, size[1]]]), size[0]
        if kind == CYLINDER:
            return np.array([[*size[0] * x, z] for x in _CIRCLE for z in (-size[1], size[1])]), 0
        if kind == ELLIPSOID:
            return np.vstack([np.insert(_CIRCLE, axis, 0, 1) for axis in range(3)]) * size, 0
        return _CORNERS * size, 0

    def _colour(self, geom: int) -> tuple[int, ...]:
        material = self._model.geom_matid[geom]
        colour = self._model.geom_rgba[geom] if material < 0 else self._model.mat_rgba[material]
        return tuple(int(255 * x) for x in colour[:3])


def _outline(points: np.ndarray) -> list[float]:
    """The convex hull: the farthest point in each direction."""
    between = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    farthest = (points @ np.stack([np.cos(between), np.sin(between)])).argmax(0)
    return points[farthest].ravel().tolist()
