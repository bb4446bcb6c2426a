"""Clusters the network's activations, and labels each cluster by the injected faults in it."""

from collections.abc import Sequence

import numpy as np
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances_argmin

from steadfuse.enums import LEARNED_FAULTS
from steadfuse.recording import Floats
from steadfuse_cloud.explanation.faithfulness import FaithfulnessTrial

MAX_CLUSTERS = 9
MIN_CLUSTER_SIZE = 4
RESTART_COUNT = 8


class ActivationClusters:
    """Each detected trial gives two points: the activations of its faulty sensor and of a healthy one."""

    def __init__(self, trials: Sequence[FaithfulnessTrial], rng: np.random.Generator) -> None:
        points = []
        fault_codes = []
        for sensor, kind, attribution in trials:
            if attribution:
                activations = attribution.probe_result.activations
                healthy_sensors = [other for other in rng.permutation(len(activations)) if other != sensor][:1]
                points += [activations[index] for index in (sensor, *healthy_sensors)]
                fault_codes += [kind.code, *(0 for _ in healthy_sensors)]
        self.points = np.array(points, float)
        self.fault_codes = np.array(fault_codes)
        cluster_count = min(MAX_CLUSTERS, max(len(np.unique(self.points, axis=0)) // MIN_CLUSTER_SIZE, 1))
        k_means = KMeans(cluster_count, n_init=RESTART_COUNT, random_state=int(rng.integers(2**32))).fit(self.points)
        member_counts = np.zeros((cluster_count, len(LEARNED_FAULTS)), int)
        np.add.at(member_counts, (k_means.labels_, self.fault_codes), 1)
        order = [
            cluster for cluster in member_counts.argmax(axis=1).argsort(kind="stable") if member_counts[cluster].any()
        ]
        self.centres = k_means.cluster_centers_[order]  # (cluster, unit)
        self.member_counts = member_counts[order]  # (cluster, kind)
        # Two components need two points, so a single point is repeated. Its explained variance is then 0 / 0.
        with np.errstate(invalid="ignore"):
            self._pca = PCA(2, svd_solver="full").fit(
                self.points if len(self.points) > 1 else self.points.repeat(2, axis=0)
            )

    @property
    def purity(self) -> float:
        """The fraction of the points that have their cluster's most common kind."""
        return self.member_counts.max(axis=1).sum() / self.member_counts.sum()

    def find_cluster(self, activations: Floats) -> int:
        return int(pairwise_distances_argmin(activations[None].astype(float), self.centres)[0])

    def project_to_plane(self, activations: Floats) -> Floats:
        """Return the coordinates of `activations` on the first two principal components."""
        return self._pca.transform(activations) if len(activations) else np.empty((0, 2))
