"""What Stable-Baselines3's vector wrappers did to observations in training, in their order."""

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.core.batches import Array
from policyfuzz_services.core.spaces import TensorSpec


class Preprocessor:
    """Normalises, stacks and transposes one observation tensor of a batch of episodes."""

    def __init__(self, spec: TensorSpec, bundle: Bundle, due: tuple[object, ...]) -> None:
        """`due` is the shape that the network takes; anything but an integer in it is free."""
        self.name = spec.name
        self._frame_shape = spec.shape
        self._frames = bundle.description.frame_stack
        self._history: Array | None = None
        self._normalisation = bundle.description.normalisation
        self._mean = bundle.arrays.get(f"mean/{spec.name}")
        if self._normalisation and self._mean is not None:
            variance = bundle.arrays[f"variance/{spec.name}"]
            self._deviation = np.sqrt(variance + self._normalisation.epsilon)

        is_image = spec.dtype == "uint8" and len(spec.shape) == 3
        self._axis = 0 if is_image and np.argmin(spec.shape) == 0 else len(spec.shape) - 1
        self.shape = tuple(
            size * self._frames if axis == self._axis else size
            for axis, size in enumerate(spec.shape)
        )
        self._transposed = is_image and not _fits(self.shape, due)
        if self._transposed:
            self.shape = (self.shape[2], *self.shape[:2])
        self.fits = _fits(self.shape, due) and (
            self._mean is None or self._mean.shape == spec.shape
        )

    def __call__(self, rows: Array, batch: Array, episodes: int) -> Array:
        if self._normalisation and self._mean is not None:
            clip = self._normalisation.clip
            batch = np.clip((batch - self._mean) / self._deviation, -clip, clip).astype(np.float32)
        if self._frames > 1:
            if self._history is None:
                shape = (self._frames, episodes, *self._frame_shape)
                self._history = np.zeros(shape, dtype=batch.dtype)
            frames = self._history[:, rows] = np.concatenate([self._history[1:, rows], batch[None]])
            batch = np.concatenate(frames, axis=self._axis + 1)
        return batch.transpose(0, 3, 1, 2) if self._transposed else batch


def _fits(shape: tuple[int, ...], due: tuple[object, ...]) -> bool:
    return len(shape) == len(due) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, due, strict=True)
    )
