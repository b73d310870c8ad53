"""`segcli audit`."""

from pathlib import Path
from typing import Annotated

import typer

from segcli import console
from segcli.cli.eval import checked_output
from segcli.cli.tables import print_ranking
from segcli.files import expand_home
from segcli.startup import quick_start
from segcli.wording import counted

_MAX_ROWS = 20
_SIGNATURE = b'<meta name="generator" content="segcli audit">'


def audit(
    data: Annotated[Path, typer.Option(metavar="DIR", help="The labelled folder.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="KEY=VALUE", help="data.*, model.* or device.")
    ] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Show each label beside what was expected.")
    ] = None,
    time: Annotated[
        str | None, typer.Option(metavar="30m", help="Spend up to this time on better features.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every image.")] = False,
) -> None:
    """Find wrong labels: swapped classes, missing objects, and shifted or flipped masks."""
    console.starting()
    with quick_start():
        from segcli.labelling.audit import SUSPECT, audit_folder
        from segcli.labelling.audit_report import write_audit_report

    report = checked_output("--report", report, ".html", _SIGNATURE)
    result = audit_folder(expand_home(data), overrides or [], time)
    if report is not None:
        write_audit_report(report, result, str(data))
        console.note(f"Wrote {report}")
    if as_json:
        console.json_result(result.to_json())
        return
    console.result(
        f"Worth a look, with a score of {SUSPECT} or more: {result.suspects:,} of "
        f"{counted(len(result.ranked), 'image')}.{' The highest:' * (result.suspects > _MAX_ROWS)}"
    )
    if result.suspects:
        console.result("")
        print_ranking(result.to_json()["images"][: min(result.suspects, _MAX_ROWS)])
    console.result("\n--json lists all" + ", and --report FILE.html shows their labels" * (not report) + ".")
