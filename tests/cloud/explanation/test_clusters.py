import numpy as np

from steadfuse.enums import Fault
from steadfuse_cloud.explanation.attribution import Attribution
from steadfuse_cloud.explanation.clusters import ActivationClusters
from steadfuse_cloud.explanation.faithfulness import FaithfulnessTrial
from steadfuse_cloud.explanation.probe import ProbeResult


def test_clusters_accept_single_point():
    activations = np.ones((1, 48), np.float32)
    attribution = Attribution(0, ProbeResult(None, None, activations), None, 1, None)
    clusters = ActivationClusters([FaithfulnessTrial(0, Fault.STUCK, attribution)], np.random.default_rng(0))
    assert clusters.find_cluster(activations[0]) == 0
    assert clusters.project_to_plane(activations).tolist() == [[0, 0]]
    assert clusters.project_to_plane(activations[:0]).shape == (0, 2)
