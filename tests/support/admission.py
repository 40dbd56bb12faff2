"""A router with an admission queue, on a clock that the test moves."""

from picker.core.admission.queue import Admission, Limits
from picker.core.admission.ticket import Ticket
from picker.core.facts import MetricsScraped, PodMetrics
from picker.core.scoring.selector import Request
from tests.support.routing import router_with

CACHE_TOKENS = 100_000


class Queued:
    def __init__(self, *pods, **limits):
        self.router, self.now_s, self.sent = router_with(*pods or ["a"]), 0.0, []
        self.admission = Admission(self.router, Limits(**limits))
        self.scrape()

    def scrape(self, **metrics):
        for pod in self.router.pods:
            scraped = PodMetrics(block_size=16, cache_tokens=CACHE_TOKENS, **metrics)
            self.router.observe(MetricsScraped(pod, scraped), self.now_s)

    def ask(self, content, *, priority=0, tenant=None, allowed=None, body_bytes=0, **fields):
        request = Request(self.router.prompt(content), True, allowed, **fields)
        asked = lambda: request, lambda: allowed, self.now_s, request.prompt.tokens
        ticket = Ticket(*asked, priority, tenant, allowed, body_bytes)
        self.admission.add(ticket)
        self.sent += self.admission.advance(self.now_s)
        return ticket

    def wait(self, seconds):
        until_s = self.now_s + seconds
        while self.admission.wake_s <= until_s:
            self.now_s = self.admission.wake_s
            self.sent += self.admission.advance(self.now_s)
        self.now_s = until_s

    def answer(self, ticket):
        assert ticket in self.sent
        self.router.finish(ticket.reservation, served=True, now_s=self.now_s)

    def leave(self, ticket):
        self.admission.remove(ticket)
        if ticket.reservation:
            self.router.finish(ticket.reservation, served=False)
