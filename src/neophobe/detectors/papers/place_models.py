"""Three one-class models. Each maps (n, features) scaled features to (n,) non-negative anomaly scores.

They are fitted with scikit-learn or PyTorch, and score with NumPy alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from neophobe.data import Array
from neophobe.detectors.papers.dependencies import configure_torch
from neophobe.support.compute import Cores

REGULARIZATION = 1e-10  # weight of the autoencoder's L2 and sparsity penalties
TARGET_ACTIVATION = 0.05  # the mean hidden activation that the sparsity penalty favours


@dataclass(frozen=True, eq=False)
class Forest:
    """An isolation forest, with the nodes of all trees in one table. A leaf is its own child."""

    roots: Array  # (trees,) node indices
    split_features: Array  # (nodes,)
    split_thresholds: Array  # (nodes,)
    children: Array  # (nodes, 2): at or below the threshold, and above it
    path_lengths: Array  # (nodes,) of each leaf, divided by the average path length of a tree

    def __call__(self, features: Array) -> Array:
        nodes = np.tile(self.roots, (len(features), 1))
        while True:
            values = np.take_along_axis(features, self.split_features[nodes], axis=1)
            children = self.children[nodes, (values > self.split_thresholds[nodes]).astype(int)]
            if (children <= nodes).all():
                return 2 ** -self.path_lengths[nodes].mean(axis=1)
            nodes = np.maximum(children, nodes)


def fit_forest(features: Array, tree_count: int, seed: int) -> Forest:
    from sklearn.ensemble import IsolationForest

    forest = IsolationForest(n_estimators=tree_count, random_state=seed).fit(features)
    roots, tables, average_length = [0], [], _compute_average_path_length(np.array(forest.max_samples_))
    for tree in (estimator.tree_ for estimator in forest.estimators_):
        children = np.column_stack([tree.children_left, tree.children_right])
        children = roots[-1] + np.where(children < 0, np.arange(tree.node_count)[:, None], children)
        lengths = tree.compute_node_depths() - 1 + _compute_average_path_length(tree.n_node_samples)
        tables.append((np.maximum(tree.feature, 0), tree.threshold, children, lengths / average_length))
        roots.append(roots[-1] + tree.node_count)
    return Forest(np.array(roots[:-1]), *map(np.concatenate, zip(*tables, strict=True)))


def _compute_average_path_length(sample_counts: Array) -> Array:
    """Return c(n) of Liu et al.: the mean depth of an unsuccessful search in a binary tree of n samples."""
    n = np.maximum(sample_counts, 2)
    return np.where(
        sample_counts > 2, 2 * (np.log(n - 1) + np.euler_gamma) - 2 * (n - 1) / n, sample_counts - 1
    )


@dataclass(frozen=True, eq=False)
class Svm:
    """A one-class SVM with an RBF kernel."""

    support_vectors: Array  # (vectors, features)
    weights: Array  # (vectors,) dual coefficients
    gamma: float
    offset: float  # the density on the decision boundary

    def __call__(self, features: Array) -> Array:
        """The score is 1 on the decision boundary, so that the models of different places are comparable."""
        return np.log2(1 + self.offset / np.maximum(self.compute_density(features), 1e-300))

    def compute_density(self, features: Array) -> Array:
        """Return the (n,) weighted kernel sums: the decision function plus `offset`."""
        squared_norms = (features**2).sum(axis=1)[:, None] + (self.support_vectors**2).sum(axis=1)
        squared_distances = squared_norms - 2 * features @ self.support_vectors.T
        return np.exp(-self.gamma * squared_distances.astype(float)) @ self.weights


def fit_svm(features: Array, nu: float) -> Svm:
    from sklearn.svm import OneClassSVM

    gamma = 1 / max(features.shape[1] * float(features.var()), 1e-6)
    svm = OneClassSVM(nu=nu, gamma=gamma).fit(features)
    return Svm(svm.support_vectors_.astype(np.float32), svm.dual_coef_[0], gamma, float(svm.offset_[0]))


@dataclass(frozen=True, eq=False)
class Autoencoder:
    """An autoencoder with one hidden layer and sigmoid activations."""

    encoder: Array  # (hidden, features)
    encoder_bias: Array
    decoder: Array  # (features, hidden)
    decoder_bias: Array

    def __call__(self, features: Array) -> Array:
        """The score is the cosine distance to the reconstruction: one minus equation 1 of the paper."""
        hidden = _apply_sigmoid(features @ self.encoder.T + self.encoder_bias)
        reconstruction = _apply_sigmoid(hidden @ self.decoder.T + self.decoder_bias)
        norms = np.linalg.norm(features, axis=1) * np.linalg.norm(reconstruction, axis=1)
        return np.maximum(1 - (features * reconstruction).sum(axis=1) / np.maximum(norms, 1e-12), 0)


def _apply_sigmoid(values: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(values / 2)  # this form cannot overflow


def fit_autoencoder(
    features: Array, hidden_size: int, epoch_count: int, seed: int, cores: Cores
) -> Autoencoder:
    """Train a sparse autoencoder with one full-batch step per epoch, as MATLAB does, but with Adam."""
    import torch

    with configure_torch(seed, cores) as device:
        inputs, width = torch.from_numpy(features).to(device), features.shape[1]
        encoder, decoder = torch.nn.Linear(width, hidden_size), torch.nn.Linear(hidden_size, width)
        parameters = list(torch.nn.ModuleList([encoder, decoder]).to(device).parameters())
        with torch.no_grad():  # Adam would otherwise spend its few steps on reaching the mean
            decoder.bias.copy_(inputs.mean(0).logit(1e-3))
        optimizer = torch.optim.Adam(parameters, weight_decay=REGULARIZATION, fused=True)
        for _ in range(epoch_count):
            hidden = encoder(inputs).sigmoid()
            target, actual = TARGET_ACTIVATION, hidden.mean(0).clamp(1e-6, 1 - 1e-6)
            divergence = target * (target / actual).log() + (1 - target) * ((1 - target) / (1 - actual)).log()
            squared_errors = (decoder(hidden).sigmoid() - inputs).square().sum(1)
            loss = squared_errors.mean() + REGULARIZATION * divergence.sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return Autoencoder(*(parameter.detach().cpu().numpy() for parameter in parameters))


AnomalyModel = Forest | Svm | Autoencoder


@dataclass(frozen=True, eq=False)
class PlaceModel:
    """One place's model, with the min-max scaling of its training features."""

    feature_min: float
    feature_range: float
    model: AnomalyModel

    def __call__(self, features: Array) -> Array:
        return self.model((features - self.feature_min) / self.feature_range)
