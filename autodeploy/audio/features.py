"""Log-mel features, computed on the engine's device for several windows at once."""

import asyncio
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from autodeploy.frontend.speech import Spectrum

_BATCH = 8  # few, so that the encoder starts on these while the next are copied
_TOP_HZ = 8000.0
_KNEE_HZ, _KNEE_MELS, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27  # Slaney's scale is linear up to the knee


class Features:
    def __init__(self, spectrum: Spectrum, device: torch.device) -> None:
        self._spectrum, self._device = spectrum, device
        self._filters = torch.from_numpy(_mel_filters(spectrum)).to(device, torch.float32)
        self._taper = torch.hann_window(spectrum.fft_size, device=device)

    @torch.inference_mode()
    def compute(self, windows: Sequence[np.ndarray]) -> Tensor:
        """(windows, bins, frames). A short window is padded with silence."""
        spectrum, pinned = self._spectrum, self._device.type == "cuda"
        host = torch.empty(len(windows), spectrum.window, dtype=torch.float32, pin_memory=pinned)
        for line, samples in zip(host.numpy(), windows, strict=True):
            line[: len(samples)], line[len(samples) :] = samples, 0
        waves = host.to(self._device, non_blocking=True)
        transform = torch.stft(waves, spectrum.fft_size, spectrum.hop, window=self._taper, return_complex=True)
        levels = (self._filters @ transform[..., :-1].abs().square_().contiguous()).clamp_(min=1e-10).log10_()
        return levels.clamp_(min=levels.amax((1, 2), keepdim=True) - 8).add_(4).div_(4)


class Batcher:
    """Computes together the windows that one turn of an event loop asks for."""

    def __init__(self, features: Features) -> None:
        self._features = features
        self._waiting: list[tuple[np.ndarray, asyncio.Future[Tensor]]] = []

    async def of(self, samples: np.ndarray) -> Tensor:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._serve, loop)
        self._waiting.append((samples, future := loop.create_future()))
        return await future

    def _serve(self, loop: asyncio.AbstractEventLoop) -> None:
        batch, self._waiting = [one for one in self._waiting[:_BATCH] if not one[1].done()], self._waiting[_BATCH:]
        try:
            for index, features in enumerate(
                self._features.compute([samples for samples, _ in batch]) if batch else ()
            ):
                batch[index][1].set_result(features)
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        if self._waiting:
            loop.call_soon(self._serve, loop)


def _mel_filters(spectrum: Spectrum) -> np.ndarray:
    """(bins, frequencies): triangles of equal area."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_TOP_HZ / _KNEE_HZ) / _LOG_STEP, spectrum.num_bins + 2)
    edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    low, peak, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    hertz = np.linspace(0, spectrum.sample_rate // 2, spectrum.fft_size // 2 + 1)
    return np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0) * 2 / (high - low)
