"""Models pickled by the first release name this class. They have no further use for it."""


class Programs:
    pass
