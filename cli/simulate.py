"""`pipeloom simulate`."""

from pipeloom.cli.flags import JsonFlag, takes_scenario
from pipeloom.cli.output import print_json
from pipeloom.cli.source import Source
from pipeloom.simulator import simulate


@takes_scenario("A scenario file or a saved plan. Flags override a scenario.")
def command(source: Source, as_json: JsonFlag = False) -> None:
    """Predict one step of a plan: its time, its bubble and its memory."""
    result = simulate(source.plan())
    print_json(result.to_dict())
