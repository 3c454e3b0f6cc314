"""Repeats what VecNormalize, VecFrameStack and VecTransposeImage did in training."""

import numpy as np

from policyfuzz_services.agent.bundle import Bundle
from policyfuzz_services.domain.batches import Array
from policyfuzz_services.domain.spaces import TensorSpec


class Preprocessor:
    """Normalises, stacks and transposes one observation tensor of a batch of episodes."""

    def __init__(self, spec: TensorSpec, bundle: Bundle, network_shape: tuple[object, ...]) -> None:
        """Prepares the steps for the environment's tensor `spec`.

        `network_shape` is the shape that the network takes. An axis that is not an integer may have
        any size.
        """
        self.name = spec.name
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
        self._transposed = is_image and not _shape_matches(self.shape, network_shape)
        if self._transposed:
            self.shape = (self.shape[2], *self.shape[:2])
        # The statistics' shape tells whether VecNormalize was inside or outside VecFrameStack.
        self.statistics_shape = None if self._mean is None else self._mean.shape
        self._normalises_first = self.statistics_shape == spec.shape
        self.statistics_fit = self.statistics_shape in (None, spec.shape, self.shape)
        self.fits = _shape_matches(self.shape, network_shape)

    def __call__(self, rows: Array, batch: Array, episodes: int) -> Array:
        """Returns the network's input for the observations of `rows`, out of `episodes` in all.

        Each call adds one frame to the frame stack of those episodes.
        """
        if self._normalises_first:
            batch = self._normalise(batch)
        if self._frames > 1:
            if self._history is None:
                self._history = np.zeros((self._frames, episodes, *batch.shape[1:]), batch.dtype)
            frames = self._history[:, rows] = np.concatenate([self._history[1:, rows], batch[None]])
            batch = np.concatenate(frames, axis=self._axis + 1)
        if self._transposed:
            batch = batch.transpose(0, 3, 1, 2)
        return batch if self._normalises_first or self._mean is None else self._normalise(batch)

    def _normalise(self, batch: Array) -> Array:
        """Standardises and clips a batch with the frozen VecNormalize statistics."""
        if not self._normalisation:
            return batch
        clip = self._normalisation.clip
        return np.asarray(np.clip((batch - self._mean) / self._deviation, -clip, clip), np.float32)


def count_stacked_frames(frame: tuple[int, ...], stack: tuple[object, ...]) -> int | None:
    """Returns how many frames of the shape `frame` make up the shape `stack`, or else None."""
    layouts = [frame, (frame[2], *frame[:2])] if len(frame) == 3 else [frame]
    for shape in (layout for layout in layouts if layout and len(layout) == len(stack)):
        for axis in {0, len(shape) - 1} if len(shape) == 3 else {len(shape) - 1}:
            if isinstance(size := stack[axis], int) and size >= shape[axis] > 0:
                frames = size // shape[axis]
                if _shape_matches((*shape[:axis], shape[axis] * frames, *shape[axis + 1 :]), stack):
                    return frames
    return None


def _shape_matches(shape: tuple[int, ...], expected: tuple[object, ...]) -> bool:
    """Whether a shape equals `expected`, whose non-integer axes may have any size."""
    return len(shape) == len(expected) and all(
        size == wanted or not isinstance(wanted, int)
        for size, wanted in zip(shape, expected, strict=True)
    )
