"""The report of `explain`."""

from collections.abc import Iterator
from pathlib import Path

import htpy as h
import numpy as np

from steadfuse.enums import LEARNED_FAULTS
from steadfuse.formatting import format_count
from steadfuse.recording import Floats
from steadfuse.timestamps import SECOND_US
from steadfuse_cloud.explanation.attribution import Attribution
from steadfuse_cloud.explanation.clusters import ActivationClusters
from steadfuse_cloud.explanation.explainer import ExplainedEpisode, Explanation
from steadfuse_cloud.explanation.faithfulness import FAITHFULNESS_TRIAL_TICKS, FaithfulnessScore
from steadfuse_edge.model import Model, ModelDescription
from steadfuse_services.pages import (
    Check,
    Dots,
    badge,
    bar,
    chart,
    checks,
    grid,
    heat_map,
    heat_table,
    section,
    table,
    write_report,
)
from steadfuse_services.pages.charts import Tone
from steadfuse_services.pages.parts import format_utc
from steadfuse_services.pages.trends import TrendCharts

MIN_SALIENCY_ACCURACY = 0.9
MARGIN_TICKS = 100  # charted before and after a fault
CLASS_LABELS = ["healthy", *LEARNED_FAULTS[1:]]
UNTESTED_TEXT = (
    f"The explanations were not tested. Testing needs --trials above 0, {FAITHFULNESS_TRIAL_TICKS} ticks without a "
    "flag, and a detected fault."
)


def summarise_explanation(explanation: Explanation, description: ModelDescription) -> Iterator[str]:
    yield _describe_episode_count(explanation)
    for explained in explanation.episodes:
        start_time = format_utc(explanation.result["time"][explained.episode.first_row])
        _, conclusion = _assess_attribution(explained, description)
        yield f"{start_time}  {explained.text}. {conclusion}"
    if explanation.clusters is None:
        yield UNTESTED_TEXT
    else:
        yield from (
            f"{'pass' if has_passed else 'FAIL'}  {name}: {detail}"
            for name, has_passed, detail in _build_checks(explanation)
        )


def write_explanation_report(path: Path, model: Model, explanation: Explanation, source: Path) -> None:
    episode_sections = [_render_episode(explained, explanation, model) for explained in explanation.episodes]
    test_sections = (
        [_render_reliability(explanation), _render_clusters(explanation.clusters, explanation)]
        if explanation.clusters
        else [UNTESTED_TEXT]
    )
    check_list = checks(*_build_checks(explanation)) if explanation.clusters else None
    write_report(
        path,
        f"Explanation of {source.name}",
        f"{_describe_episode_count(explanation)} Model {model.id}.",
        check_list,
        *episode_sections,
        *test_sections,
    )


def _describe_episode_count(explanation: Explanation) -> str:
    if not explanation.episode_count:
        return "No sensor is flagged in the recording."
    subset_text = (
        ""
        if len(explanation.episodes) == explanation.episode_count
        else f"; {len(explanation.episodes)} explained here (select with --at)"
    )
    return f"{format_count(explanation.episode_count, 'sensor fault')}{subset_text}."


def _build_checks(explanation: Explanation) -> list[Check]:
    score = FaithfulnessScore.from_trials(explanation.trials)
    drop_text = f"the fault score falls by {score.salient_score_drop:z.2f}, against {score.other_score_drop:z.2f}"
    return [
        Check(
            "The explanation points at the injected sensor",
            score.saliency_accuracy >= MIN_SALIENCY_ACCURACY,
            f"{score.saliency_accuracy:.1%} of {format_count(score.detected_count, 'detected fault')}",
        ),
        Check(
            "Removing that sensor lowers the fault score more than removing another",
            score.salient_score_drop > score.other_score_drop,
            f"{drop_text}; more than for every other sensor in {score.faithful_fraction:.1%}",
        ),
    ]


def _assess_attribution(explained: ExplainedEpisode, description: ModelDescription) -> tuple[bool, str]:
    """Return whether the attribution confirms the flag, and a sentence that gives the reason."""
    if (attribution := explained.attribution) is None:
        return True, "This follows from the samples' timestamps and validity; the network is not involved."
    flagged_name = description.sensor_names[explained.episode.sensor_index]
    salient_name = description.sensor_names[attribution.most_salient_sensor]
    if salient_name != flagged_name:
        return False, f"But the fault score depends mostly on {salient_name}: check that sensor too."
    if not attribution.is_faithful:
        other_name = description.sensor_names[
            min(
                set(range(len(attribution.ablated_scores))) - {attribution.most_salient_sensor},
                key=attribution.ablated_scores.__getitem__,
            )
        ]
        return False, f"The fault score depends mostly on {flagged_name}, but removing {other_name} lowers it as much."
    return True, f"The fault score depends mostly on {flagged_name}, and falls most without it."


