"""The options that say what to do with a profile."""

from dataclasses import dataclass
from typing import Annotated

from ipusim.cli.options import result_option
from ipusim.support.files import check_writable

_NUMERICS_HELP = "Find the nodes that overflow, make a NaN or lose precision, and try which to keep in float32."
ShowNumerics = Annotated[bool, result_option("--numerics", help=_NUMERICS_HELP)]
_ADVICE_HELP = "After the summary, try changes with which the model fits or is faster."
Advice = Annotated[
    bool | None,
    result_option("--advice/--no-advice", help=_ADVICE_HELP, show_default="if it does not fit, or saves memory"),
]
#: For the commands that compile. A saved profile holds no ops.
ShowOps = Annotated[bool, result_option("--show-ops", help="Print the operator graph after the passes.")]


@dataclass(frozen=True)
class ShowOptions:
    json: Annotated[bool, result_option("--json", help="Print the summary as JSON, alone on standard output.")] = False
    show_schedule: Annotated[
        bool, result_option("--show-schedule", help="Print the supersteps, with what each tile holds and exchanges.")
    ] = False
    profile: Annotated[str | None, result_option(metavar="F", help="Save the profile, also if it does not fit.")] = None
    report: Annotated[
        str | None, result_option(metavar="F.html", help="Write a page of charts and findings that opens offline.")
    ] = None
    trace: Annotated[str | None, result_option(metavar="F.json", help="Write the timeline for Perfetto.")] = None
    csv: Annotated[str | None, result_option(metavar="F.csv", help="Write the table of operators.")] = None

    def __post_init__(self) -> None:
        for path in self.files().values():
            if path is not None:
                check_writable(path)

    def files(self) -> dict[str, str | None]:
        """The path given for each flag that writes a file."""
        return {"--profile": self.profile, "--report": self.report, "--trace": self.trace, "--csv": self.csv}
