"""The argument parser and its actions. An unset option is omitted, so the function's default applies."""

import argparse
import json
import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)


def _warn_overridden(option: str, previous_value: object, value: object) -> None:
    if previous_value != value:
        logger.warning(f"{option} is set more than once; {value} overrides {previous_value}.")


class StoreAction(argparse.Action):
    """Store an argument's value, and warn if it overrides an earlier one."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, option: str | None = None) -> None:
        _warn_overridden(option or self.dest, getattr(namespace, self.dest, value), value)
        setattr(namespace, self.dest, value)


class CommandParser(argparse.ArgumentParser):
    """A parser that builds some help texts only when it shows them, because importing a registry is slow."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, StoreAction)
        self._help_factories: list[tuple[argparse.Action, Callable[[], str]]] = []

    def defer_help(self, action: argparse.Action, create_help: Callable[[], str]) -> None:
        """Make the result of `create_help` the help of `action`."""
        self._help_factories.append((action, create_help))

    def resolve_help(self) -> None:
        """Build every deferred help text."""
        for action, create_help in self._help_factories:
            action.help = create_help().replace("%", "%%")

    def format_help(self) -> str:
        self.resolve_help()
        return super().format_help()


class KeyValueAction(argparse.Action):
    """Collect the `KEY=VALUE` values of a repeated option in a dict."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, pair: Any, option: str | None = None) -> None:
        key, separator, text = pair.partition("=")
        if not separator or not key.strip():
            parser.error(f"{option} takes {self.metavar}, not {pair!r}")
        try:
            value = self.parse_value(text)
        except ValueError as error:
            parser.error(f"{option} {key}: not a JSON object ({error})")
        key, values = key.strip(), getattr(namespace, self.dest, {})
        for previous_key, previous_value in values.items():
            if previous_key.casefold() == key.casefold() and previous_value != value:
                self.handle_conflict(parser, f"{option} {key}", previous_value, value)
        setattr(namespace, self.dest, values | {key: value})

    def parse_value(self, text: str) -> Any:
        return text

    def handle_conflict(self, parser: argparse.ArgumentParser, option: str, previous_value: Any, value: Any) -> None:
        parser.error(f"{option} is set more than once, to {previous_value!r} and {value!r}; it takes one value")


class OverridableKeyValueAction(KeyValueAction):
    """Collect settings, of which a later one overrides an earlier one, so that a script can have defaults."""

    def handle_conflict(self, parser: argparse.ArgumentParser, option: str, previous_value: Any, value: Any) -> None:
        _warn_overridden(option, previous_value, value)


class SettingAction(OverridableKeyValueAction):
    """Collect a model's settings. A value that starts with `{` is parsed as JSON."""

    def parse_value(self, text: str) -> Any:
        return json.loads(text) if text.startswith("{") else text
