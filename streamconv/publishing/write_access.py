"""Whether a login may write to a repository, by what the hub's `whoami` says of its token."""

from typing import Any

_KNOWN_ENTITIES = ("user", "org", "model", "dataset", "space", "collection", "bucket")


def why_not_writable(user: dict[str, Any], repo_id: str) -> str | None:
    """None if it may, or if the answer does not settle it."""
    owner = repo_id.partition("/")[0]
    token = (user.get("auth") or {}).get("accessToken") or {}
    if token.get("role") == "read":
        return "the login's token may only read"
    if grants := token.get("fineGrained"):
        scopes = (scope for scope in grants.get("scoped") or () if _writes(scope.get("permissions")))
        if _writes(grants.get("global")) or any(_covers(scope.get("entity") or {}, repo_id) for scope in scopes):
            return None
        return f"the login's fine-grained token may write neither to this repository nor to all of {owner}'s"
    if token.get("role") == "write" and "orgs" in user:
        homes = [user["name"], *(organization["name"] for organization in user["orgs"])]
        if owner.lower() not in map(str.lower, homes):
            return f"you are logged in as {user['name']}, who is no member of {owner}"
    return None


def _writes(permissions: list[str] | None) -> bool:
    """As `repo.write` and `repo.contribute.write` do."""
    return any(name.startswith("repo.") and name.endswith(".write") for name in permissions or ())


def _covers(entity: dict[str, Any], repo_id: str) -> bool:
    kind, name = entity.get("type"), str(entity.get("name", "")).lower()
    if kind not in _KNOWN_ENTITIES or not name:  # such as a resource group, whose repositories are not listed
        return True
    if kind in ("user", "org"):
        return name == repo_id.lower().partition("/")[0]
    return kind == "model" and name == repo_id.lower()
