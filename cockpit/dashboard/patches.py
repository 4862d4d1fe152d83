"""The difference between two states of a page. static/patches.js applies it."""

from typing import Any

Patch = dict[str, Any]


def difference(old: Any, new: Any) -> Patch | None:
    """What turns `old` into `new`, or None if they are equal. A list that grew sends its end."""
    if old is new or old == new:
        return None
    if isinstance(old, dict) and isinstance(new, dict):
        changes = {k: difference(old[k], v) if k in old else {"set": v} for k, v in new.items()}
        dropped = [key for key in old if key not in new]
        return {"members": {k: v for k, v in changes.items() if v}, "drop": dropped}
    if isinstance(old, list) and isinstance(new, list):
        if len(old) == len(new) and isinstance(new[0], dict):
            items = enumerate(map(difference, old, new))
            return {"items": {str(index): change for index, change in items if change}}
        pairs = enumerate(zip(old, new, strict=False))
        kept = next((i for i, (a, b) in pairs if a != b), min(len(old), len(new)))
        if kept:
            return {"keep": kept, "append": new[kept:]}
    return {"set": new}
