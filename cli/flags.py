"""Makes flags from the fields of `Scenario` and `RunOptions`."""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

import typer

from pipeloom.cli.scenario_input import ScenarioInput
from pipeloom.simulator.base.documents import parse_yaml
from pipeloom.simulator.base.errors import InputError
from pipeloom.simulator.spec.run_options import RunOptions, flag_of, group_of
from pipeloom.simulator.spec.scenario import Scenario

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document to stdout.")]
ApproximateFlag = Annotated[
    bool,
    typer.Option(
        "--approximate",
        help="In another framework's file, price what can be priced, and list the rest in notes.",
    ),
]
VocabFlag = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help="For a Megatron file that leaves it to the tokenizer."),
]

_SWITCHES = [key for key, field in Scenario.model_fields.items() if field.annotation is bool]
_TABLES = ("costs", "slow_ranks", "slow_links")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}


def takes_scenario(
    file_help: str = "A scenario: YAML, JSON, TOML or a Megatron script. Flags override it.",
    keys: tuple[str, ...] = tuple(Scenario.model_fields),
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Decorate a command whose first parameter is a `ScenarioInput`. `keys` become flags."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_source(
            file: Path | None, approximate: bool, vocab_size: int | None, **options: Any
        ) -> None:
            typed = {key: options.pop(key) for key in keys}
            flags = {key: _parse(key, text) for key, text in typed.items() if text is not None}
            command(ScenarioInput(file, flags, approximate, vocab_size), **options)

        _, *own = inspect.signature(command).parameters.values()
        file = _parameter("file", Annotated[Path | None, typer.Argument(help=file_help)])
        approximate = _parameter("approximate", ApproximateFlag).replace(default=False)
        importing = approximate, _parameter("vocab_size", VocabFlag)
        return _with_parameters(with_source, [file, *own, *importing, *map(_scenario_flag, keys)])

    return decorate


def takes_run_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command whose second parameter is a `RunOptions`. Its fields become flags."""

    @functools.wraps(command)
    def with_options(source: ScenarioInput, **others: Any) -> None:
        flags = {key: others.pop(key) for key in RunOptions.model_fields}
        command(source, RunOptions.from_flags(flags), **others)

    source, _, *own = inspect.signature(command).parameters.values()
    return _with_parameters(with_options, [source, *map(_run_flag, RunOptions.model_fields), *own])


def fold_boolean_values(arguments: list[str]) -> list[str]:
    """Rewrite `--p2p-overlap false` and `--p2p-overlap=false` as `--no-p2p-overlap`."""
    switches = {flag_of(key) for key in _SWITCHES}
    folded: list[str] = []
    for argument in arguments:
        name, equals, value = argument.partition("=")
        words = [name, value] if equals and name.replace("_", "-") in switches else [argument]
        for word in words:
            switch = folded[-1].replace("_", "-") if folded else None
            if switch not in switches or word.lower() not in _TRUTH:
                folded.append(word)
            elif not _TRUTH[word.lower()]:
                folded[-1] = f"--no-{switch[2:]}"
    return folded


def _with_parameters(
    command: Callable[..., None], parameters: list[inspect.Parameter]
) -> Callable[..., None]:
    """Set the signature that typer reads."""
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


def _run_flag(key: str) -> inspect.Parameter:
    field = RunOptions.model_fields[key]
    panel, _, metavar = group_of(field)
    option = typer.Option(
        flag_of(key),
        help=field.description,
        metavar=metavar,
        rich_help_panel=panel,
        show_default=False,
    )
    return _parameter(key, Annotated[_flag_type(field.annotation) | None, option])


def _flag_type(value: Any) -> Any:
    """A tuple of any length is a repeated flag, and a tuple of a fixed length is one word."""
    if not (arguments := get_args(value)):
        return value if isinstance(value, type) else type(value)
    if get_origin(value) is tuple:
        return GenericAlias(list, _flag_type(arguments[0])) if ... in arguments else str
    return _flag_type(arguments[0])  # Down through `| None`, `Annotated` and `Literal`.


def _scenario_flag(key: str) -> inspect.Parameter:
    field, name = Scenario.model_fields[key], flag_of(key)
    default = field.default if isinstance(field.default, str | int | float) else None
    help_text = f"{field.description}" + ("" if default is None else f" Default: {default}.")
    shared: dict[str, Any] = {"help": help_text, "rich_help_panel": "Scenario"}
    if key in _SWITCHES:
        switch = typer.Option(f"{name}/--no-{name[2:]}", show_default=False, **shared)
        return _parameter(key, Annotated[bool | None, switch])
    return _parameter(key, Annotated[str | None, typer.Option(name, metavar="", **shared)])


def _parse(key: str, text: str | bool) -> object:
    """Read tables as `a=1,b=2` or as YAML, and lists as `1,2,3`. The scenario reads the rest."""
    if isinstance(text, bool):
        return text
    text = text.strip()
    if not text:
        raise InputError(f"{flag_of(key)} needs a value.", key)
    if key in _TABLES or text.startswith("{"):
        table = re.sub(r"[=:]\s*", ": ", text) if key in _TABLES else text
        return parse_yaml(table if table.startswith("{") else f"{{{table}}}", flag_of(key))
    if key == "layer_split" and re.match(r"[\[0-9]", text):
        return re.split(r"[\s,/]+", text.strip("[] "))
    return text
