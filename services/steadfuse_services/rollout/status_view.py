"""Collects the latest model catalogue and rollout statuses of one plant."""

from collections import Counter
from collections.abc import Collection

from steadfuse import topics
from steadfuse.formatting import format_list
from steadfuse.messages.model_rollout import ModelCatalogue, ModelCommand, RolloutStatus
from steadfuse.topics import Message

PHASE_TEXTS = {
    "fetching": "fetching and checking {}",
    "shadow": "{} is warming up in shadow",
    "waiting": "{} waits for approval",
    "probation": "on probation, with {} ready in shadow",
    "returning": "rolling back to {}",
}


class RolloutView:
    def __init__(self, base_model_id: str, assets: Collection[str]) -> None:
        self.base_model_id = base_model_id
        self.assets = {*assets}
        self.catalogue: ModelCatalogue | None = None
        self._statuses: dict[str, RolloutStatus] = {}

    def handle_message(self, message: Message) -> None:
        name = message.names[0]
        payload = message.payload
        if message.topic is topics.CATALOGUE:
            self.catalogue = payload if name == self.base_model_id else self.catalogue
        elif not self.assets.isdisjoint(payload.assets):  # Another run may use the same service name.
            previous = self._statuses.get(name)
            # The broker also retains the status from when the service had other assets.
            if not (message.is_retained and previous and previous.time > payload.time):
                self._statuses[name] = payload

    def get_statuses(self) -> dict[str, RolloutStatus]:
        """Return each service's status. A stopped service's retained status yields to a newer one for its assets."""
        covered_assets = set[str]()
        statuses = {}
        for name, status in sorted(self._statuses.items(), key=lambda item: item[1].time, reverse=True):
            is_same_plant = status.family == self.base_model_id and self.assets.issuperset(status.assets)
            if is_same_plant and covered_assets.isdisjoint(status.assets):
                statuses[name] = status
                covered_assets.update(status.assets)
        return dict(sorted(statuses.items()))

    def get_majority_model(self) -> str | None:
        """Return the id of the model that the most assets run."""
        asset_counts = Counter(status.active for status in self.get_statuses().values() for _ in status.assets)
        return asset_counts.most_common(1)[0][0] if asset_counts else None

    def describe_divergence(self) -> str:
        """Describe any difference in the shards' models. Each swaps independently, so an operator must align them."""
        names_by_model: dict[str, list[str]] = {}
        for name, status in self.get_statuses().items():
            names_by_model.setdefault(status.active, []).append(name)
        parts = "; ".join(
            f"{self.format_model(model_id)} on {format_list(names)}" for model_id, names in names_by_model.items()
        )
        return f"the shards run different models: {parts}" if len(names_by_model) > 1 else ""

    def find_recipients(self, command: ModelCommand) -> dict[str, str]:
        """Map each fusion service that `command` applies to, to an asset whose topic reaches that service."""
        is_rollback = command.action == "rollback"
        return {
            name: status.assets[0]
            for name, status in self.get_statuses().items()
            if (status.active == command.version) == is_rollback
        }

    def format_model(self, model_id: str) -> str:
        return format_model_name(self.catalogue, model_id)

    def describe_phase(self, status: RolloutStatus, prefix: str = "") -> str:
        secondary_id = status.candidate or status.previous
        return (
            prefix + PHASE_TEXTS[status.phase].format(self.format_model(secondary_id))
            if secondary_id and status.phase in PHASE_TEXTS
            else ""
        )

    def describe_rejection(self, model_id: str, prefix: str = "") -> str:
        reasons = dict.fromkeys(
            status.declined[model_id] for status in self.get_statuses().values() if model_id in status.declined
        )
        return f"{prefix}declined: {'; '.join(reasons)}" if reasons else ""


def format_model_name(catalogue: ModelCatalogue | None, model_id: str) -> str:
    return str((catalogue and catalogue.find_version(model_id)) or f"model {model_id}")
