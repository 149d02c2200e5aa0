"""The environment's own images of the replayed episode, compressed to a bounded size."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.envs.vector_env import VectorEnv

SIDES = (400, 200, 100, 50)  # pixels: the frames get the first size at which they fit in `MAX_CHARACTERS`
MAX_CHARACTERS = 1_500_000


def record_frames(vector_env: VectorEnv, generator: torch.Generator, actions: Tensor) -> list[str]:
    """Repeat an episode's `actions` `[T, 1, A, size]`. Return its T + 1 frames as data URIs, or none."""
    vector_env.reset(1, generator)
    if (frame := vector_env.env.render_frame()) is None:
        return []
    images = [_create_image(frame)]
    for action in actions:
        vector_env.step(action)
        frame = vector_env.env.render_frame()
        images.append(images[-1] if frame is None else _create_image(frame))
    for side in SIDES:
        frames = [_encode_image(image, side) for image in images]
        if sum(map(len, frames)) <= MAX_CHARACTERS:
            break
    return frames


def _create_image(frame: np.ndarray) -> Image.Image:
    image = Image.fromarray(frame).copy()  # an environment may reuse its buffer
    image.thumbnail((SIDES[0], SIDES[0]))
    return image


def _encode_image(image: Image.Image, side: int) -> str:
    buffer, image = io.BytesIO(), image.copy()
    image.thumbnail((side, side))
    image.save(buffer, "webp", quality=75, method=1)
    return "data:image/webp;base64," + base64.b64encode(buffer.getvalue()).decode()
