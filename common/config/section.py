"""The base of every section of the recipe, and the types of its values."""

import codecs
import re
import shlex
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_serializer,
)


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a number, not true or false")
    return value


def _whole(value: Any) -> Any:
    """Accepts `1e9`, which YAML reads as text."""
    try:
        return float(value) if isinstance(value, str) and "e" in value.lower() else value
    except ValueError:
        return value


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("no text encoding has that name") from None
    return codecs.lookup(name).name


def _class_name(name: str) -> str:
    if not re.fullmatch(r"(.+\.py|[\w.]+):\w+", name):
        raise ValueError("expected FILE.py:CLASS or MODULE:CLASS")
    return name


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | dict) else value


def _requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise ValueError("expected a requirement such as trl>=1.20") from None


def _word(value: Any) -> Any:
    """Makes text of a number, since YAML reads the 3 in `[--epochs, 3]` as one."""
    return str(value) if isinstance(value, int | float) else value


def _words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


Whole = Annotated[int, BeforeValidator(_whole), BeforeValidator(_not_a_switch), Field(lt=2**62)]
Count = Annotated[Whole, Field(ge=1)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(lt=1)]
Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[tuple[Text, ...], BeforeValidator(as_list)]
Encoding = Annotated[Text, AfterValidator(_encoding)]
ClassName = Annotated[str, AfterValidator(_class_name)]
Requirements = Annotated[
    tuple[Annotated[str, AfterValidator(_requirement)], ...], BeforeValidator(as_list)
]
Arguments = Annotated[tuple[Annotated[str, BeforeValidator(_word)], ...], BeforeValidator(_words)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    SINCE_FORMAT_2: ClassVar[tuple[str, ...]] = ()
    """Keys that are stored only when they are set, since older learners would refuse them."""

    @model_serializer(mode="wrap")
    def _without_new_defaults(self, serialize: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        fields = type(self).model_fields
        defaults = {key: fields[key].get_default(call_default_factory=True) for key in fields}
        unset = [key for key in self.SINCE_FORMAT_2 if getattr(self, key) == defaults[key]]
        return {key: value for key, value in serialize(self).items() if key not in unset}
