from dataclasses import dataclass

from forwhom.operators.sources.source import Source


@dataclass(kw_only=True)
class PersonaMem(Source):
    pass
