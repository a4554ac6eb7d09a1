"""What a search matches: the text as typed, or as it was stored before the page laid it out.

page/base/search.js builds the same pattern.
"""

import json
import re

#: A line break is pasted as a space, and is ``\n`` inside a JSON string.
_SPACE = r"(?:[ \t\r\n]|\\n)"
#: The page shows a tool's JSON as fields, without what stands between a key, its value and the next key.
_BETWEEN_FIELDS = r'" *: *"?|"? *,[ \n]*"'


def search_pattern(text: str) -> str:
    if not re.search(r'["\[{]', text):
        return _spelled(text)
    # JSON may be stored with or without spaces around its punctuation.
    pieces = filter(None, re.split(r" *([\[\]{}:,]) *", text))
    return f"(?:{_SPACE}+|{_BETWEEN_FIELDS})?".join(map(_spelled, pieces))


def _spelled(text: str) -> str:
    def pattern(piece: str) -> str:
        if piece[0] == " ":
            return f"(?:{_SPACE}{{{len(piece)},}}|{_BETWEEN_FIELDS})"
        escaped = json.dumps(piece)[1:-1]
        return re.escape(piece) if escaped == piece else f"(?:{re.escape(piece)}|{re.escape(escaped)})"

    # RE2 refuses to count a repeat very far.
    return "".join(map(pattern, re.findall(r" {1,100}|[^ ]", text)))
