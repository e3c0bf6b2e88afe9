"""Lets simulators draw with no display."""

import os
import sys
from ctypes.util import find_library


def prepare_offscreen() -> None:
    """Simulators choose how to draw when they are imported, so this must come first."""
    if sys.platform == "linux" and "DISPLAY" not in os.environ:
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        if "MUJOCO_GL" not in os.environ and (find_library("OSMesa") or find_library("EGL")):
            os.environ["MUJOCO_GL"] = "osmesa" if find_library("OSMesa") else "egl"
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
