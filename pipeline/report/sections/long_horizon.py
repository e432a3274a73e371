from forwhom.pipeline.report.section import Section
from forwhom.pipeline.results import Results


def section(results: Results) -> Section | None:
    return None
