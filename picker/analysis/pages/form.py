"""A calculator's form: its fields, and what the user typed in them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar
from urllib.parse import urlencode

from picker.analysis.calculators import (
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
from picker.errors import InputError

_Result = TypeVar("_Result")

PERCENT = Allowed("a percentage from 0 to 100", low=0, high=100)


@dataclass(frozen=True, slots=True)
class Field:
    name: str
    label: str
    text: str = ""
    choices: Sequence[str] = ()
    placeholder: str = ""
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


@dataclass(slots=True)
class Form:
    """A form being read. Each method reads a field, and keeps it and its error for the page."""

    typed: Mapping[str, str]
    assumptions: Assumptions
    measured: Mapping[str, str]
    fields: dict[str, Field] = field(default_factory=dict)

    def choice(self, name: str, label: str, choices: Sequence[str]) -> str:
        try:
            chosen, error = choose(label, self.typed.get(name, choices[0]), choices), None
        except InputError as problem:
            chosen, error = choices[0], _sentence(problem)
        self.fields[name] = Field(name, label, text=chosen, choices=choices, error=error)
        return chosen

    def optional(self, name: str, label: str, allowed: Allowed, blank: str = "") -> float | None:
        return self._read(name, label, allowed, blank, required=False)

    def required(self, name: str, label: str, allowed: Allowed) -> float:
        """A number, or 0 if the field has an error, in which case `attempt` computes nothing."""
        return self._read(name, label, allowed, "", required=True) or 0

    def assumption(self, name: str, label: str, allowed: Allowed, key: str) -> None:
        """Reads a field that edits an assumption. Blank keeps the value in force."""
        self.assumptions = edited(self.assumptions, self._edit(name, label, allowed, key))

    def span(self, name: str, label: str, key: str) -> None:
        edits = self._edit(f"{name}_low", f"{label}, from ms", NOT_NEGATIVE, f"{key}.low")
        edits |= self._edit(f"{name}_high", f"{label}, to ms", POSITIVE, f"{key}.high")
        try:
            self.assumptions = edited(self.assumptions, edits)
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


def from_log(values: Mapping[str, float | None]) -> dict[str, str]:
    """Measured values as a user would type them."""
    return {name: number(v).replace(",", "") for name, v in values.items() if v is not None}


def _sentence(problem: InputError) -> str:
    message = str(problem)
    return f"{message[:1].upper()}{message[1:]}."
