"""The pool's models: which pods list each, how long a request they take, and which have gone."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker.core import ServedModel
from picker.records import DecisionRecord

_MAX_GONE = 4096
_MAX_LABELS = 100  # The rest, and any name that no pod lists, count as "other".
_COUNTS = {
    "requests": "Ended requests.",
    "prompt_tokens": "Prompt tokens of the requests whose cached tokens were reported.",
    "cached_tokens": "Cached tokens that responses reported.",
}


class ModelCatalog(Collector):
    """Kept from each pod's `/v1/models`. An adapter is a model with a parent."""

    def __init__(self, gone: dict[str, str] | None = None) -> None:
        self.version = 0  # Raised by every change.
        self._listings: dict[str, dict[str, ServedModel]] = {}
        self._pods: dict[str, set[str]] = {}  # By model.
        self._gone = {} if gone is None else gone  # Each name once listed, with its base model.
        self._counts: dict[str, Counter[str]] = {name: Counter() for name in _COUNTS}

    def set_pod(self, pod: str, models: tuple[ServedModel, ...]) -> None:
        self.remove_pod(pod)
        self._listings[pod] = {model.name: model for model in models}
        for model in models:
            self._pods.setdefault(model.name, set()).add(pod)
            self._gone.pop(model.name, None)

    def remove_pod(self, pod: str) -> None:
        self.version += 1
        for name, model in self._listings.pop(pod, {}).items():
            self._pods[name].discard(pod)
            if not self._pods[name]:
                del self._pods[name]
                self._gone[name] = model.parent or name
        for name in list(islice(self._gone, max(0, len(self._gone) - _MAX_GONE))):
            del self._gone[name]

    def listing(self, pod: str) -> frozenset[str]:
        """Empty while the pod has not said."""
        return frozenset(self._listings.get(pod, ()))

    def pods_of(self, model: str | None) -> set[str]:
        return self._pods.get(model or "", set())

    def is_gone(self, model: str | None) -> bool:
        """Whether its last pod has left. An adapter that was only unloaded can be loaded again."""
        return model in self._gone and self._gone[model] not in self._pods

    def is_on_every_pod(self, model: str) -> bool:
        listings = filter(None, self._listings.values())
        return all(model in each and not each[model].parent for each in listings)

    def has_several_models(self) -> bool:
        """Whether pods differ in their base models."""
        bases = (
            frozenset(name for name, model in listing.items() if not model.parent)
            for listing in self._listings.values()
        )
        return len(set(filter(None, bases))) > 1

    def max_tokens(self, pod: str, model: str | None) -> int | None:
        """The longest prompt and answer that the pod takes. An adapter has its base model's."""
        listing = self._listings.get(pod, {})
        own = listing[model].max_model_len if model in listing else None
        return own or next((each.max_model_len for each in listing.values()), None)

    def count(self, record: DecisionRecord) -> None:
        if record.route == "no_body":
            return
        model, requests = record.model or "", self._counts["requests"]
        is_listed = model in self._pods or model in self._gone
        label = (
            model if model in requests or (is_listed and len(requests) < _MAX_LABELS) else "other"
        )
        requests[label] += 1
        if record.cached_tokens is not None and record.prompt_tokens:
            self._counts["prompt_tokens"][label] += record.prompt_tokens
            self._counts["cached_tokens"][label] += record.cached_tokens

    def collect(self) -> Iterator[Metric]:
        pods = GaugeMetricFamily("picker_model_pods", "Pods that list it.", labels=["model"])
        for model in islice([*self._pods, *filter(self.is_gone, self._gone)], _MAX_LABELS):
            pods.add_metric([model], len(self.pods_of(model)))
        yield pods
        for name, text in _COUNTS.items():
            family = CounterMetricFamily(f"picker_model_{name}", text, labels=["model"])
            for model, count in self._counts[name].items():
                family.add_metric([model], count)
            yield family
