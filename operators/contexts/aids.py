from dataclasses import dataclass

from forwhom.operators.contexts.context import Context


@dataclass(kw_only=True)
class Conversation(Context):
    pass


@dataclass(kw_only=True)
class FewShot(Context):
    pass


@dataclass(kw_only=True)
class Recall(Context):
    pass


@dataclass(kw_only=True)
class Reminder(Context):
    pass
