"""`softaudit report`: report.html and tables/, from the run folders alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from softaudit.errors import ALERTED, SoftauditError, UsageError, gravest
from softaudit.report.audit import audit
from softaudit.report.finding import Finding
from softaudit.report.render.page import render
from softaudit.report.render.tables import table_files
from softaudit.report.run import Run
from softaudit.report.scope import Scope, period
from softaudit.report.sections import SECTIONS
from softaudit.report.stats.outcome_file import open_outcomes
from softaudit.storage.atomic import write_file
from softaudit.storage.location import Location
from softaudit.storage.outputs import require_outside_runs
from softaudit.storage.report_files import PAGE, SUMMARY, TABLES, mark_of
from softaudit.storage.run_folder import RunFolder


@dataclass(frozen=True)
class ReportResult:
    page: Location
    tables: Location
    findings: list[Finding]
    exit_code: int  # of an unsound run, or else of an alert


def report(
    runs: Iterable[RunFolder],
    baseline: RunFolder | None = None,
    output: Location | None = None,
    force: bool = False,
    outcomes: Location | None = None,
    outcome_column: str | None = None,
) -> ReportResult:
    """Several runs are a period. Without `baseline`, the last run's config names it; without
    `output`, a single run's own folder is used."""
    covered = period(runs)
    if output is None and len(covered) > 1:
        raise UsageError("The report of a period belongs to no one run. Give --output FOLDER.")
    folder = output or covered[0].location
    page, tables = folder / PAGE, folder / TABLES
    if len(covered) > 1 or folder != covered[0].location:
        require_outside_runs(page)
    earlier = Run(baseline) if baseline else None
    lost = ""
    if earlier is None and (named := covered[-1].config.report.baseline):
        try:
            earlier = Run(RunFolder(named))
        except SoftauditError as error:  # an expired baseline must not cost a run its report
            lost = str(error)
    joined = open_outcomes(outcomes, outcome_column, covered)
    found = audit(Scope(covered, earlier, joined, lost), SECTIONS)
    files = {tables / name: content for name, content in table_files(found)}
    if not force:
        _require_ours([page], page)
        _require_ours(list(files), tables / SUMMARY)
    # The summary goes first, since it marks the tables as ours.
    for target, content in (files | {page: render(found)}).items():
        write_file(target, content)
    alerts = [ALERTED for finding in found.findings if finding.level == "alert"]
    exit_code = gravest([*alerts, *(run.standing.exit_code for run in covered)])
    return ReportResult(page, tables, found.findings, exit_code)


def _require_ours(targets: list[Location], marked: Location) -> None:
    if mark_of(marked):
        return
    for target in filter(Location.exists, targets):
        raise UsageError(
            f"{target} exists, and is not from an earlier report. "
            "Choose another --output, or give --force to replace it."
        )
