"""Validation of options, and signatures made from their definitions."""

from collections.abc import Callable, Iterator, Mapping
from functools import wraps
from inspect import Parameter, signature
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from tutelage.errors import InputError, did_you_mean

Result = TypeVar("Result")


class Options(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = ".".join(_given_names(values, problem["loc"]))
            if problem["type"] == "extra_forbidden":
                raise InputError(f"There is no option {name!r}.{did_you_mean(name, cls.model_fields)}") from None
            given = "that" if name.endswith("key") else repr(problem["input"])
            raise InputError(f"{name} cannot be {given}. {problem['msg']}.") from None

    def is_changed(self, name: str) -> bool:
        value, default = getattr(self, name), type(self).model_fields[name].default
        return value is not None and (default is None or value != default)

    def refuse_overruled(self, overruled: Mapping[str, Any]) -> None:
        """For each cause, the options that it leaves without effect, or something false where it does not hold."""
        for cause, names in overruled.items():
            if name := next(filter(self.is_changed, names or ()), None):
                raise InputError(f"{name} would have no effect with {cause}. Leave one of them out.")

    @classmethod
    def parameters(cls, positional: tuple[str, ...] = ()) -> Iterator[Parameter]:
        for name in dict.fromkeys([*positional, *cls.model_fields]):
            field = cls.model_fields[name]
            kind = Parameter.POSITIONAL_OR_KEYWORD if name in positional else Parameter.KEYWORD_ONLY
            yield Parameter(name, kind, default=field.default, annotation=field.annotation)


def _given_names(values: Any, place: tuple[Any, ...]) -> Iterator[str]:
    """pydantic's place for a fault goes on into the type that it tried, as in `max_tokens.constrained-int`."""
    if place and isinstance(values, Mapping) and place[0] in values:
        yield str(place[0])
        yield from _given_names(values[place[0]], place[1:])


def takes(definition: type[Options], *positional: str) -> Callable[[Callable[..., Result]], Callable[..., Result]]:
    """Show callers each field of `definition` in place of the function's last parameter, `options`."""

    def decorate(function: Callable[..., Result]) -> Callable[..., Result]:
        *own, _ = signature(function).parameters.values()
        public = signature(function).replace(parameters=[*own, *definition.parameters(positional)])

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Result:
            unknown = {name: kwargs.pop(name) for name in list(kwargs) if name not in public.parameters}
            values = public.bind(*args, **kwargs).arguments
            leading = [values.pop(parameter.name, parameter.default) for parameter in own]
            return function(*leading, options=definition.checked(values | unknown))

        call.__signature__ = public  # type: ignore[attr-defined]
        return call

    return decorate
