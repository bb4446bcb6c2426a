"""Explains flags by saliency, attention and activation clusters, and tests whether those are faithful."""

from steadfuse_cloud.explanation.explainer import Explanation, explain_faults

__all__ = ["Explanation", "explain_faults"]
