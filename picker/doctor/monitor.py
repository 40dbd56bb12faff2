"""The running picker's own checks. They are passive: no pod is sent a request for them."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Final, TypeAlias, get_args

from msgspec import Struct
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from picker import __version__
from picker.core import Router
from picker.doctor.checks import check_pod
from picker.doctor.facts import PickerFacts, PodFacts
from picker.doctor.findings import SEVERITIES, Check, Finding, Severity, grouped, of_severity
from picker.doctor.gateway import GatewayLimits
from picker.doctor.models import ModelFacts, ModelTraffic
from picker.doctor.pool_checks import check_picker
from picker.doctor.survey import Survey
from picker.doctor.traffic import Fallbacks, PodTraffic, RecentRise
from picker.engines import Fleet
from picker.faults import surviving
from picker.prompts import PromptReader
from picker.records import DecisionRecord

CHECK_S: Final = 2.0
_STALE_S: Final = 30.0  # An older check is no proof that all is well.

_Key: TypeAlias = tuple[str | None, Check]

_log = logging.getLogger(__name__)


class Status(Struct, frozen=True):
    """The result of the latest checks, and the shape of the JSON on /status."""

    ok: bool | None  # None while there is no problem to show, but not all has been checked.
    check_age_s: float | None
    findings: list[Finding]
    advice: list[Finding]
    pods: list[PodFacts]
    models: list[ModelFacts]
    version: str
    picker: PickerFacts


class Monitor(Collector):
    """The loop that checks a running picker's pods, and its findings as Prometheus metrics."""

    def __init__(
        self,
        router: Router,
        fleet: Fleet,
        reader: PromptReader,
        describe: Callable[[], PickerFacts],
    ) -> None:
        self._router = router
        self._fleet = fleet
        self._survey = Survey(router, fleet, reader)
        self._describe = describe
        self._traffic: dict[str, tuple[object, PodTraffic]] = {}
        self._fallbacks = Fallbacks()
        self._gateway = GatewayLimits()
        self._dropped_lines = RecentRise()
        self._models = ModelTraffic()
        self._pods: list[PodFacts] = []
        self._checked_s: float | None = None
        # The pods, and None for the picker, that have passed a check or had two.
        self._judged: set[str | None] = set()
        self._last_seen: dict[_Key, Finding] = {}
        self._standing: dict[_Key, Finding] = {}

    def count(self, record: DecisionRecord) -> None:
        self._models.count(record)
        self._gateway.count(record)
        if record.status != 200 and record.completed is not None:  # Else no response is shown.
            return
        self._fallbacks.count(record)
        # The other routes report cached tokens by rules of their own.
        if record.route in ("chat", "completions") and (pod := record.pod) in self._traffic:
            self._traffic[pod][1].count(record)

    async def run(self) -> None:
        while True:
            with surviving("checking the pods"):
                self.check(time.monotonic())
            await asyncio.sleep(CHECK_S)

    def check(self, now_s: float) -> None:
        checked_before = self._subjects() if self._checked_s is not None else set()
        self._pods = self._survey_pods(now_s)
        self._models.update(self._router.pods.values(), now_s)
        picker = self._describe()
        findings = [finding for pod in self._pods for finding in check_pod(pod)]
        findings += check_picker(
            picker,
            pods=len(self._pods),
            events_behind_s=self._fleet.events_behind_s(),
            fallback=self._fallbacks.commonest_cause(now_s),
            drops_lines=self._dropped_lines.update(picker.dropped_log_lines, now_s) > 0,
        )
        findings += self._gateway.check(self._pods, now_s)
        self._settle({(finding.endpoint, finding.check): finding for finding in findings})
        suspects = {finding.endpoint for finding in of_severity(findings, "problem")}
        self._judged = self._subjects() - (suspects - checked_before)
        self._checked_s = now_s

    def status(self) -> Status:
        findings = self._findings()
        problems, advice = of_severity(findings, "problem"), of_severity(findings, "advice")
        pods = [pod for pod in self._pods if pod.endpoint in self._router.pods]
        age_s = None if self._checked_s is None else round(time.monotonic() - self._checked_s, 1)
        is_current = age_s is not None and age_s < _STALE_S
        is_complete = is_current and self._judged >= {None, *self._router.pods}
        ok = False if problems else True if is_complete else None
        models, picker = self._models.facts(), self._describe()
        return Status(ok, age_s, problems, advice, pods, models, __version__, picker)

    def collect(self) -> Iterator[Metric]:
        findings = self._findings()
        text = "Standing findings, by check."
        by_check = GaugeMetricFamily("picker_findings", text, labels=["check", "severity"])
        checks = Counter(finding.check for finding in findings)
        for check, severity in SEVERITIES.items():
            by_check.add_metric([check, severity], checks[check])
        yield by_check
        text = "Standing findings, by pod."
        by_pod = GaugeMetricFamily("picker_pod_findings", text, labels=["endpoint", "severity"])
        pods = Counter((finding.endpoint, finding.severity) for finding in findings)
        for pod in self._router.pods:
            for severity in get_args(Severity):
                by_pod.add_metric([pod, severity], pods[pod, severity])
        yield by_pod
        text = "Time since the busiest event stream had nothing left to apply."
        yield GaugeMetricFamily(
            "picker_kv_events_behind_seconds", text, self._fleet.events_behind_s()
        )

    def _subjects(self) -> set[str | None]:
        return {None, *(pod.endpoint for pod in self._pods)}

    def _findings(self) -> list[Finding]:
        pods = self._router.pods
        return [f for f in self._standing.values() if f.endpoint is None or f.endpoint in pods]

    def _survey_pods(self, now_s: float) -> list[PodFacts]:
        earlier, self._traffic = self._traffic, {}
        pods = []
        for pod, status, facts in self._survey.take():
            owner, traffic = earlier.get(pod.name, (None, None))
            # A new pod on an old address inherits nothing.
            if traffic is None or owner is not pod or traffic.restarts != status.restarts:
                traffic = PodTraffic(status)
            self._traffic[pod.name] = pod, traffic
            traffic.add_to(facts, status, pod.metrics, now_s)
            facts.in_flight, facts.trust = pod.own_in_flight, round(pod.trust, 3)
            facts.distrusts_events, facts.set_aside = pod.distrusts_events, pod.health.cause
            pods.append(facts)
        return pods

    def _settle(self, seen: dict[_Key, Finding]) -> None:
        """A finding appears or clears once two checks in a row agree, so that a blip is no news."""
        before, last = self._findings(), self._last_seen
        standing = {key: finding for key, finding in self._standing.items() if key in last}
        standing |= {key: f for key, f in seen.items() if key in last or key in self._standing}
        for pods, new in grouped(standing[key] for key in standing if key not in self._standing):
            level = logging.WARNING if new.severity == "problem" else logging.INFO
            _log.log(
                level, "%s %s on %s: %s %s", new.severity, new.check, pods, new.problem, new.fix
            )
        for pods, old in grouped(f for f in before if (f.endpoint, f.check) not in standing):
            _log.info("cleared %s on %s", old.check, pods)
        self._standing, self._last_seen = standing, seen
