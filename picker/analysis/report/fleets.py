"""Which requests and pods make up each model's fleet.

A fleet is the pods that list one base model, with every request that they serve: those for its
other names and its adapters too. Where no snapshot lists models, names that share a pod share a
fleet.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from picker.analysis.report.store import EmptyLogError, Store

_Node: TypeAlias = tuple[str, str]  # ("model", name) or ("pod", endpoint)

_MAX_PAIRS = 100_000
_NAMED_MODELS = 10

_LISTINGS = f"""
SELECT endpoint, models
FROM (SELECT unnest(pods, recursive := true) FROM snapshot_lines WHERE whole)
WHERE endpoint IS NOT NULL AND models[1] IS NOT NULL
GROUP BY ALL ORDER BY count(*) DESC, endpoint, models LIMIT {_MAX_PAIRS}
"""
_SERVED = f"""
SELECT model, endpoint, count(*) AS requests FROM lines
WHERE outcome = 'served' AND model IS NOT NULL
GROUP BY ALL ORDER BY requests DESC, model, endpoint LIMIT {_MAX_PAIRS}
"""
# A listed name says where a request belongs even if its pod's address has since changed hands.
_FLEET_OF_LINE = """
CREATE TABLE placed_lines AS
SELECT lines.*, CASE WHEN flaw IS NULL THEN
    coalesce(CASE WHEN by_model.is_listed THEN by_model.fleet END, by_pod.fleet, by_model.fleet) END
    AS fleet
FROM lines
LEFT JOIN (SELECT unnest($models::VARCHAR[]) AS model, unnest($model_fleets::INT[]) AS fleet,
    unnest($is_listed::BOOLEAN[]) AS is_listed) AS by_model USING (model)
LEFT JOIN (SELECT unnest($pods::VARCHAR[]) AS endpoint, unnest($pod_fleets::INT[]) AS fleet)
    AS by_pod USING (endpoint)
"""
_OWN_SNAPSHOTS = """
CREATE OR REPLACE TABLE snapshot_lines AS SELECT * FROM (
    SELECT * REPLACE ([pod FOR pod IN pods IF CASE WHEN pod.models[1] IS NULL
        THEN list_contains($pods::VARCHAR[], pod.endpoint)
        ELSE list_contains($listed::VARCHAR[], pod.models[1]) END] AS pods)
    FROM every_snapshot)
