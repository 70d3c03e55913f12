"""Escapes names that come from users and model files, for tables, plots and error messages."""


def escape_text(text: object) -> str:
    """`str(text)` with each unprintable character as its Python escape sequence.

    That covers line breaks, terminal escape sequences, bidirectional overrides and surrogates.
    Backslashes are unchanged, so escaping twice gives the same result as escaping once.
    """
    return "".join([c if c.isprintable() else repr(c)[1:-1] for c in str(text)])
