"""An ensemble of small neural networks that learn labels from 0 to 1.

scikit-learn's networks take no such labels, and cannot switch inputs off, which matters where few
of many coordinates count. These train in a fraction of a second, all members in one product.
"""

import numpy as np
from scipy.special import expit

from policyfuzz_services.domain.batches import Array

_MEMBERS, _HIDDEN_UNITS, _BATCH_SIZE = 4, 32, 128
_MIN_STEPS, _MAX_STEPS, _ROWS_PER_STEP = 200, 700, 8
_LEARNING_RATE, _MOMENTUM_DECAY, _VARIANCE_DECAY = 0.03, 0.9, 0.99
_WEIGHT_DECAY, _GROUP_LASSO = 0.3, 1.0


class Ensemble:
    """Networks with one hidden layer, trained by Adam on the cross-entropy with soft labels.

    A group lasso on each feature's weights drives those of a useless feature to zero.
    """

    def __init__(self, features: Array, labels: Array, rng: np.random.Generator) -> None:
        """Trains the networks. `labels` has a column for each output, and is above 0 somewhere."""
        inputs, outputs = features.shape[1], labels.shape[1]
        mean = labels.mean(axis=0).clip(1e-4, 0.9)
        initial = [
            rng.normal(0, 0.7 / inputs**0.5, (_MEMBERS, inputs, _HIDDEN_UNITS)),
            np.zeros((_MEMBERS, 1, _HIDDEN_UNITS)),
            rng.normal(0, 0.3 / _HIDDEN_UNITS**0.5, (_MEMBERS, _HIDDEN_UNITS, outputs)),
            np.tile(np.log(mean / (1 - mean)), (_MEMBERS, 1, 1)),
        ]
        self._parameters = [parameter.astype(np.float32) for parameter in initial]
        self._train(features, labels.astype(np.float32), rng)

    def predict(self, features: Array) -> Array:
        """Returns the predicted labels, in the shape (members, rows, outputs)."""
        return self._forward(features)[1]

    def _forward(self, features: Array) -> tuple[Array, Array]:
        """Returns the hidden units' activations and the outputs of each member."""
        first, first_bias, second, second_bias = self._parameters
        hidden = features @ first
        hidden += first_bias
        np.maximum(hidden, 0, out=hidden)
        return hidden, expit(hidden @ second + second_bias)

    def _train(self, features: Array, labels: Array, rng: np.random.Generator) -> None:
        """Runs Adam on batches in which the few rows with high labels make up about half."""
        steps = int(np.clip(len(labels) // _ROWS_PER_STEP, _MIN_STEPS, _MAX_STEPS))
        chances = labels.max(axis=1).astype(np.float64)
        chances = (chances / chances.sum() + 1 / len(labels)) / 2
        # These undo the uneven chances, so that the loss is the sum over all rows.
        row_weights = (1 / (_BATCH_SIZE * chances)).astype(np.float32)[:, None]
        means = [np.zeros_like(parameter) for parameter in self._parameters]
        variances = [np.zeros_like(parameter) for parameter in self._parameters]
        batches = rng.choice(len(labels), (steps, _MEMBERS, _BATCH_SIZE), p=chances)
        for step, rows in enumerate(batches, 1):
            gradients = self._gradients(features[rows], labels[rows], row_weights[rows])
            correction = (1 - _VARIANCE_DECAY**step) ** 0.5 / (1 - _MOMENTUM_DECAY**step)
            rate = _LEARNING_RATE * (1 - (step - 1) / steps) * correction
            for parameter, gradient, mean, variance in zip(
                self._parameters, gradients, means, variances, strict=True
            ):
                mean += (1 - _MOMENTUM_DECAY) * (gradient - mean)
                variance += (1 - _VARIANCE_DECAY) * (gradient**2 - variance)
                parameter -= rate * mean / (np.sqrt(variance) + 1e-6)

    def _gradients(self, features: Array, labels: Array, row_weights: Array) -> list[Array]:
        """Returns the gradient of the penalised loss for each parameter."""
        first, _, second, _ = self._parameters
        hidden, outputs = self._forward(features)
        errors = (outputs - labels) * row_weights
        hidden_errors = (errors @ second.mT) * (hidden > 0)
        norms = np.sqrt(np.sum(first**2, axis=2, keepdims=True)) + 1e-3
        return [
            features.mT @ hidden_errors + (_WEIGHT_DECAY + _GROUP_LASSO / norms) * first,
            hidden_errors.sum(axis=1, keepdims=True),
            hidden.mT @ errors + _WEIGHT_DECAY * second,
            errors.sum(axis=1, keepdims=True),
        ]
