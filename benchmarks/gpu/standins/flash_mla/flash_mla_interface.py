from absent_from_bundle import names_of

__getattr__ = names_of(__name__)
