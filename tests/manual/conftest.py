from support.backend import spy  # noqa: F401
