"""The two entry points: a run against another, and a run against the references that its config names."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from forwhom.operators.analysis.cells import Cell, read_cells
from forwhom.operators.analysis.roster import Roster
from forwhom.operators.analysis.tables import CELL_KEY
from forwhom.operators.errors import InputError
from forwhom.operators.metrics.metric import Metric
from forwhom.operators.storage import Folder
from forwhom.pipeline.comparison import differences
from forwhom.pipeline.comparison.gaps import find_gaps
from forwhom.pipeline.comparison.gate import Gate
from forwhom.pipeline.comparison.matching import ITEM, comparable_cells, match_models, shared_items, shared_metrics
from forwhom.pipeline.comparison.record import BASELINE, SCHEMAS, Comparison, Reference
from forwhom.pipeline.comparison.references import is_search, latest_run, named_run
from forwhom.pipeline.publish_config import CompareConfig, without_credentials
from forwhom.pipeline.report.wording import listed
from forwhom.pipeline.results import Results

Run = Results | Folder | str | Path


def compare(before: Run, after: Run, *, margin: float | None = None) -> Comparison:
    """`margin` is by default the later run's `analysis.margin`."""
    earlier, later = (run if isinstance(run, Results) else Results(run) for run in (before, after))
    comparing = _Comparing(later, CompareConfig(margin=margin))
    return comparing.finish([comparing.add("before", earlier)])


def compare_with_references(run: Results, config: CompareConfig) -> Comparison:
    """A reference that cannot be compared is recorded with its error, so that the run can still be published."""
    comparing, references = _Comparing(run, config), []
    for name, location in config.references.items():
        reference = Reference(name, without_credentials(location))
        try:
            earlier = latest_run(location, run) if is_search(name, location) else named_run(name, location, run.folder)
            if earlier:
                reference = comparing.add(name, earlier)
            else:
                reference.notes.append("No earlier finished run matches, so there is nothing to compare with yet.")
        except InputError as error:
            reference.error = without_credentials(str(error))
        references.append(reference)
    return comparing.finish(references)


class _Comparing:
    def __init__(self, after: Results, config: CompareConfig) -> None:
        self._after = after
        self._margin = after.analysis.margin if config.margin is None else config.margin
        # Whether a cell has failed was settled by its own run, on all of its items.
        self._gate = Gate(replace(after.analysis, margin=self._margin, max_unscored=1.0), after.manifest.upper_bounds)
        self._panel: list[dict[str, Any]] = []

    def add(self, name: str, before: Results) -> Reference:
        after = self._after
        models, metrics = match_models(before.manifest, after.manifest), shared_metrics(before, after)
        notes: list[str] = []
        any_items = False
        for dataset in after.manifest.datasets:
            if dataset not in before.manifest.datasets:
                continue
            shared = shared_items(before, after, dataset)
            notes += differences.of_data(before, after, dataset, shared)
            items = after.scan("items").filter(dataset=dataset)
            if name == BASELINE and shared.added + shared.changed:
                new = Roster(items.join(shared.ids.lazy(), on=ITEM, how="anti"))
                self._add_to_panel("new", _cells(after, before, dataset, new, metrics))
            if shared.ids.is_empty():
                continue
            any_items = True
            roster = Roster(items.join(shared.ids.lazy(), on=ITEM, how="semi"))
            earlier = {tuple(cell.key.values()): cell for cell in _cells(before, after, dataset, roster, metrics)}
            cells = _cells(after, before, dataset, roster, metrics)
            if name == BASELINE:
                self._add_to_panel("panel", cells)
            for cell in cells:
                model = cell.key["model"]
                match = earlier.get(tuple({**cell.key, "model": models.get(model)}.values()))
                labels = {"reference": name, "series": after.manifest.models[model].series}
                if match:
                    self._gate.add(match, cell, labels)
        compared = self._gate.compared(name)
        notes += differences.of_cells(before, after, models, compared)
        # Where the later run's failures are why nothing was tested, they are the news.
        if not compared["tested"].any() and not (any_items and models and after.failures):
            explain = _nothing_in_common if compared.is_empty() else _nothing_to_test
            raise InputError(" ".join([explain(before, after), *notes]))
        gaps = list(find_gaps(before, after, models, compared))
        notes += [*differences.of_setup(before, after, models), *(gap.note for gap in gaps)]
        run_id, started = before.manifest.run_id, before.manifest.started
        return Reference(name, str(before.folder), run_id, started, notes, [gap.name for gap in gaps])

    def _add_to_panel(self, part: str, cells: list[Cell]) -> None:
        for cell in cells:
            if cell.metric.per_user and cell.scored.any():
                size = cell.roster.sample(cell.scored).size
                self._panel.append({**cell.key, "part": part, **size, "user_mean": cell.user_mean})

    def finish(self, references: list[Reference]) -> Comparison:
        return Comparison(
            location=str(self._after.folder),
            margin=self._margin,
            references=references,
            failures=self._after.failures,
            panel=pl.DataFrame(self._panel, schema=SCHEMAS["panel"]).fill_nan(None),
            **self._gate.tables(),
        )


def _cells(run: Results, other: Results, dataset: str, roster: Roster, metrics: Mapping[str, Metric]) -> list[Cell]:
    """The run's cells that have not failed, on the roster's items."""
    outcomes = run.scan("outcomes").filter(dataset=dataset).join(roster.facts.select(ITEM), on=ITEM, how="semi")
    wanted = comparable_cells(run, other).filter(~pl.col("failed")).select(*CELL_KEY).lazy()
    outcomes = outcomes.join(wanted, on=list(CELL_KEY), how="semi", nulls_equal=True)
    return read_cells(outcomes, roster, metrics, run.scan("scores") if run.has("scores") else None)


def _nothing_in_common(before: Results, after: Results) -> str:
    series = [listed(sorted({model.series for model in run.manifest.models.values()})) for run in (before, after)]
    return (
        f"{before.folder} and {after.folder} have nothing in common: no series scored the same items under the same "
        f"dataset, context and metric in both. The first has the series {series[0]}, and the second {series[1]}."
    )


def _nothing_to_test(before: Results, after: Results) -> str:
    return (
        f"{before.folder} and {after.folder} have too little in common to test for a regression. That takes several "
        "shared users or prompts, in a context that is no control."
    )
