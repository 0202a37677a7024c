"""SGLang's EAGLE worker imports each back end that it has graphs for, this one among them."""

from absent_from_bundle import names_of

__getattr__ = names_of(__name__)
