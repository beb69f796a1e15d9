"""Who may call the routes. The hosts check nothing on an extension's routes."""

import secrets
from collections.abc import Callable

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBasic, HTTPBasicCredentials

from .host import Host
from .refusals import Refusal, Refused

# The tab carries it, so whoever may see the page may call the routes: Gradio gives out no tab before its login.
PAGE_KEY = secrets.token_urlsafe(24)
_PAGE_HEADER = "X-TensorRT-Page"
_BASIC = Depends(HTTPBasic(auto_error=False))


def guard(host: Host) -> Callable[..., None]:
    logins = host.logins()

    def check(request: Request, given: HTTPBasicCredentials | None = _BASIC) -> None:
        key = request.headers.get(_PAGE_HEADER)
        logged_in = given and any(_same(given.username, user) & _same(given.password, word) for user, word in logins)
        if logins and not (logged_in or _same(key or "", PAGE_KEY)):
            raise HTTPException(
                401,
                "Give a user name and password of --api-auth or --gradio-auth, by HTTP Basic authentication.",
                {"WWW-Authenticate": "Basic"} if key is None else None,  # it would make the page's browser prompt
            )
        # Another site's form can send a POST, but not with this type.
        kind = request.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if request.method == "POST" and kind != "application/json":
            raise Refused(Refusal.NOT_JSON)

    return check


def _same(given: str, wanted: str) -> bool:
    return secrets.compare_digest(given.encode(), wanted.encode())
