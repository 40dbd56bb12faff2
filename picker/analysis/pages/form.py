"""A calculator's form: its fields, and what the user typed in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlencode

from picker.analysis.calculators import (
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    Allowed,
    Assumptions,
    choose,
    edited,
    exact,
    flattened,
    number,
    plain,
)
from picker.analysis.report import Report
from picker.errors import InputError

_Result = TypeVar("_Result")

PERCENT = Allowed("a percentage from 0 to 100", low=0, high=100)
SPEEDS = (
    ("output_tokens", "Tokens per answer", COUNT, "output_tokens"),
    ("prefill_rate", "Tokens read a second", POSITIVE, "prefill_tokens_per_s"),
    ("decode_rate", "Tokens written a second", POSITIVE, "decode_tokens_per_s"),
)


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    label: str
    text: str = ""
    choices: Sequence[str] = ()
    placeholder: str = ""  # What a blank stands for.
    measured: str | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Preset:
    title: str
    summary: str
    values: Mapping[str, str | float]

    @property
    def query(self) -> str:
        return urlencode(self.values)

    @property
    def typed(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.values.items()}


@dataclass(slots=True)
class Form:
    """A form being read. Each method reads a field, and keeps it and its error for the page."""

    typed: Mapping[str, str]
    assumptions: Assumptions
    measured: Mapping[str, str]
    fields: dict[str, Field] = field(default_factory=dict)
    edits: dict[str, str] = field(default_factory=dict)  # The assumptions that were typed.

    def choice(self, name: str, label: str, choices: Sequence[str]) -> str:
        try:
            chosen, error = choose(label, self.typed.get(name, choices[0]), choices), None
        except InputError as problem:
            chosen, error = choices[0], _sentence(problem)
        self.fields[name] = Field(name, label, text=chosen, choices=choices, error=error)
        return chosen

    def optional_choice(
        self, name: str, label: str, choices: Sequence[str], blank: str
    ) -> str | None:
        chosen = self.choice(name, label, ["", *choices])
        self.fields[name] = replace(self.fields[name], placeholder=blank)
        return chosen or None

    def model(self, report: Report | None) -> None:
        """Offers the models of a log that has several. `chosen_fleet` reads the choice."""
        if report and report.models and (fleet := chosen_fleet(self.typed, report)):
            names = sorted(each.model or "" for each in report.models)
            self.fields["model"] = Field("model", "Model", text=fleet.model or "", choices=names)

    def optional(self, name: str, label: str, allowed: Allowed, blank: str = "") -> float | None:
        return self._read(name, label, allowed, blank, required=False)

    def required(self, name: str, label: str, allowed: Allowed) -> float:
        """A number, or 0 if the field has an error, in which case `attempt` computes nothing."""
        return self._read(name, label, allowed, "", required=True) or 0

    def assumption(self, name: str, label: str, allowed: Allowed, key: str) -> None:
        """Reads a field that edits an assumption. Blank keeps the value in force."""
        self.assume(self._edit(name, label, allowed, key))

    def assume(self, edits: Mapping[str, str]) -> None:
        if edits:
            self.assumptions = edited(self.assumptions, edits)
            self.edits |= edits

    def applied_to(self, assumptions: Assumptions) -> Assumptions:
        """Those with what was typed, and without the log's values that the form started from."""
        try:
            return edited(assumptions, self.edits)
        except InputError:
            return self.assumptions  # One end of a span was typed, and needs the log's other end.

    def span(self, name: str, label: str, key: str) -> None:
        edits = self._edit(f"{name}_low", f"{label}, from ms", NOT_NEGATIVE, f"{key}.low")
        edits |= self._edit(f"{name}_high", f"{label}, to ms", POSITIVE, f"{key}.high")
        try:
            self.assume(edits)
        except InputError:
            high = self.fields[f"{name}_high"]
            self.fields[high.name] = replace(high, error="This must not be below the low end.")

    def attempt(self, compute: Callable[[], _Result], since: int = 0) -> _Result | str:
        """The result, or a sentence on why there is none. It needs the fields from `since` on."""
        for each in list(self.fields.values())[since:]:
            if each.error:
                return f"Check “{each.label}” to see the result."
        try:
            return compute()
        except InputError as problem:
            return _sentence(problem)

    def _edit(self, name: str, label: str, allowed: Allowed, key: str) -> dict[str, str]:
        in_force = flattened(self.assumptions)[key] * (100 if allowed is PERCENT else 1)
        value = self.optional(name, label, allowed, plain(in_force))
        return {} if value is None else {key: str(value)}

    def _read(
        self, name: str, label: str, allowed: Allowed, blank: str, *, required: bool
    ) -> float | None:
        text, value, error = self.typed.get(name, ""), None, None
        try:
            if text.strip() and allowed is PERCENT:
                value = round(float(exact(allowed.parse("this", text.rstrip(" %"))) / 100), 9)
            elif text.strip():
                value = allowed.parse("this", text)
            elif required:
                error = f"Enter {allowed.description}."
        except InputError as problem:
            error = _sentence(problem)
        self.fields[name] = Field(name, label, text, (), blank, self.measured.get(name), error)
        return value


def chosen_fleet(typed: Mapping[str, str], report: Report | None) -> Report | None:
    """The one fleet whose values a form shows: the chosen model's, or else the busiest's."""
    if report is None or not report.models:
        return report
    return next((m for m in report.models if m.model == typed.get("model")), report.models[0])


def in_percent(share: float | None) -> float | None:
    return None if share is None else round(share * 100, 1)


def labelled(hints: dict[str, str], label: str, *names: str) -> dict[str, str]:
    return {name: f"{text} ({label})" if name in names else text for name, text in hints.items()}


def from_log(values: Mapping[str, float | None]) -> dict[str, str]:
    """Measured values as a user would type them."""
    return {name: number(v).replace(",", "") for name, v in values.items() if v is not None}


def with_log_values(assumptions: Assumptions, values: Mapping[str, float | None]) -> Assumptions:
    """The log's values in place of defaults, and never of what the user set."""
    return edited(
        assumptions,
        {key: text for key, text in from_log(values).items() if key not in assumptions.stated},
    )


def _sentence(problem: InputError) -> str:
    message = str(problem)
    return f"{message[:1].upper()}{message[1:]}."
