"""The terminals that `%import` can name, as patterns."""

_DECIMAL = r"(?:\d+\.\d*|\.\d+)"
_EXPONENT = r"[eE][-+]?\d+"
_FLOAT = rf"(?:\d+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
MODULES = {
    "common": {
        "DIGIT": r"\d",
        "HEXDIGIT": "[0-9a-fA-F]",
        "INT": r"\d+",
        "SIGNED_INT": r"[-+]?\d+",
        "DECIMAL": _DECIMAL,
        "_EXP": _EXPONENT,
        "FLOAT": _FLOAT,
        "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
        "NUMBER": rf"{_FLOAT}|\d+",
        "SIGNED_NUMBER": rf"[-+]?(?:{_FLOAT}|\d+)",
        "_STRING_INNER": ".*?",
        "_STRING_ESC_INNER": r"(?:[^\\\n]|\\.)*?",
        "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
        "LCASE_LETTER": "[a-z]",
        "UCASE_LETTER": "[A-Z]",
        "LETTER": "[a-zA-Z]",
        "WORD": "[a-zA-Z]+",
        "CNAME": "[a-zA-Z_][0-9a-zA-Z_]*",
        "WS_INLINE": "[ \t]+",
        "WS": "[ \t\f\r\n]+",
        "CR": "\r",
        "LF": "\n",
        "NEWLINE": "(?:\r?\n)+",
        "SH_COMMENT": "#.*",
        "CPP_COMMENT": "//.*",
        "SQL_COMMENT": "--.*",
        "C_COMMENT": r"/\*(?:[^*]|\*+[^*/])*\*+/",
    },
    "unicode": {"WS_INLINE": "[ \t\xa0]+", "WS": "[ \t\xa0\f\r\n]+"},
}
