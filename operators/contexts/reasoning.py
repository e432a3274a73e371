from dataclasses import dataclass

from forwhom.operators.contexts.context import Context


@dataclass(kw_only=True)
class Reasoning(Context):
    pass
