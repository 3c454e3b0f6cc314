"""What Stable-Baselines3's vector wrappers did to observations in training, in either order."""

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import TensorSpec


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
        # The statistics' shape tells whether VecNormalize was inside or outside VecFrameStack.
        self.statistics_shape = None if self._mean is None else self._mean.shape
        self._normalises_first = self.statistics_shape == spec.shape
        self.statistics_fit = self.statistics_shape in (None, spec.shape, self.shape)
        self.fits = _fits(self.shape, due)

    def __call__(self, rows: Array, batch: Array, episodes: int) -> Array:
        if self._normalises_first:
            batch = self._normalised(batch)
        if self._frames > 1:
            if self._history is None:
                shape = (self._frames, episodes, *self._frame_shape)
                self._history = np.zeros(shape, dtype=batch.dtype)
            frames = self._history[:, rows] = np.concatenate([self._history[1:, rows], batch[None]])
            batch = np.concatenate(frames, axis=self._axis + 1)
        if self._transposed:
            batch = batch.transpose(0, 3, 1, 2)
        return batch if self._normalises_first or self._mean is None else self._normalised(batch)

    def _normalised(self, batch: Array) -> Array:
        if not self._normalisation:
            return batch
        clip = self._normalisation.clip
        return np.asarray(np.clip((batch - self._mean) / self._deviation, -clip, clip), np.float32)


def stacked_frames(frame: tuple[int, ...], due: tuple[object, ...]) -> int | None:
    """Returns how many frames make up the shape `due`, if a stack of them does."""
    layouts = [frame, (frame[2], *frame[:2])] if len(frame) == 3 else [frame]
    for shape in (layout for layout in layouts if layout and len(layout) == len(due)):
        for axis in {0, len(shape) - 1} if len(shape) == 3 else {len(shape) - 1}:
            if isinstance(size := due[axis], int) and size >= shape[axis] > 0:
                frames = size // shape[axis]
                if _fits((*shape[:axis], shape[axis] * frames, *shape[axis + 1 :]), due):
                    return frames
    return None


def _fits(shape: tuple[int, ...], due: tuple[object, ...]) -> bool:
    return len(shape) == len(due) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, due, strict=True)
    )