def _render_episode(explained: ExplainedEpisode, explanation: Explanation, model: Model) -> h.Element:
    description = model.description
    episode = explained.episode
    result = explanation.result
    names = description.sensor_names
    rows = slice(max(episode.first_row - MARGIN_TICKS, 0), episode.last_row + MARGIN_TICKS)
    readings_chart = TrendCharts(model, {name: column[rows] for name, column in result.items()}).render_sensor(
        episode.sensor_index
    )
    is_confirmed, conclusion = _assess_attribution(explained, description)
    parts: list[h.Node] = [
        h.p[h.b[explained.text], "."],
        h.p[badge("confirmed", "good") if is_confirmed else badge("unconfirmed", "warn"), " ", conclusion],
    ]
    if (attribution := explained.attribution) is None:
        parts.append(grid(readings_chart))
    else:
        offsets_s = (np.arange(len(attribution.weights)) - attribution.onset_index) * description.period_us / SECOND_US
        probe_result = attribution.probe_result
        matrices = {
            "Saliency": probe_result.saliency.clip(min=0),
            "Attention received": probe_result.attention,
            "Fusion weight": attribution.weights,
        }
        heat_maps = [
            heat_map(title, names, offsets_s, values.T, x="seconds from the flag") for title, values in matrices.items()
        ]
        parts += [grid(readings_chart, _render_ablation_table(attribution, names)), h.div(".thirds")[heat_maps]]
        if clusters := explanation.clusters:
            member_counts = clusters.member_counts[
                cluster := clusters.find_cluster(probe_result.activations[episode.sensor_index])
            ]
            majority_fraction = member_counts.max() / member_counts.sum()
            majority_text = f"{majority_fraction:.0%} of the known examples are {CLASS_LABELS[member_counts.argmax()]}"
            parts.append(f"Its activations fall into cluster {cluster + 1}, where {majority_text}.")
    return section(
        f"{names[episode.sensor_index]}: {episode.fault}",
        h.p(".faint")[f"From {format_utc(result['time'][episode.first_row])}"],
        *parts,
    )


def _render_ablation_table(attribution: Attribution, names: list[str]) -> h.Element:
    rows = [
        [names[index], bar(attribution.saliency_fractions[index]), bar(attribution.ablated_scores[index])]
        for index in np.argsort(-attribution.saliency_fractions)[:6]
    ]
    return table(
        ["sensor", "fraction of the saliency", f"fault score without it ({attribution.fault_score:.0%} with all)"], rows
    )


def _render_reliability(explanation: Explanation) -> h.Element:
    groups = {str(kind): [trial for trial in explanation.trials if trial.kind is kind] for kind in LEARNED_FAULTS[1:]}
    scores = {
        name: FaithfulnessScore.from_trials(trials)
        for name, trials in (groups | {"all": explanation.trials}).items()
        if trials
    }
    rows: list[list[h.Node]] = [
        [name, f"{score.detected_count} of {score.injected_count}"]
        + [
            bar(fraction) if score.detected_count else "–"
            for fraction in (score.saliency_accuracy, score.faithful_fraction, score.attention_accuracy)
        ]
        for name, score in scores.items()
    ]
    return section(
        "Reliability of these explanations",
        "Known faults were injected where this recording has no flag, and the first flag after each was explained, "
        "whichever sensor it was on. Saliency is the integrated gradient of the log odds of any fault over the "
        "network's inputs. To remove a sensor, fusion runs again without that sensor's samples.",
        table(["fault", "detected", "located by saliency", "confirmed by removal", "located by attention"], rows),
        "Attention shows which inputs the network weights, which need not be the faulty ones. No conclusion uses it.",
    )


def _render_clusters(clusters: ActivationClusters, explanation: Explanation) -> h.Element:
    injected_dots = [
        _build_dots(CLASS_LABELS[code], clusters.project_to_plane(clusters.points[clusters.fault_codes == code]))
        for code in np.unique(clusters.fault_codes)
    ]
    explained_activations = [
        explained.attribution.probe_result.activations[explained.episode.sensor_index]
        for explained in explanation.episodes
        if explained.attribution
    ]
    marks = [
        *injected_dots,
        *(
            [_build_dots("explained above", clusters.project_to_plane(np.array(explained_activations)), "warn")]
            if explained_activations
            else []
        ),
    ]
    names = [str(index + 1) for index in range(len(clusters.member_counts))]
    return section(
        "Clusters of activations",
        "The classifier's activations for each injected fault, and for a healthy sensor at the same time, grouped by "
        f"k-means without their labels. {clusters.purity:.0%} lie in a cluster that is mostly of their own class.",
        grid(
            chart("The first two principal components", *marks, height=320),
            heat_table("cluster", names, CLASS_LABELS, clusters.member_counts, "{:.0f}".format),
        ),
    )


def _build_dots(label: str, points: Floats, tone: Tone | None = None) -> Dots:
    return Dots(label, points[:, 0], points[:, 1], tone)
