"""Each tenant's latest answers, for lookup. They stay in memory, and never cross to another."""

from collections import OrderedDict
from collections.abc import Hashable

TENANT_TOKENS = 1 << 17  # a search that finds nothing passes all of them
TOTAL_TOKENS = 1 << 23  # at most 4 bytes each
_ENTRY_TOKENS = 128  # what a tenant costs beside its text


class History:
    def __init__(self) -> None:
        self._texts: OrderedDict[Hashable, str] = OrderedDict()
        self.tokens = 0

    def of(self, tenant: Hashable) -> str:
        return self._texts.get(tenant, "")

    def add(self, tenant: Hashable, answer: str) -> None:
        old = self._texts.pop(tenant, None)
        self._texts[tenant] = new = ((old or "") + answer)[-TENANT_TOKENS:]
        self.tokens += len(new) - (-_ENTRY_TOKENS if old is None else len(old))
        while self.tokens > TOTAL_TOKENS:
            self.tokens -= len(self._texts.popitem(last=False)[1]) + _ENTRY_TOKENS
