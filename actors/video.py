"""Films one episode of a policy, with no display."""

import io
import re
from contextlib import closing
from fractions import Fraction
from typing import cast

import numpy as np
from gymnasium.error import DependencyNotInstalled

from repertory.actors.envs.closing import closed_on_error
from repertory.actors.envs.copies import Purpose
from repertory.actors.envs.environments import Environments, Expected
from repertory.actors.envs.offscreen import prepare_offscreen
from repertory.actors.policy_state import Policy, PolicyState
from repertory.actors.settings import EnvSettings
from repertory.protos.support.errors import InputError
from repertory.protos.support.extras import missing_extra, require

# Each container's codec and pixel format.
FORMATS = {"mp4": ("h264", "yuv420p"), "webm": ("vp9", "yuv420p"), "gif": ("gif", "rgb8")}
DEFAULT_FPS = 30
MIN_SIDE = 256


class Camera:
    """An environment of its own that draws. One that cannot is refused here, at the start."""

    def __init__(
        self,
        settings: EnvSettings,
        rng: np.random.Generator,
        max_steps: int,
        expected: Expected,
        copy_index: int = 0,
    ) -> None:
        require("av")
        prepare_offscreen()
        purpose = Purpose(evaluation=True, first_copy_index=copy_index, render_mode="rgb_array")
        self.envs = Environments(settings, 1, rng, purpose, expected, max_steps)
        with closed_on_error(self):
            self.envs.reset()
            try:
                self.frame()
            except Exception as error:
                raise InputError(f"cannot film {settings.id}: {_explain(error)}") from None

    def frame(self) -> np.ndarray:
        """[H, W, 3] bytes: what the environment draws, or else its image observation."""
        picture = self.envs.render()
        if picture is None:
            if not self.envs.spec.images:
                raise InputError('it draws nothing. A factory must take render_mode="rgb_array"')
            name, image = next(iter(self.envs.spec.images.items()))
            channels = image.planes[0]
            planes = self.envs.obs[name][0, -channels:] / image.peak
            picture = np.moveaxis(planes, 0, -1) if channels == 3 else planes.max(0)
        return _as_rgb(np.asarray(picture))

    def close(self) -> None:
        self.envs.close()


class Filming:
    """One episode, a step at a time."""

    def __init__(self, camera: Camera, policy: Policy, container: str = "mp4") -> None:
        import av

        self._camera = camera
        self._policy = policy
        self._state = PolicyState(camera.envs.size)
        camera.envs.reset()
        self._file = io.BytesIO()
        self._container = av.open(self._file, "w", format=container)
        codec, pixels = FORMATS[container]
        fps = Fraction(camera.envs.fps or DEFAULT_FPS).limit_denominator(100)
        self._stream = cast("av.VideoStream", self._container.add_stream(codec, fps))
        self._stream.height, self._stream.width = camera.frame().shape[:2]
        self._stream.pix_fmt, self._stream.thread_count = pixels, 1

    def step(self) -> bytes | None:
        """Returns the file's content once the episode is over."""
        import av

        frame = av.VideoFrame.from_ndarray(self._camera.frame(), format="rgb24")
        self._container.mux(self._stream.encode(frame))
        envs = self._camera.envs
        self._state.follow(envs.step(self._state.act(self._policy, envs.obs)))
        if not envs.has_ended[0]:
            return None
        with closing(self._container):
            self._container.mux(self._stream.encode())
        return self._file.getvalue()


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError | DependencyNotInstalled) and "GL" not in str(error):
        return str(missing_extra(error))
    if re.search("GL|gl[A-Z]|glad|OSMesa", str(error)):
        return f"{error}. Where there is no display, MuJoCo needs libosmesa6 or libegl1"
    return str(error)


def _as_rgb(picture: np.ndarray) -> np.ndarray:
    """Large enough to see, and with the even sides that codecs need."""
    if picture.dtype != np.uint8:
        picture = (picture.clip(0, 1) * 255).astype(np.uint8)
    picture = np.atleast_3d(picture)
    picture = picture.repeat(3, 2) if picture.shape[2] == 1 else picture[..., :3]
    zoom = -(-MIN_SIDE // max(picture.shape[:2]))
    picture = picture.repeat(zoom, 0).repeat(zoom, 1)
    return np.pad(picture, [(0, side % 2) for side in picture.shape[:2]] + [(0, 0)], "edge")