WHERE CASE WHEN whole THEN len(pods) > 0 ELSE $with_skipped END
"""


@dataclass(slots=True)
class ModelFleet:
    number: int
    listed: list[str] = field(default_factory=list)  # Its base model's names.
    pods: list[str] = field(default_factory=list)
    served: Counter[str] = field(default_factory=Counter)  # Requests, by the name they gave.
    left_out: list[str] = field(default_factory=list)  # Names that it served, and --model hid.

    @property
    def name(self) -> str | None:
        """Its base model, unless --model asked for only some of what it serves."""
        asked = sorted(self.served, key=lambda name: (-self.served[name], name))
        bases = [name for name in asked if name in self.listed]
        return next(iter(bases + ([] if self.left_out else self.listed) + asked), None)


class Fleets:
    """The fleets of a log. With `models`, it first deletes the requests for any other."""

    def __init__(self, store: Store, models: Sequence[str]) -> None:
        self._store = store
        self._known = _find(store)
        if models:
            self._keep_only(models)
        # Those that served a request, the busiest first.
        self.active = sorted(
            (fleet for fleet in self._known if fleet.served),
            key=lambda fleet: (-fleet.served.total(), fleet.name),
        )
        if len(self._known) > 1 and self.active:
            store.run("ALTER TABLE snapshot_lines RENAME TO every_snapshot")
            if len(self.active) == 1:
                self._select_snapshots(self.active[0], with_skipped=True)

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """Within this, `select` narrows the store's tables. They are whole again after it."""
        store, fleets = self._store, self._known
        names = [(name, fleet) for fleet in fleets for name in {*fleet.listed, *fleet.served}]
        store.run(
            _FLEET_OF_LINE,
            models=[name for name, _ in names],
            model_fleets=[fleet.number for _, fleet in names],
            is_listed=[name in fleet.listed for name, fleet in names],
            pods=[pod for fleet in fleets for pod in fleet.pods],
            pod_fleets=[fleet.number for fleet in fleets for _ in fleet.pods],
        )
        copies, store.copies = store.copies, 0
        yield
        store.copies = copies
        store.run("DROP TABLE lines; ALTER TABLE placed_lines RENAME TO lines")
        store.run("DROP TABLE snapshot_lines; ALTER TABLE every_snapshot RENAME TO snapshot_lines")

    def select(self, fleet: ModelFleet) -> None:
        """Makes the tables what this fleet's own log would give."""
        self._select_lines(f"fleet = {fleet.number}")
        self._select_snapshots(fleet, with_skipped=False)

    def select_all_but(self, fleets: Sequence[ModelFleet]) -> None:
        self._select_lines(f"coalesce(fleet, -1) NOT IN {[fleet.number for fleet in fleets]}")

    def _select_lines(self, where: str) -> None:
        self._store.run(f"CREATE OR REPLACE TABLE lines AS FROM placed_lines WHERE {where}")

    def _select_snapshots(self, fleet: ModelFleet, *, with_skipped: bool) -> None:
        self._store.run(
            _OWN_SNAPSHOTS, pods=fleet.pods, listed=fleet.listed, with_skipped=with_skipped
        )

    def _keep_only(self, typed: Sequence[str]) -> None:
        models = [self._spelling(name) for name in typed]
        self._store.run(
            "DELETE FROM lines WHERE flaw IS NULL AND NOT coalesce(model IN $models, false)",
            models=models,
        )
        for fleet in self._known:
            fleet.left_out = [name for name, _ in fleet.served.most_common() if name not in models]
            for name in fleet.left_out:
                del fleet.served[name]

    def _spelling(self, typed: str) -> str:
        """The log's own spelling of a name that was typed in any letter case."""
        named = "SELECT model FROM lines WHERE flaw IS NULL AND model IS NOT NULL"
        # Bytes that are no UTF-8 can come from a shell, and DuckDB refuses them.
        typed = typed.encode(errors="replace").decode()
        if found := self._store.rows(
            f"{named} AND lower(model) = lower(trim($typed)) GROUP BY model "
            "ORDER BY model = $typed DESC, count(*) DESC LIMIT 1",
            typed=typed,
        ):
            return str(found[0]["model"])
        rows = self._store.rows(
            f"{named} GROUP BY model ORDER BY count(*) DESC, model LIMIT {_NAMED_MODELS}"
        )
        known = ", ".join(repr(row["model"]) for row in rows) or "none"
        raise EmptyLogError(f"no request is for the model {typed[:128]!r}; the log has {known}")


class _Groups:
    """Names and pods, joined into fleets. Two groups that each hold a base model stay apart."""

    def __init__(self) -> None:
        self._parent: dict[_Node, _Node] = {}
        self.bases: set[_Node] = set()

    def root(self, node: _Node) -> _Node:
        while (parent := self._parent.setdefault(node, node)) != node:
            self._parent[node] = self._parent[parent]  # Shortens the way for next time.
            node = parent
        return node

    def join(self, first: _Node, second: _Node, *, are_aliases: bool = False) -> None:
        first, second = self.root(first), self.root(second)
        if second in self.bases:
            first, second = second, first
        if are_aliases or second not in self.bases:
            self._parent[second] = first

    def __iter__(self) -> Iterator[tuple[_Node, _Node]]:
        return iter([(node, self.root(node)) for node in list(self._parent)])


def _find(store: Store) -> list[ModelFleet]:
    groups, requests = _Groups(), Counter[str]()
    for row in store.rows(_LISTINGS):
        names = [("model", name) for name in row["models"] if name is not None]
        groups.bases.update(names)
        for alias in names:
            groups.join(names[0], alias, are_aliases=True)
        groups.join(names[0], ("pod", row["endpoint"]))
    for row in store.rows(_SERVED):
        requests[row["model"]] += row["requests"]
        model = ("model", row["model"])
        groups.join(model, ("pod", row["endpoint"]) if row["endpoint"] else model)

    fleets: dict[_Node, ModelFleet] = {}
    for node, root in groups:
        fleet, (kind, name) = fleets.setdefault(root, ModelFleet(len(fleets))), node
        if kind == "pod":
            fleet.pods.append(name)
        elif name in requests:
            fleet.served[name] = requests[name]
        if node in groups.bases:
            fleet.listed.append(name)
    # In shadow mode a request's pod can be unknown, and its name alone makes no fleet.
    placed = [fleet for fleet in fleets.values() if fleet.pods or fleet.listed]
    if len(placed) != 1:
        return placed or list(fleets.values())
    placed[0].served = requests
    return placed
