"""A translation under way: the keys that are left, the recipe so far, and what to tell the user."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

_Value = TypeVar("_Value")


@dataclass
class Translation:
    recipe: dict[str, Any] = field(default_factory=dict)
    """By dotted key."""
    remarks: dict[str, list[str]] = field(default_factory=dict)
    """For a key or a section of the recipe, what differs there from axolotl or was assumed."""
    no_effect: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    template: str | None = None
    """A chat template that goes in a file beside the recipe."""

    def set(self, key: str, value: Any, default: Any = None) -> None:
        """Leaves out what is Skerry's default, so that the recipe stays short."""
        if value is not None and value != default:
            self.recipe[key] = value

    def remark(self, key: str, text: str) -> None:
        if text not in self.remarks.setdefault(key, []):
            self.remarks[key].append(text)


class Keys:
    """One mapping of axolotl's file. Each key is taken once, and `left` holds the others."""

    def __init__(self, values: dict[Any, Any], translation: Translation, prefix: str = "") -> None:
        self.left = {str(key): value for key, value in values.items()}
        self._translation, self._prefix = translation, prefix

    def take(self, kind: type[_Value], *names: str) -> _Value | None:
        """The value of the first of these keys that has one. They are names for one thing."""
        given = [(name, self.left.pop(name)) for name in names if self.left.get(name) is not None]
        for name, value in given[:1]:
            if kind is str and isinstance(value, int | float):
                value = str(value)  # YAML reads a revision such as 1234567 as a number.
            try:
                return TypeAdapter(kind).validate_python(value)
            except ValidationError as error:
                self.refuse(name, f"{error.errors()[0]['msg'].lower()}, not {str(value)[:40]!r}")
        return None

    def take_list(self, name: str) -> list[str]:
        if isinstance(self.left.get(name), str):
            self.left[name] = [self.left[name]]
        return self.take(list[str], name) or []

    def has_no_effect(self, name: str) -> None:
        self.left.pop(name, None)
        self._translation.no_effect.append(self._prefix + name)

    def refuse(self, name: str, advice: str) -> None:
        self.left.pop(name, None)
        self._translation.refusals.append(f"{self._prefix}{name[:100]}: {advice}.")
