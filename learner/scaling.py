"""Brings observations to a size that networks learn well from."""

from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from repertory.learner.networks.layers import Observation
from repertory.learner.settings import AlgorithmSettings
from repertory.learner.sources.source import upload
from repertory.protos.data import Arrays
from repertory.protos.spec import Layout, Leaf
from repertory.protos.support.errors import warn_once

MAX_DEVIATIONS = 10.0
# An element that hardly moves must not have its rounding errors blown up to unit size.
MIN_DEVIATION, MIN_RELATIVE_DEVIATION = 1e-6, 1e-4
# A rare value this many times the size of the others is an outlier, and sets no scale.
OUTLIER_RATIO = 100.0
# Of an observation's values in a survey, fewer than this share are rare.
RARE_SHARE = 0.02
# An outlier is in the survey, or known only by its size.
_SEEN, _UNSEEN = 1, 2


class ObservationScaler(nn.Module):
    """Standardises the real elements of a layout's vector, and scales its images.

    A rare contact force is many deviations when it comes, and drowns the other inputs. With
    `sparse`, the deviation is taken over the share of transitions in which an element is not 0.
    """

    count: Tensor
    mean: Tensor
    variance: Tensor
    gain: Tensor
    shift: Tensor
    is_real: Tensor
    nonzero_share: Tensor | None

    def __init__(
        self,
        layout: Layout,
        normalize: bool,
        sparse: bool = False,
        center: bool = False,
        stretch: bool = True,
    ) -> None:
        super().__init__()
        is_real = [leaf.kind == "real" for leaf in layout.vector_leaves for _ in range(leaf.width)]
        self._layout, self._vector = layout, layout.vector
        self._normalize = normalize and any(is_real)
        self._outlier: Tensor | None = None  # its kind or 0, its column, and its value
        self.images = nn.ModuleDict(
            {
                name: _ImageScaler(
                    leaf, layout.shapes[name][0], normalize and stretch, normalize and center
                )
                for name, leaf in layout.images.items()
            }
        )
        width = len(is_real) * layout.frame_stack
        mask = torch.tensor(is_real * layout.frame_stack, dtype=torch.bool)
        self.register_buffer("is_real", mask, persistent=False)
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("variance", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("gain", torch.ones(width))
        self.register_buffer("nonzero_share", torch.zeros_like(self.mean) if sparse else None)

    @classmethod
    def for_settings(cls, layout: Layout, settings: AlgorithmSettings) -> Self:
        images = settings.center_images, settings.stretch_images
        return cls(layout, settings.normalize_obs, settings.sparse_obs, *images)

    def forward(self, obs: Observation) -> Observation:
        scaled = {name: scale(obs[name]) for name, scale in self.images.items()}
        if self._normalize:
            standard = (obs[self._vector] - self.shift).mul_(self.gain)
            scaled[self._vector] = standard.clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        return obs | scaled

    def observe(self, obs: Observation, count: int, peaks: Arrays | None = None) -> None:
        """Adds observations [N, ...] to the statistics, as a sample of `count` of them. `peaks`
        has each element's largest magnitude in transitions that the sample may have missed."""
        for name, scaler in self.images.items():
            assert isinstance(scaler, _ImageScaler)
            scaler.observe(obs[name], count)
        if not self._normalize:
            return
        values = self._without_outliers(obs[self._vector].double())
        if peaks:
            self._note_unseen_outliers(values, upload(peaks[self._vector], values.device).double())
        mean = values.mean(0)
        variance = (values - mean).square_().mean(0)
        self.count += count
        share, delta = count / self.count, mean - self.mean
        self.variance.lerp_(variance, share).add_(delta.square() * share * (1 - share))
        self.mean += share * delta
        self.shift.copy_(self.mean * self.is_real)
        gain = 1 / self._deviation()
        if self.nonzero_share is not None:
            self.nonzero_share.lerp_((values != 0).double().mean(0), share)
            # What has always been 0 has no known size yet, and is left as it comes.
            gain = torch.where(self.nonzero_share > 0, gain * self.nonzero_share.sqrt(), 1)
        self.gain.copy_(torch.where(self.is_real, gain, 1))

    def tensors(self) -> dict[str, Tensor]:
        return dict(self.state_dict())

    def _deviation(self) -> Tensor:
        floor = MIN_DEVIATION + MIN_RELATIVE_DEVIATION * self.mean.abs()
        return self.variance.sqrt().maximum(floor)

    def _without_outliers(self, values: Tensor) -> Tensor:
        """[N, D], with the median in place of each."""
        known = self._deviation()
        is_suspect = ((values - self.mean).abs().amax(0) > OUTLIER_RATIO * known) & self.is_real
        # A CPU sorts the suspects alone. On a GPU, the host would have to wait to learn which.
        is_sorted = is_suspect.nonzero()[:, 0] if values.is_cpu else slice(None)
        columns = torch.arange(len(known), device=known.device)[is_sorted]
        if not len(columns):
            return values
        suspects = values[:, columns]
        median = suspects.median(0).values
        distances = (suspects - median).abs()
        is_far = distances > OUTLIER_RATIO * _usual(distances).maximum(known[columns])
        is_outlier = is_far & (is_far.double().mean(0) < RARE_SHARE) & is_suspect[columns]
        self._note_outlier(_SEEN, is_outlier, columns.expand_as(suspects), suspects)
        values[:, columns] = torch.where(is_outlier, median, suspects)
        return values

    def _note_unseen_outliers(self, values: Tensor, peaks: Tensor) -> None:
        # A sample says too little of the size of an element that is mostly 0.
        is_dense = (values != 0).double().mean(0) > 0.5
        is_far = is_dense & (peaks > OUTLIER_RATIO * values.abs().amax(0))
        self._note_outlier(_UNSEEN, is_far, torch.arange(len(peaks), device=peaks.device), peaks)

    def _note_outlier(self, kind: int, is_outlier: Tensor, columns: Tensor, values: Tensor) -> None:
        """Keeps the first on the device, for `name_outlier`."""
        kinds = is_outlier.flatten().double() * kind
        notes = torch.stack([kinds, columns.flatten().double(), values.flatten()], 1)
        note, earlier = notes.index_select(0, kinds.argmax()[None])[0], self._outlier
        self._outlier = note if earlier is None else torch.where(earlier[0] > 0, earlier, note)

    def name_outlier(self) -> None:
        """Warns of the first one since the last call, if there was one. Waits for the device."""
        note, self._outlier = self._outlier, None
        kind, column, value = (0, 0, 0) if note is None else note.tolist()
        if kind:
            warn_once(
                f"{self._name(int(column))} has an outlier, {'of size ' * (kind == _UNSEEN)}"
                f"{value:g}, which is left out of the observation's statistics",
                topic="observation outlier",
            )

    def _name(self, column: int) -> str:
        column %= len(self.mean) // self._layout.frame_stack
        for leaf in self._layout.vector_leaves:
            if column < leaf.width:
                break
            column -= leaf.width
        return leaf.name + "".join(f"[{i}]" for i in np.unravel_index(column, leaf.shape))


def _usual(distances: Tensor) -> Tensor:
    """[N, D] → [D]: the 90th percentile of those above 0, or NaN. Most values of a sparse element
    are the median itself, and say nothing of its size."""
    is_counted = distances > 0
    ranks = (0.9 * (is_counted.sum(0, keepdim=True) - 1).clamp(min=0).double()).long()
    return distances.where(is_counted, torch.nan).sort(0).values.gather(0, ranks)[0]


class _ImageScaler(nn.Module):
    """Divides each channel by the space's bound, or with `stretch` by its highest usual value.

    A board whose bytes are codes from 0 to 10 would be all but black when divided by 255. With
    `center`, each channel's mean is taken off first, or a bright background would drown a detail.
    """

    peak: Tensor
    mean: Tensor
    count: Tensor

    def __init__(self, leaf: Leaf, channels: int, stretch: bool, center: bool) -> None:
        super().__init__()
        self._bound = leaf.peak
        self._floor = 1.0 if leaf.dtype == "uint8" else leaf.peak / 255
        self._is_fitted = stretch and leaf.is_fitted and self._bound > self._floor
        self._is_centered = center
        if self._is_fitted:  # 0 until the first survey.
            self.register_buffer("peak", torch.zeros(channels, 1, 1))
        if self._is_centered:
            self.register_buffer("mean", torch.zeros(channels, 1, 1))
            self.register_buffer("count", torch.zeros((), dtype=torch.float64))

    def forward(self, images: Tensor) -> Tensor:
        if self._is_centered:
            images = images - self.mean
        if not self._is_fitted:
            return images / self._bound
        gain = 1 / torch.where(self.peak > 0, self.peak, self._bound)
        return (images * gain).clamp_(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def observe(self, images: Tensor, count: int) -> None:
        if self._is_fitted:
            peaks = (images.abs() if images.is_floating_point() else images).amax((2, 3)).float()
            usual = peaks.sort(0).values[int((1 - RARE_SHARE) * len(peaks))]
            self.peak.clamp_(min=usual.clamp(min=self._floor)[:, None, None])
        if self._is_centered:
            # The median over images, so that one blown-up frame moves nothing.
            means = images.mean((2, 3), dtype=torch.float32).median(0).values
            self.count += count
            self.mean.lerp_(means[:, None, None], (count / self.count).float())
